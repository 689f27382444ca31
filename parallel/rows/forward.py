"""The forward of a module in a parallelized model: it runs on this rank's rows where that is proven right.

Otherwise the module's own code runs on DTensors, and each of its children gets the same choice. With the axis `cp` the
choice is made twice: on a share's rows it is made again, for the positions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor, dynamo
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel.analysis.contents import Contents, cache_class, replaced
from shardmesh.parallel.analysis.row_proof import Output, Proof
from shardmesh.parallel.analysis.taps import TAPS
from shardmesh.parallel.context.masks.lazy import dense, is_lazy
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows import batches, levels
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.border import Border, WithoutGradient
from shardmesh.parallel.rows.generators import own_generators
from shardmesh.parallel.rows.guesses import Guess
from shardmesh.parallel.rows.proofs import HOOKED, Arguments, Proofs, is_hooked_inside
from shardmesh.parallel.rows.scope import Level, Program, running, scope
from shardmesh.parallel.tensor.forward import is_styled


class RowsForward:
    """Stands in a module's `forward`. An object, unlike a closure, follows its module into a deep copy.

    Attributes:
        is_outer: Whether the module holds blocks or output layers, so that its own code always gets global tensors.
        why_not_local: What kept its last call from running on each rank's rows, if anything did.
        along_context: How its last call was split along `cp`, if it got that far.
        slices: For a feed-forward layer: what runs it on slices of a long input.
    """

    is_block = False
    slices: Any = None

    def __init__(self, module: nn.Module, program: Program, is_outer: bool = False) -> None:
        own = vars(module).get("forward")
        self.module, self.program, self.is_outer = module, program, is_outer
        self.why_not_local: str | None = None
        self.was_asked = False
        self.along_context: Guess | str | None = None
        self._proofs = Proofs(module, program)
        # What a recomputation needs to do as the last forward did.
        self._last_level: Level | None = None
        self._was_hooked = False
        self._had_method = isinstance(own, MethodType)
        own = partial(own.__func__, own.__self__) if isinstance(own, MethodType) else own
        vars(module).update(forward=self, _parallel_own_forward=own)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Libraries read the forward's signature."""
        own = vars(self.module)["_parallel_own_forward"]
        return MethodType(type(self.module).forward, self.module) if own is None or is_styled(self.module) else own

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_level": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._call(args, kwargs)
        return (
            self.own_forward(*args, **kwargs) if scope.is_local and not self.is_block else _untraced(self, args, kwargs)
        )

    def own_forward(self, *args: Any, **kwargs: Any) -> Any:
        own = self.module._parallel_own_forward
        return type(self.module).forward(self.module, *args, **kwargs) if own is None else own(*args, **kwargs)  # type: ignore[operator]

    @contextmanager
    def stepping_aside(self, with_slices: bool) -> Iterator[None]:
        """For a compiled call on a rank's rows. Dynamo would tie its code to this object, and so to one block."""
        table, self._last_level = vars(self.module), levels.for_later(scope.level)
        standing = table.pop("forward")
        if with_slices:
            table.update(forward=MethodType(_in_slices, self.module), _parallel_aside=standing)
        elif (own := table["_parallel_own_forward"]) is not None:
            table["forward"] = MethodType(own.func, *own.args) if self._had_method else own
        try:
            yield
        finally:
            table["forward"] = standing

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The module's work, on whichever kind of tensors `scope` says."""
        if self.slices is not None and scope.is_local and len(args) == 1 and not kwargs:
            return self.slices(self.own_forward, *args)
        return self.own_forward(*args, **kwargs)

    @dynamo.never_compile
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_inside = scope.program is self.program
        if not in_backward():
            self._last_level = levels.for_later(scope.level) if is_inside else None
        elif not is_inside and self._last_level is not None:
            with running(self.program, self._level_of((args, kwargs)) or self._last_level):
                return self._call(args, kwargs)
        if not is_inside:
            return self._enter_model(args, kwargs)
        return self._route(args, kwargs)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pipeline = self.program.pipeline
        return self.run_here(args, kwargs) if pipeline is None else pipeline.call(self, args, kwargs)

    def run_here(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On this rank's stage."""
        return self.run(args, kwargs) if scope.is_local else self.run_on_global(args, kwargs)

    def _level_of(self, arguments: Arguments) -> Level | None:
        """If some of these are global."""
        meshes, axes = {x.device_mesh for x in found(arguments, DTensor)}, self.program.axes
        return next((levels.over(self.program, x) for x in (axes, axes.context) if x and x.joint in meshes), None)

    def _enter_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call from outside the model, of the model itself or of a part such as its encoder."""
        program, model = self.program, self.program.model
        if not (model._fsdp_unit.users or "_fsdp_unit" in vars(self.module)):  # type: ignore[union-attr]
            return model._fsdp_run(lambda *args, **kwargs: self._enter_model(args, kwargs), args, kwargs)  # type: ignore[operator]
        if program.pipeline is None:
            args, kwargs = computed((args, kwargs))
        if (program.is_compiled or program.pipeline or program.axes.context) and self._would_make_a_cache(args, kwargs):
            kwargs = kwargs | {"use_cache": False}
        is_own = batches.is_own_batch(program, (args, kwargs))
        if not in_backward():
            if not program.is_gathered:
                program.additions.follow(model, program.axes)
            batches.require_same_batch(program, dict(enumerate(args)) | kwargs, "the argument ")
            if self.module is model:
                batches.count_call(program, (args, kwargs), is_own)
        axes = program.axes.context if is_own else program.axes
        with running(program, levels.over(program, axes)), ExitStack() as stack:
            if is_own and program.axes.shares > 1 and self.module.training:
                stack.enter_context(own_generators(program.axes.data.device, program.axes.share, is_sure_to_draw=False))
            if axes is None:
                return self._route(*batches.on_device((args, kwargs), program.axes))
            result = self._route(*batches.split_by_rows((args, kwargs), axes))
            return batches.finished(
                computed(result) if program.is_generating and not program.pipeline else result, program
            )

    def _would_make_a_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """In training and unasked, as transformers does. A block that is given one cannot run compiled, or alone.

        With positions and no mask it has to stay: only without it would transformers take the rows for packed ones.
        """
        is_default = getattr(getattr(self.module, "config", None), "use_cache", False)
        if not (is_default and self.module.training and torch.is_grad_enabled()) or has_cache(args, kwargs):
            return False
        parameters = inspect.signature(self.__wrapped__).parameters
        unfilled, given = list(parameters.values())[len(args) :], dict(zip(parameters, args, strict=False)) | kwargs
        takes_it = any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in unfilled)
        may_be_packed = given.get("position_ids") is not None and given.get("attention_mask") is None
        return takes_it and given.get("use_cache") is None and not may_be_packed

    def run_on_global(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_outer:
            args, kwargs = computed((args, kwargs))
            contents = Contents((args, kwargs))
            guess, proof = self.ask(contents, (args, kwargs), scope.level.axes)  # type: ignore[arg-type]
            if guess is not None and isinstance(proof, Proof):
                return self._run_on_rows((args, kwargs), contents, guess, proof)
            if is_styled(self.module):
                return self._run_on_rows((args, kwargs), contents, None, None)
        adopt_children(self.module, self.program)
        with running(self.program, scope.level):  # A block has left the modes that were around it.
            return self.run(args, kwargs)

    def ask(self, contents: Contents, arguments: Arguments, axes: Axes) -> tuple[Guess | None, Proof | str]:
        """A proven guess, or the reason why the likeliest fails."""
        modules = list(self.module.modules())
        if not in_backward():
            self._was_hooked = TAPS not in arguments[1] and is_hooked_inside(modules)
        guess, proof = (
            (None, HOOKED) if self._was_hooked else self._proofs.first(contents, arguments, axes, self.is_block)
        )
        if axes.splits_positions:
            for inner in modules[1:] if guess and not isinstance(self.along_context, Guess) else ():
                if isinstance(forward := vars(inner).get("forward"), RowsForward):
                    forward.along_context = None
            self.along_context = guess or str(proof)
        else:
            self.was_asked, self.why_not_local = True, None if guess else str(proof)
        return guess, proof

    def preview(self, arguments: Arguments, each: list[Axes]) -> None:
        """`ask`, for the printed plan. One rank alone may do it, so what it proves is not kept."""
        proofs, self._proofs, was_hooked = self._proofs, Proofs(self.module, self.program), self._was_hooked
        try:
            for axes in each:
                self.ask(Contents(arguments), arguments, axes)
        finally:
            self._proofs, self._was_hooked = proofs, was_hooked

    def _run_on_rows(self, arguments: Arguments, contents: Contents, guess: Guess | None, proof: Proof | None) -> Any:
        """With no proof, on all the rows: a styled layer cannot take the joint mesh's DTensors."""
        border, given = Border.of(scope.level.axes, guess.count if guess else None), contents.tensors
        is_last = border.axes.context is None
        rows = guess.rows if guess else [None] * len(given)
        written = proof.written if proof else ()
        trains = self.module.training and torch.is_grad_enabled()
        reads_cache = not trains and has_cache(*arguments)
        own = [border.enter(x, its_rows) for x, its_rows in zip(given, rows, strict=True)]
        own = [x.clone() if at in written and x is not given[at] else x for at, x in enumerate(own)]
        sides = vars(self.module).get("_parallel_sides")
        if is_last and sides and sides.inputs and not isinstance(own[0], DTensor):
            own[0] = DTensor.from_local(own[0], border.axes.tensor)  # The layer would take it for a shard.
        inward = {id(old): new for old, new in zip(given, own, strict=True)}
        outward = {id(new): old for old, new in zip(given, own, strict=True)}
        arguments = replaced(lambda x: inward[id(x)], arguments, in_place=True)
        try:
            with self._on_own_rows(border, proof, reads_cache):
                result = self.run_here(*arguments)
                levels.require_as_traced(scope.level, proof, type(self.module).__name__)
        except BaseException:
            replaced(lambda x: outward.get(id(x), x), arguments, in_place=True)
            raise
        for at in (at for at in written if own[at] is not given[at]):
            given[at].copy_(border.leave(own[at], rows[at]))
        new = Contents((*arguments, result)).places
        outputs = proof.outputs if proof else [Output(None, list(range(x.ndim))) for x, _ in new]
        if [len(output.dim_order) for output in outputs] != [x.ndim for x, _ in new]:
            raise PlanError(
                f"{type(self.module).__name__} gave other tensors than when it was traced on such arguments; "
                "pass what changes its outputs as an argument, or keep it in a bool attribute"
            )
        for (x, holder), output in zip(new, outputs, strict=True):
            if id(x) in outward:
                continue
            outward[id(x)] = border.leave(x, *output)
            if _is_cache(holder) and not reads_cache:
                outward[id(x)] = border.axes.without_tensor_axis(outward[id(x)])
        return replaced(lambda x: outward[id(x)], (*arguments, result), in_place=True)[-1]

    @contextmanager
    def _on_own_rows(self, border: Border, proof: Proof | None, reads_cache: bool) -> Iterator[None]:
        """A region of tensor parallelism runs on DTensors if its values cross the border, as a cache's heads do."""
        inside = self.module.modules() if reads_cache else [self.module]
        switches = [switch for inner in inside for switch in vars(inner).get("_parallel_switches", ())]
        weights = _trained_weights(self.module) if border.is_idle and torch.is_grad_enabled() else []
        try:
            vars(self.module)["_parallel_has_border"] = True
            for switch in switches:
                switch.forced += 1
            for table, name, weight in weights:
                table[name] = WithoutGradient.apply(weight)
            with running(self.program, levels.inside(self.program, border, proof)), ExitStack() as stack:
                if proof is not None and proof.draws:
                    stack.enter_context(
                        own_generators(border.axes.data.device, border.axes.share, is_sure_to_draw=True)
                    )
                yield
        finally:
            vars(self.module).pop("_parallel_has_border", None)
            for switch in switches:
                switch.forced -= 1
            for table, name, weight in weights:
                table[name] = weight


_untraced = dynamo.disable(RowsForward._call)
_run_aside = dynamo.disable(lambda module, args: module._parallel_aside.run(args, {}))


def _in_slices(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A method, which Dynamo knows by its code. It leaves the compiled graph for the loop over slices."""
    return type(module).forward(module, *args, **kwargs) if kwargs or len(args) != 1 else _run_aside(module, args)


def adopt_children(module: nn.Module, program: Program) -> None:
    """Give each child with weights the choice, also one that was added later. Those without run on DTensors."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            adopt_children(child, program)
        elif "_parallel_own_forward" in vars(child) or isinstance(child, torch.jit.ScriptModule):
            continue
        elif next(child.parameters(), None) is not None:
            RowsForward(child, program, is_outer=any(map(is_fixed, child.modules())))


def is_fixed(module: nn.Module) -> bool:
    """Whether it is a block or an output layer."""
    forward = vars(module).get("forward")
    return isinstance(forward, RowsForward) and type(forward) is not RowsForward


def computed(value: Any) -> Any:
    """With lazy logits replaced by their values, and masks by theirs if they have some."""

    def values(x: Any) -> Tensor:
        return x.computed() if hasattr(type(x), "computed") else x if is_lazy(x) else dense(x)

    return replaced(values, value, in_place=True)


def _trained_weights(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Experts that are split serve other ranks' tokens, and never get a made-up one."""
    tables = (inner._parameters for inner in module.modules() if "_parallel_in_experts" not in vars(inner))
    return [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.requires_grad]


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(_is_cache, (*args, *kwargs.values())))


def _is_cache(holder: Any) -> bool:
    """In training, transformers' cache gets each rank's own heads as plain tensors, which are no replicas."""
    return isinstance(holder, cache_class())
