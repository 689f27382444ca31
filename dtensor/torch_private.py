"""The private names of torch that this package needs, in one place. The tests run them on each supported version."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket
from torch._subclasses.fake_tensor import is_fake, maybe_get_fake_mode
from torch.cuda.jiterator import _JittedFunction
from torch.fx.experimental import proxy_tensor
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils import _pytree as pytree
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from shardmesh.collectives.torch_private import in_backward
from shardmesh.dtensor.dynamo import never_compile

try:
    from torch._custom_class_base import CustomClassBaseMeta as ConstantMeta  # type: ignore[import-not-found]
except ImportError:  # Before torch 2.14.
    from torch._opaque_base import OpaqueBaseMeta as ConstantMeta

__all__ = ["ConstantMeta", "DispatchMode", "Op", "OpPacket", "in_backward", "is_fake", "pytree"]

# The attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
# The number that autograd will give the next node made in this thread.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
no_torch_function = torch._C._disabled_torch_function_impl
set_conj, set_neg = torch._C._set_conj, torch._C._set_neg
_aten = torch.library.Library("aten", "IMPL")
# A dispatch key ahead of autograd's that torch itself puts on no tensor.
_MARK_NAME = "TESTING_ONLY_GenericWrapper"
_MARK_KEY = torch._C._dispatch_key_parse(_MARK_NAME)  # type: ignore[arg-type]
_MARK = torch._C.DispatchKeySet(_MARK_KEY)
_marked_libraries: dict[str, torch.library.Library] = {}
_function_watchers: list[Callable[[Any, Any, Any], Any]] = []


def size_hint(size: Any) -> int:
    """A size's value in the example being compiled, without making the compiled code depend on it."""
    return size if isinstance(size, int) else size.node.hint or 1


def are_equal(first: Any, second: Any) -> bool:
    """For sizes or shapes that the tracer may not know, such as a meta kernel's."""
    with proxy_tensor.disable_proxy_modes_tracing():
        return bool(first == second)


def same_among(size: Any, others: Iterable[Any]) -> Any:
    """The first of `others` that equals a symbolic size in every example, or else that size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    alike = (other for other in others if isinstance(size, torch.SymInt) and size_hint(other) == size_hint(size))
    with proxy_tensor.disable_proxy_modes_tracing():
        return next((other for other in alike if statically_known_true(size == other)), size)


def anchor_sizes(sizes: Iterable[Any]) -> None:
    """Tie symbolic sizes to the graph being traced, before any arithmetic is done on them.

    The tracer finds a size that it did not see made by its expression, lazily. If a sum of that size's parts has
    come to the same expression by then, it defines each by the other and recurses for ever.
    """
    if (mode := proxy_tensor.get_proxy_mode()) is not None:
        for size in sizes:
            if isinstance(size, torch.SymInt) and (slot := proxy_tensor.get_proxy_slot(size, mode.tracer, None)):
                proxy_tensor.set_proxy_slot(size, mode.tracer, slot)


@cache
def mend_compiled_strides() -> None:
    """Torch 2.11 gives a wrapper that compiled code returns its symbolic sizes in place of its symbolic strides."""
    from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
    from torch._functorch._aot_autograd.subclass_utils import compute_symint_placeholders

    def sizes_and_strides(meta: Any, values: Any, *, curr_start_idx: int) -> tuple[Any, ...]:
        numbers, outer = iter(values[curr_start_idx:]), (*meta.outer_size, *meta.outer_stride)
        pairs = zip(outer, compute_symint_placeholders(outer), strict=True)
        filled = tuple([next(numbers) if is_symbolic else number for number, is_symbolic in pairs])
        return filled[: len(meta.outer_size)], filled[len(meta.outer_size) :]

    if torch.__version__.startswith("2.11."):
        SubclassCreationMeta.compute_outer_size_and_stride = sizes_and_strides


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor and its views were changed in place; 0 where torch keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are in its own storage, as a wrapper subclass's are not."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def non_persistent_buffers(module: torch.nn.Module) -> list[str]:
    """The names of a module's own buffers that its state dict leaves out."""
    return [
        name
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if name in module._non_persistent_buffers_set
    ]


