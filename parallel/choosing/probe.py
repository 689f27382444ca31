"""Makes a `Survey`: runs a copy of the model forward and backward on a faked device, and follows its modules."""

from __future__ import annotations

import gc
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor.nested import found, mapped
from shardmesh.parallel.analysis.blocks import lineage
from shardmesh.parallel.analysis.example import Example, seeded_generators
from shardmesh.parallel.analysis.shapes import Spec
from shardmesh.parallel.analysis.trace import stand_in, take_from_lists
from shardmesh.parallel.choosing.layout import Task
from shardmesh.parallel.choosing.survey import EXPERTS, STREAM, Experts, Head, Piece, Split, Survey, Weights
from shardmesh.parallel.choosing.tally import Place, Tally
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp import MixedPrecisionPolicy
from shardmesh.parallel.rows.batches import size_of
from shardmesh.parallel.simulation.like_cuda import like_cuda
from shardmesh.parallel.simulation.timeline import Block


@dataclass
class Structure:
    """What the analysis found, by the names of modules.

    Attributes:
        blocks: In the order of their calls.
        units: For each layer, and each module around a region: into how many parts `tp` can cut it.
        regions: For each region, one of its layers.
        experts: The number of experts in each module that `ep` can split.
        heads: The weights of the output layers whose logits are lazy.
        positions: Those of a row in the first block, for a batch with no token ids.
    """

    blocks: list[str]
    units: dict[str, int]
    regions: list[str]
    experts: dict[str, int]
    heads: list[str]
    positions: int

    def split_of(self, name: str) -> Split:
        if any(each in self.experts for each in lineage(name)):
            return EXPERTS
        return next((Split("layers", self.units[each]) for each in lineage(name) if each in self.units), STREAM)


class _Call(NamedTuple):
    """Of a module. For a block or experts it has their input, with its version and the FLOPs when they began."""

    place: Place
    given: Tensor | None
    version: int
    flops: int


