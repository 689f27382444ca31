"""Runs a block's feed-forward layers on a slice of the positions at a time, so that no wide tensor is whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel.analysis.contents import Contents
from shardmesh.parallel.analysis.row_proof import Proof
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.compiling import CompiledForward
from shardmesh.parallel.recompute.repeat import RepeatableCall
from shardmesh.parallel.rows.forward import RowsForward
from shardmesh.parallel.rows.guesses import Guess
from shardmesh.parallel.rows.proofs import Proofs, is_hooked_inside
from shardmesh.parallel.rows.scope import Program

# With the axis `cp`. Matmuls of so many rows run at full speed.
SLICE = 1 << 15


def slice_feed_forwards(block: nn.Module, program: Program, most: int, in_training: bool) -> None:
    """For each module in the block that has several matrices. Whether it is such a layer shows when it is called.

    Norms too, whose copies in float32 would be the most that is left, unless the compiler fuses those away.
    """
    for module in list(block.modules())[1:]:
        if any("_parallel_in_experts" in vars(inner) for inner in module.modules()):
            continue  # Ranks must send tokens equally often, so split experts make their own slices.
        matrices = [x.ndim > 1 for x in module.parameters()]
        is_norm = matrices and not any(matrices) and not program.is_compiled
        if (
            (sum(matrices) > 1 or is_norm)
            and type(module).forward is not nn.Module.forward
            and "forward" not in vars(module)
        ):
            RowsForward(module, program).slices = Slices(module, program, most, in_training)


class Slices:
    """Each slice keeps only its input, and is computed again in the backward pass."""

    def __init__(self, module: nn.Module, program: Program, most: int, in_training: bool) -> None:
        self.module, self.program, self.most, self.in_training = module, program, most, in_training
        self._proofs = Proofs(module, program)
        self._compiled: Callable[..., Any] | None = None
        self._was_hooked = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def is_long(self, x: Any) -> bool:
        is_wanted = self.in_training or not torch.is_grad_enabled()
        return is_wanted and isinstance(x, Tensor) and x.is_floating_point() and _positions(x) > self.most

    def __call__(self, function: Callable[..., Any], x: Any) -> Any:
        dim = self._free_dim(x) if self.is_long(x) else None
        parts = [] if dim is None else _cut(x, dim, -(-_positions(x) // self.most))
        if dim is None or len(parts) < 2:
            return function(x)
        if self.program.is_compiled:
            self._compiled = self._compiled or partial(CompiledForward(type(self.module).forward, True), self.module)
            function = self._compiled
        results = [self._run(partial(_on_dense, function), part) for part in parts]
        joined = _joined([found(result)[0] for result in results], dim, parts[0])
        return mapped(lambda _: joined, results[0])

    def _free_dim(self, x: Tensor) -> int | None:
        """The longest, if the module is proven to treat each of its entries by itself, with no attention."""
        if not in_backward():
            self._was_hooked = is_hooked_inside(list(self.module.modules()))
        dim, arguments = max(range(x.ndim - 1), key=x.size), ((x,), {})  # type: ignore[var-annotated]
        if self._was_hooked or (isinstance(x, DTensor) and not x.placements[0].is_shard(dim)):
            return None
        proof = self._proofs.of(Guess(x.shape[dim], (Rows(dim),), are_positions=True), Contents(arguments), arguments)
        is_free = isinstance(proof, Proof) and not (proof.written or proof.attends or proof.leaves_a_mark)
        return dim if is_free and [output.rows for output in proof.outputs] == [Rows(dim)] * 2 else None  # type: ignore[union-attr]

    def _run(self, function: Callable[..., Any], x: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return function(x)
        switches = {switch: switch.forced for switch in vars(self.module).get("_parallel_switches", ())}
        call = RepeatableCall(self.module, partial(_with_switches, switches, function), ((x,), {}))
        result = checkpoint(call, x, use_reentrant=False)
        call.drop_unchanged_copies()
        return result


def _positions(x: Tensor) -> int:
    """Of all its rows. A third dim before the features is one of heads."""
    return x.shape[:-1][:2].numel()


def _on_dense(function: Callable[..., Any], x: Tensor) -> Any:
    """A slice of several rows has gaps, where the layer's views count on none."""
    return function(x.contiguous())


def _with_switches(switches: dict[Any, int], function: Callable[..., Any], x: Tensor) -> Any:
    """A region of tensor parallelism must be recomputed on the kind of tensors that it first ran on."""
    before = {switch: switch.forced for switch in switches}
    try:
        for switch, forced in switches.items():
            switch.forced = forced
        return function(x)
    finally:
        for switch, forced in before.items():
            switch.forced = forced


def _cut(x: Tensor, dim: int, count: int) -> Sequence[Tensor]:
    """Where `tp` splits the positions, each slice has some of every rank's, and the last takes what is uneven."""
    if not isinstance(x, DTensor):
        return x.tensor_split(max(min(count, x.shape[dim] // 2), 1), dim)
    ranks, local = x.device_mesh.size(), x.to_local()
    fewest = x._layout.local_shape_at((ranks - 1,))[dim]
    count = max(min(count, fewest // 2), 1)
    starts = [fewest * at // count for at in range(count)]
    sizes = [stop - start for start, stop in pairwise([*starts, local.shape[dim]])]
    lengths = [size * ranks for size in sizes[:-1]] + [x.shape[dim] - starts[-1] * ranks]
    return [_like(x, part, dim, length) for part, length in zip(local.split(sizes, dim), lengths, strict=True)]


def _joined(parts: list[Tensor], dim: int, given: Tensor) -> Tensor:
    if not isinstance(given, DTensor):
        return torch.cat(parts, dim)
    whole = (x if isinstance(x, DTensor) else DTensor.from_local(x, given.device_mesh) for x in parts)
    own = [x.redistribute(placements=given.placements).to_local() for x in whole]
    return _like(given, torch.cat(own, dim), dim, sum(x.shape[dim] for x in parts))


def _like(x: DTensor, local: Tensor, dim: int, length: int) -> DTensor:
    shape = (*local.shape[:dim], length, *local.shape[dim + 1 :])
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=shape)