def in_custom_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running. Unlike `no_grad`, it turns off forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_node_number() -> int | None:
    """The number of the node that the backward pass is running: -1 between nodes, None outside the pass."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return node._sequence_nr() if node is not None else -1 if in_backward() else None


def running_node_name() -> str:
    """Of the autograd node whose backward this thread is in, if any."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return "" if node is None else node.name()


@contextlib.contextmanager
def around_inductor_graphs(context: Callable[[str], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter `context(source code)` around each run of a graph that Inductor compiled."""
    from torch._inductor.output_code import CompiledFxGraph

    run = CompiledFxGraph.__call__

    def watched(graph: Any, inputs: Any) -> Any:
        with context(graph.source_code):
            return run(graph, inputs)

    with mock.patch.object(CompiledFxGraph, "__call__", watched):
        yield


def before_every_module(hook: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    """A global forward pre-hook. Its key is the same each time, since Dynamo compiles anew for each key."""
    return mock.patch.dict(torch.nn.modules.module._global_forward_pre_hooks, {-1: hook})


def is_composite(op: Op) -> bool:
    """Whether torch defines `op` only in terms of other ops. Outside inference mode, autograd takes those apart."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and has(name, "CompositeImplicitAutograd") and not has(name, "CPU")


def decompose(op: Op) -> Callable[..., Any]:
    return lambda *args, **kwargs: op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def untraced(like: torch.Tensor | None = None) -> Iterator[None]:
    """Hide what runs inside from the compiler and from users' modes. Symbolic sizes need the fake mode of `like`."""
    with _disable_current_modes(), (like is not None and maybe_get_fake_mode(like)) or contextlib.nullcontext():
        yield


def copy_metadata(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Give one wrapper the shape, strides, dtype and device of another."""
    with torch._C._DisableTorchDispatch():
        torch._C.TensorBase.data.__set__(tensor, like)  # type: ignore[attr-defined]


def put_first(table: dict[int, Any], key: int, hook: Any) -> None:
    """In a table of hooks. Dynamo in torch 2.11 does not see the order that `prepend=True` makes."""
    others = {other: value for other, value in table.items() if other != key}
    table.clear()
    table.update({key: hook, **others})


def hook_first(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    """Register a gradient hook ahead of the tensor's other hooks, once."""
    hooks: Any = tensor._backward_hooks
    if hooks is not None and tensor._version and tensor.grad_fn is not None:
        # After a write in place, a tensor's hooks stay with the node that made its old value.
        tensor.grad_fn.register_prehook(lambda grads: tuple(map(hook, grads)))
    if hooks is None or hook not in hooks.values():
        key = tensor.register_hook(hook).id
        put_first(tensor._backward_hooks, key, hook)  # type: ignore[arg-type]


def before_autograd(op: Op, around: Callable[..., Any]) -> None:
    """Run a composite op, which is taken apart before dispatch sees it, as `around(the op, its arguments)`.

    Only calls with a tensor subclass or under a mode pass this dispatch key, so plain tensors pay nothing.
    """
    key = torch._C.DispatchKey.PythonTLSSnapshot

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(partial(op.redispatch, keys.remove(key)), *args, **kwargs)

    _aten.impl(op, kernel, key.name, with_keyset=True)


def add_mark_key(tensor: torch.Tensor) -> None:
    """Send a wrapper's ops through `before_autograd_on_marked`. A tensor takes new keys only from another.

    One on `meta` takes none.
    """
    with torch._C._ExcludeDispatchKeyGuard(_MARK), torch.inference_mode(tensor.is_inference()):
        if not (tensor.is_meta or torch._C._dispatch_keys(tensor).has(_MARK_KEY)):
            shape, stride, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
            like = make_wrapper(
                type(tensor), shape, stride, None, None, dtype, torch.strided, device, _extra_dispatch_keys=_MARK
            )
            set_conj(like, tensor.is_conj())
            set_neg(like, tensor.is_neg())
            copy_metadata(tensor, like)


def before_autograd_on_marked(
    wrapper: Any, run_op: Callable[..., Any], is_watched: Callable[[str], bool], run_function: Callable[..., Any]
) -> None:
    """Run ops on marked `wrapper`s as `run_op(op, ...)`, and custom autograd functions through `run_function`.

    Torch cannot give a Python fallback a tensor subclass, so each op that is defined by now gets a kernel.
    """
    if _marked_libraries:
        return
    everything = _marked_libraries["_"] = torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _MARK_NAME)

    @never_compile
    def kernel(full_name: str, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_MARK):
            return run_op(_op_named(full_name), *args, **kwargs)

    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if is_watched(name.partition(".")[0]):
            if namespace not in _marked_libraries:
                _marked_libraries[namespace] = torch.library.Library(namespace, "IMPL")
            _marked_libraries[namespace].impl(full_name, partial(kernel, full_name), _MARK_NAME)

    # `Function.apply` ends in this class's, so names that were bound to it earlier come here too.
    base: Any = torch.autograd.function._SingleLevelFunction

    @never_compile
    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for see in _function_watchers:
            if (result := see(function, args, kwargs)) is not NotImplemented:
                return result
        for value in args:
            # The ops of compiled code came to `run_op` as it was traced.
            if type(value) is wrapper and value._data_parallel is not None and not hasattr(function, "_aot_id"):
                return run_function(function, super(base, function).apply, args, kwargs)
        return super(base, function).apply(*args, **kwargs)

    base.apply = classmethod(apply)


def keep_apply_in_python() -> None:
    """From torch 2.14 `Function.apply` is native, and would pass by `before_autograd_on_marked`. Undo that.

    A name that is bound to the native method stays so. Hence this is called on import, and rebinds the names that
    modules and their classes have by then.
    """
    functions: Any = torch.autograd.function
    if isinstance(vars(functions.Function)["apply"], classmethod):
        return

    @never_compile
    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and functions._is_setup_context_defined(function.setup_context):
            args, kwargs = functions._bind_default_args(function.forward, args, kwargs)
        return super(functions.Function, function).apply(*args, **kwargs)

    functions.Function.apply = classmethod(apply)
    for owner, names in _namespaces():
        for name, value in names.items():
            method: Any = value.__func__ if type(value) is staticmethod else value
            is_native = type(method) is BuiltinMethodType and method.__name__ == "apply"
            if is_native and isinstance(method.__self__, functions.FunctionMeta):
                setattr(owner, name, MethodType(apply, method.__self__))


def _namespaces() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each module and each class that it defines, with a copy of its names. No lazy module or proxy is woken."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            names = dict(ModuleType.__getattribute__(module, "__dict__"))
            yield module, names
            classes = (value for value in names.values() if issubclass(type(value), type))
            yield from ((cls, dict(vars(cls))) for cls in classes if vars(cls).get("__module__") == name)


def around_functions(see: Callable[[Any, Any, Any], Any]) -> None:
    """Once tensors are marked, `see(function, args, kwargs)` runs a custom autograd function, or declines."""
    if see not in _function_watchers:
        _function_watchers.append(see)


@cache
def _op_named(full_name: str) -> Op:
    namespace, _, name = full_name.partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def before_jiterator(check: Callable[[tuple[Any, ...]], None]) -> None:
    """Show `check` the tensors of each call to a jiterator kernel, which never reaches the dispatcher."""
    launch = _JittedFunction.__call__

    def checked(kernel: Any, *tensors: Any, **kwargs: Any) -> Any:
        check(tensors)
        return launch(kernel, *tensors, **kwargs)

    _JittedFunction.__call__ = checked  # type: ignore[assignment,method-assign]


def with_lazy_signs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` from a `__torch_dispatch__`, with lazy conjugates and negations honoured.

    Torch turns both off there, so a kernel that takes a `conj()` of its own would read the values without it.
    """
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
        return function(*args, **kwargs)


def allow_foreach(cls: Any) -> None:
    """Let optimizers and gradient clipping choose their foreach kernels for this tensor class."""
    for types in (foreach_types, optimizer_foreach_types):
        if cls not in types:
            types.append(cls)