class Probe:
    """It runs once, and leaves the model as it was."""

    def __init__(self, model: nn.Module, structure: Structure, task: Task, example: Example) -> None:
        self.model, self.structure, self.task, self.example = model, structure, task, example
        self.precision = task.mp_policy or MixedPrecisionPolicy()
        self.rows, self.length = size_of((example.args, example.kwargs))
        self.length = self.length if self.length > 1 else structure.positions
        self._writes_inputs = False
        self.first, self.last, self.blocks = Piece(), Piece(), {name: Piece() for name in structure.blocks}
        self.tally = Tally(task.profile, self.length, self.first)
        self._outside = self.first  # The piece of the code that is in no block.
        self._pieces = dict(self.blocks)  # By the names of the modules that were called.
        self._calls: list[_Call] = []

    def run(self, can_cut_rows: bool) -> Survey:
        tally = self.tally
        try:
            loss = self._step()
        finally:
            tally.timeline.close()
            take_from_lists(tally.made())
        self._require_nothing_kept()
        heads = self._heads()
        self._add_weights({name for name, head in heads if not head.is_tied})
        for name in self.structure.regions:
            self._piece_of(name).regions += 1
        self.first.stream = self.last.stream = next((piece.stream for piece in self.blocks.values()), 0)
        return Survey(
            first=self.first,
            blocks=_folded(list(self.blocks.values())),
            last=self.last,
            heads=[head for _, head in heads],
            rows=self.rows or 1,
            length=self.length,
            flops=tally.model_flops,
            can_cut_rows=can_cut_rows and loss not in tally.sums,
            has_loss=loss is not None,
            mixes_rows=tally.has_batch_norm or (loss is not None and loss not in tally.means),
            has_batch_norm=tally.has_batch_norm,
            can_recompute=not self._writes_inputs,
            can_cut_positions=self.length > 1 and self._has_attention(),
            mixes_positions=tally.mixes_positions,
        )

    def _step(self) -> Block | None:
        """Returns that of the loss, if the model gave one."""
        twin, tally = self._twin(), self.tally
        args, kwargs = mapped(self._as_given, self.example.fresh())
        with seeded_generators(), like_cuda(), torch.enable_grad(), tally.running():
            self._follow(twin)
            tally.timeline.enter("forward")
            with tally.recording.anew():
                roots = _roots(twin(*args, **kwargs))
                tally.end_forward()
                torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
            return tally.block_of(roots[0]) if len(roots) == 1 and not roots[0].ndim else None

    def _require_nothing_kept(self) -> None:
        if self.tally.leaked() and (gc.collect(), leaked := self.tally.leaked())[1]:
            raise PlanError(
                f"this {type(self.model).__name__} keeps a tensor of shape {tuple(leaked[0].shape)} outside itself, as "
                "in a cache. It was too large to compute while a step was modelled, and now holds no values. Start "
                "again with a mesh, which `shardmesh plan` can choose"
            )

    def _dtype(self, x: Tensor) -> torch.dtype:
        return (self.precision.param_dtype or x.dtype) if x.is_floating_point() else x.dtype

    def _as_given(self, x: Tensor) -> Tensor:
        return _on_cpu(x, self._dtype(x) if self.precision.cast_forward_inputs else x.dtype)

    def _twin(self) -> nn.Module:
        twin = stand_in(self.model, lambda _, x: torch.empty(x.shape, dtype=self._dtype(x), device="meta")).train()
        made = {x: nn.Parameter(_on_cpu(x, x.dtype), x.requires_grad) for x in twin.parameters()}
        for module in twin.modules():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                module._parameters[name] = made[weight]
            for name, x in [*module.named_buffers(recurse=False), *vars(module).items()]:
                if isinstance(x, Tensor) and not x.is_cpu:
                    setattr(module, name, _on_cpu(x, x.dtype))
        return twin

    def _follow(self, twin: nn.Module) -> None:
        names = {x: name for name, x in twin.named_parameters()}
        self.tally.lazy = {names[twin.get_parameter(name)] for name in self.structure.heads}
        self.tally.shapes = {tuple(sorted(x.shape)) for x in names if self.rows * self.length not in x.shape}
        for x, name in names.items():
            self.tally.weights[block := self.tally.block_of(x)] = name
            block.has_values = False
            self.tally.of_weights.add(block)
            if x.requires_grad:  # Gradients are counted apart.
                x.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
        for name, module in twin.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, name))
            if self.task.compile and name in self.blocks:
                module.forward = partial(self._compiled, name, module.forward)

    def _compiled(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.tally.fusion.compiled(name, not self.task.fp8, lambda: forward(*args, **kwargs))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        piece = self.blocks.get(name) or self._place()[0]
        given = next((x for x in found((args, kwargs)) if x.is_floating_point()), None)
        if name in self.blocks:
            self._outside, piece.stream = self.last, 0 if given is None else given.nbytes
        self._pieces.setdefault(name, piece)
        given = given if name in self.structure.experts or name in self.blocks else None
        version = 0 if given is None else given._version
        self._calls.append(_Call((piece, self.structure.split_of(name)), given, version, self.tally.flops))
        self.tally.enter(self._place())

    def _leave(self, name: str, module: nn.Module, *_: Any) -> None:
        (piece, _split), tokens, version, before = self._calls.pop()
        if tokens is not None and name in self.blocks:
            self._writes_inputs |= tokens._version != version
        if tokens is not None and name in self.structure.experts and tokens.numel():
            count, rows = self.structure.experts[name], tokens.numel() // tokens.shape[-1]
            of_one = 2 * rows * sum(x.numel() for x in module.parameters() if x.ndim > 1) / count
            piece.experts.append(Experts(count, (self.tally.flops - before) / of_one, tokens.nbytes))
        self.tally.enter(self._place())

    def _place(self) -> Place:
        piece, split = self._calls[-1][0] if self._calls else (self.first, STREAM)
        return self._outside if piece is self.first else piece, split

    def _piece_of(self, name: str) -> Piece:
        return next(filter(None, map(self._pieces.get, lineage(name))), self.first)

    def _weights(self, x: Tensor) -> Weights:
        used, trains = self._dtype(x), x.requires_grad
        reduced = self.precision.reduce_dtype or used
        return Weights(x.nbytes, x.numel() * used.itemsize, trains * x.nbytes, trains * x.numel() * reduced.itemsize)

    def _heads(self) -> list[tuple[str, Head]]:
        """With the names of their weights. One is tied if it is also a table, or was used before."""
        holders = Counter(x for module in self.model.modules() for x in module.parameters(recurse=False))
        heads: list[tuple[str, Head]] = []
        for name, positions, width, classes in self.tally.logits:
            x, is_table = self.model.get_parameter(name), self.structure.units.get(name.rpartition(".")[0], 1) > 1
            is_tied = holders[x] > 1 or is_table or name in dict(heads)
            heads.append((name, Head(positions, width, classes, self._dtype(x).itemsize, self._weights(x), is_tied)))
        return heads

    def _add_weights(self, of_heads: set[str]) -> None:
        for name, x in self.model.named_parameters():
            if name not in of_heads:
                module = name.rpartition(".")[0]
                self._piece_of(module).parts[self.structure.split_of(module)].weights.add(self._weights(x))

    def _has_attention(self) -> bool:
        """Fused, or the eager one of transformers, which `cp` replaces."""
        configs = (getattr(module, "config", None) for module in self.model.modules())
        is_eager = any(getattr(config, "_attn_implementation", None) == "eager" for config in configs)
        has_scores = any(split.kind == "squares" for piece in self.blocks.values() for split in piece.parts)
        return any(piece.attentions for piece in self.blocks.values()) or (is_eager and has_scores)


def _folded(blocks: list[Piece]) -> list[Piece]:
    """The one of like blocks that saves the most stands for them all."""

    def likeness(piece: Piece) -> Any:
        parts = piece.parts.items()
        sizes = [(split, x.weights.stored, x.weights.trained, round(math.log1p(x.saved), 1)) for split, x in parts]
        return piece.stream, *sizes, *piece.attentions

    by_size = sorted(blocks, key=lambda piece: sum(part.saved for part in piece.parts.values()))
    kinds = {likeness(piece): piece for piece in by_size}
    return [kinds[likeness(piece)] for piece in blocks]


def _on_cpu(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One that is on `meta` then has no memory either, and reads as zeros."""
    return Spec.of(torch.empty(x.shape, dtype=dtype, device="meta")).fake() if x.is_meta else x.to("cpu", dtype)


def _roots(output: Any) -> list[Tensor]:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return [x for x in found(output if loss is None else loss) if x.requires_grad]
