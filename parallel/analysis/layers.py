"""What kind of layer a module is, judged by what it computes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.trace import Op, Trace, Value, on_meta, stand_in, values_in

T = TypeVar("T")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))

RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "_reshape_alias", "unsqueeze", "squeeze"})
REDUCTIONS = frozenset({"sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "linalg_vector_norm"})
NORMS = frozenset({"native_layer_norm", "_fused_rms_norm"})
_UNTAGGED_POINTWISE = frozenset(
    {"_to_copy", "alias", "clone", "copy", "detach", "masked_fill", "rsub", "softplus", "where", "gelu", "silu"}
    | {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "fill", "zero"}
    | {"bernoulli", "native_dropout", "leaky_relu", "hardswish", "hardtanh", "mish", "elu", "lift_fresh"}
)


def is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in op.func.tags or op.name in _UNTAGGED_POINTWISE


def mixed_dims(op: Op) -> list[int] | None:
    """The dims of its first input along which a reduction or norm combines entries, or None for another op."""
    if op.name not in REDUCTIONS and op.name not in NORMS:
        return None
    ndim = len(op.inputs[0].shape)
    if op.name in NORMS:
        return list(range(ndim - len(op.arguments["normalized_shape"]), ndim))
    return [dim % max(ndim, 1) for dim in op.arguments.get("dim") or range(ndim)]


def is_setting(name: str) -> bool:
    """Whether a module's attribute is its own, and not torch's or one that parallelizing added."""
    return name not in _OF_EVERY_MODULE and not name.startswith(("_parallel_", "_fsdp_", "register_"))


def _once_for_like_modules(probe: Callable[[nn.Module], T]) -> Callable[[nn.Module], T]:
    """A probe takes milliseconds, and a model repeats a few kinds of layer hundreds of times."""
    answers: dict[Any, tuple[T, Any]] = {}

    @functools.wraps(probe)
    def answer(module: nn.Module) -> T:
        tensors = [(name, x.shape, x.dtype) for name, x in (*module.named_parameters(), *module.named_buffers())]
        settings = {name: value for name, value in vars(module).items() if is_setting(name)}
        key = (
            type(module),
            *tensors,
            *((k, v if isinstance(v, int | float | str) else id(v)) for k, v in settings.items()),
        )
        if key not in answers:
            if len(answers) > 64:
                answers.clear()
            answers[key] = probe(module), settings  # Kept alive, so that their ids stay theirs.
        return answers[key][0]

    return answer


@dataclass(frozen=True)
class Projection:
    """A module that computes `x @ weight + bias` and nothing else, and the names of those parameters."""

    weight: str
    bias: str | None
    out_dim: int


def projection(module: nn.Module) -> Projection | None:
    """How the module projects, if that is all it does: `nn.Linear`, transformers' `Conv1D` and their like."""
    if isinstance(module, nn.Embedding) or "forward" in vars(module) or next(module.children(), None) is not None:
        return None
    parameters = dict(module.named_parameters())
    if type(module).forward is nn.Linear.forward and "weight" in parameters:
        return Projection("weight", "bias" if module.bias is not None else None, 0)
    return _probed_projection(module)


@_once_for_like_modules
def _probed_projection(module: nn.Module) -> Projection | None:
    parameters = dict(module.named_parameters())
    matrices = [name for name, parameter in parameters.items() if parameter.ndim == 2]
    others = [name for name in parameters if name not in matrices]
    if len(matrices) != 1 or len(others) > 1:
        return None
    weight, bias = parameters[matrices[0]], next(iter(others), None)
    for width in weight.shape:
        trace = _probe(module, (2, 3, width), weight.dtype)
        out_dim = None if trace is None else _out_dim(trace, matrices[0], bias)
        if out_dim is not None:
            return Projection(matrices[0], bias, out_dim)
    return None


def _probe(module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Trace | None:
    try:
        twin = stand_in(module, on_meta).train()
        for table in private.hook_tables(twin).values():  # A style replaces only the forward.
            table.clear()
        with torch.random.fork_rng(devices=[]):
            return Trace(twin, "meta").run((torch.empty(shape, dtype=dtype, device="meta"),), {})
    except Exception:  # The module is the user's, and may refuse such an input in any way.
        return None


def _out_dim(trace: Trace, weight: str, bias: str | None) -> int | None:
    """The weight's output dim, if the trace is one matmul of the input, and the addition of the bias."""
    call = trace.calls[0]
    terms: dict[Value, object] = {values_in(call.arguments)[0]: "x"}
    for op in trace.ops:
        inputs = [terms.get(value, value.parameter and ("parameter", value.parameter)) for value in op.inputs]
        if any(op.arguments.get(scale, 1) != 1 for scale in ("alpha", "beta")) or len(op.outputs) != 1:
            return None
        if op.name in RESHAPES and op.outputs[0].shape[-1:] == op.inputs[0].shape[-1:]:
            terms[op.outputs[0]] = inputs[0]
        elif op.name == "t" or (op.name == "permute" and op.arguments["dims"] == (1, 0)):
            terms[op.outputs[0]] = ("t", inputs[0])
        elif op.name == "addmm":
            terms[op.outputs[0]] = ("add", ("mm", *inputs[1:]), inputs[0])
        elif op.name in ("mm", "add"):
            terms[op.outputs[0]] = (op.name, *inputs)
        else:
            return None
    if not isinstance(call.result, Value) or call.result.shape[:-1] != (2, 3):
        return None
    for out_dim, matrix in enumerate([("t", ("parameter", weight)), ("parameter", weight)]):
        product = ("mm", "x", matrix)
        if terms.get(call.result) == (("add", product, ("parameter", bias)) if bias else product):
            return out_dim
    return None


def is_positionwise(ops: list[Op], x: Value) -> bool:
    """Whether these ops combine entries of `x` along its last dim only, and draw no random numbers."""
    derived = {x}
    for op in ops:
        if op.is_random or (op.written is not None and op.written.maker is None):
            return False
        if derived.isdisjoint(op.inputs):
            continue
        mixed = mixed_dims(op)
        if not is_pointwise(op) and (mixed is None or min(mixed, default=0) < len(x.shape) - 1):
            return False
        if any(math.prod(value.shape[:-1]) != 1 for value in op.inputs if value not in derived):
            return False
        if any(len(value.shape) != len(x.shape) for value in op.outputs):
            return False
        derived.update(op.outputs)
    return True


@_once_for_like_modules
def works_on_shards(module: nn.Module) -> bool:
    """Whether the module treats each position alike and by itself, in inputs as wide as its weight.

    Two sizes must give the same ops, or else the module reads the size, which a plain shard would get wrong.
    """
    weight, seen = next(module.parameters(), None), []
    if weight is None or not weight.ndim:
        return False
    for positions in ((3, 5), (7, 2, 11)):
        shape = (*positions, weight.shape[-1])
        trace = _probe(module, shape, weight.dtype)
        if trace is None or not isinstance(result := trace.calls[0].result, Value) or result.shape != shape:
            return False
        if not is_positionwise(trace.ops, values_in(trace.calls[0].arguments)[0]):
            return False
        seen.append([(op.func, [a for a in op.arguments.values() if not values_in(a)]) for op in trace.ops])
    return seen[0] == seen[1]


def why_not_by_heads(module: nn.Module) -> str | None:
    if type(module).forward is not nn.MultiheadAttention.forward:
        return "it takes only nn.MultiheadAttention; give other attention modules' linear layers a style each"
    if module.bias_k is not None or module.add_zero_attn:
        return "add_bias_kv and add_zero_attn are not supported"
    return None
