"""Makes a `Survey`: runs a copy of the model forward and backward on a faked device, and tallies by module."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor.nested import found, mapped
from shardmesh.parallel.analysis.example import Example, seeded_generators
from shardmesh.parallel.analysis.shapes import Spec
from shardmesh.parallel.analysis.trace import stand_in, take_from_lists
from shardmesh.parallel.choosing.survey import Attention, Experts, Head, Part, Piece, Split, Survey, Weights
from shardmesh.parallel.fsdp import MixedPrecisionPolicy
from shardmesh.parallel.hardware.profile import DeviceProfile, Kernel, host_seconds, kernel_seconds
from shardmesh.parallel.rows.batches import size_of
from shardmesh.parallel.simulation import costs
from shardmesh.parallel.simulation.guessing import GuessingDevice
from shardmesh.parallel.simulation.like_cuda import like_cuda
from shardmesh.parallel.simulation.origins import Origins
from shardmesh.parallel.simulation.timeline import Block, MemoryTimeline

STREAM, EXPERTS = Split("stream"), Split("experts")
Place = tuple[Piece, Split]


@dataclass
class Structure:
    """What the analysis found, by the names of modules.

    Attributes:
        blocks: In the order of their calls.
        units: For each layer, and each module around a region: into how many parts `tp` can cut it.
        regions: For each region, one of its layers.
        experts: The number of experts in each module that `ep` can split.
        heads: The weights of the output layers whose logits are lazy.
    """

    blocks: list[str]
    units: dict[str, int]
    regions: list[str]
    experts: dict[str, int]
    heads: list[str]

    def split_of(self, name: str) -> Split:
        around = [name[:at] for at, letter in enumerate(name + ".") if letter == "."][::-1]
        if any(each in self.experts for each in around):
            return EXPERTS
        return next((Split("layers", self.units[each]) for each in around if each in self.units), STREAM)


class _Tallying(GuessingDevice):
    """Charges each kernel and each new tensor to the place of the module that it is in."""

    def __init__(self, profile: DeviceProfile, length: int, first: Piece) -> None:
        super().__init__(MemoryTimeline())
        self.profile, self.length = profile, length
        self.origins = Origins[Place]((first, STREAM))
        self.makers: dict[Block, Part] = {}
        self.weights: set[Block] = set()
        self.lazy: dict[Block, tuple[Weights, bool]] = {}
        self.heads: list[Head] = []
        self.logits = Piece()  # From the first output layer on. Lazy logits do none of it.
        self.mixes_rows = self.mixes_positions = False
        self._square: Split | None = None
        self._began: dict[Piece, int] = {}

    def enter(self, place: Place) -> None:
        self.origins.begin((self.logits, STREAM) if self.heads else place)

    def _part(self) -> Part:
        piece, split = self.origins.of_running_node()
        return piece.parts[self._square or split]

    def launch(self, kernel: Kernel) -> None:
        super().launch(kernel)
        own = self._part().passes[self.timeline.phase == "backward"]
        own.kernels += 1
        own.host += host_seconds(self.profile, self.recording.events.pop().before)
        if "matmul" in kernel.rate:
            own.matmuls += kernel.amount / getattr(self.profile, kernel.rate)
        elif "attention" in kernel.rate:
            own.attention += kernel_seconds(self.profile, kernel) - self.profile.kernel_time
        else:
            own.others += kernel_seconds(self.profile, kernel) - self.profile.kernel_time

    def _account(self, op: Any, args: Any, named: dict[str, Any], result: Any, tensors: list[Tensor]) -> None:
        name, (piece, split) = op.overloadpacket.__name__, self.origins.of_running_node()
        square = next((x for x in (*found(result), *tensors) if x.ndim > 2 and self._is_square(x)), None)
        if square is not None and not costs.is_attention(name):
            self._square = Split("squares", split.units if square.shape[-3] > 1 else 1)
        if self.timeline.phase == "forward":
            self._note(op, args, named, result, tensors)
        super()._account(op, args, named, result, tensors)
        for x in found(result):
            self.makers.setdefault(self.block_of(x), self._part())
        if self.timeline.phase == "backward":
            began = self._began.setdefault(piece, self.timeline.allocated)
            piece.spike = max(piece.spike, self.timeline.allocated - began)
        self._square = None

    def _is_square(self, x: Tensor) -> bool:
        return self.length > 1 and x.shape[-2:] == (self.length, self.length) and (x.ndim > 3 or x.dtype == torch.bool)

    def _note(self, op: Any, args: Any, named: dict[str, Any], result: Any, tensors: list[Tensor]) -> None:
        name, (piece, split) = op.overloadpacket.__name__, self.origins.of_running_node()
        self.mixes_rows |= "batch_norm" in name and bool(named.get("training", True))
        if name in ("convolution", "cumsum") and piece.stream and split != EXPERTS:
            self.mixes_positions |= tensors[0].is_floating_point()
        if costs.is_attention(name):
            query, key, value = tensors[:3]
            causal = costs.flops(op, args, named | {"is_causal": True}, result) / self.profile.attention
            heads = split.units if split.kind == "layers" else key.shape[1]
            piece.attentions.append(Attention(query.nbytes, key.nbytes + value.nbytes, heads, causal))
        elif name in costs.MATMULS:
            factors = [x for x in tensors if x.ndim > 1][-2:]
            if (weights := self.lazy.get(self.block_of(factors[-1]))) and result.ndim == 2:
                self.heads.append(Head(len(result), *factors[-1].shape, result.itemsize, *weights))  # type: ignore[call-arg]
                self.origins.begin((self.logits, STREAM), is_in_an_op=True)
            elif self._square is None:
                self._part().matmul_inputs += sum(x.nbytes for x in factors if self.block_of(x) not in self.weights)
                self._part().matmul_outputs.append(result.nbytes)


class Probe:
    """The model is left as it was."""

    def __init__(
        self, model: nn.Module, structure: Structure, precision: MixedPrecisionPolicy, is_compiled: bool, repeats: bool
    ) -> None:
        self.model, self.structure, self.precision = model, structure, precision
        self.is_compiled, self.repeats = is_compiled, repeats
        self.first, self.last, self.blocks = Piece(), Piece(), {name: Piece() for name in structure.blocks}
        self._outside, self._stack = self.first, list[Place]()
        self._pieces: dict[str, Piece] = {}  # Of the modules that were called.
        self._calls: list[tuple[Piece, nn.Module, int, int, int]] = []  # Of experts: tokens, bytes, FLOPs.

    def run(self, example: Example, profile: DeviceProfile, can_cut_rows: bool) -> Survey:
        (rows, length), twin = size_of((example.args, example.kwargs)), self._twin()
        args, kwargs = mapped(self._on_cpu, example.fresh())
        device = _Tallying(profile, length, self.first)
        with seeded_generators(), like_cuda(), torch.enable_grad(), device.running(), ExitStack() as hooks:
            self._follow(twin, device, hooks)
            device.timeline.enter("forward")
            with device.recording.anew():
                roots = _roots(twin(*args, **kwargs))
                for block, part in device.makers.items():
                    part.saved += block.nbytes
                device.timeline.enter("backward")
                torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
        made = device.made()
        device.timeline.close()
        take_from_lists(made)
        self._weigh(device)
        has_attention = any(piece.attentions for piece in self.blocks.values()) or self._has_eager_attention()
        facts = can_cut_rows, device.mixes_rows, has_attention and length > 1, device.mixes_positions
        return Survey(
            self.first, self._folded(), self.last, device.heads, rows or 1, length, device.model_flops, *facts
        )

    def _dtype(self, x: Tensor) -> torch.dtype:
        return self.precision.param_dtype or x.dtype if x.is_floating_point() else x.dtype

    def _on_cpu(self, x: Tensor) -> Tensor:
        dtype = self._dtype(x) if self.precision.cast_forward_inputs else x.dtype
        return _blank(x, dtype) if x.is_meta else x.to("cpu", dtype)

    def _twin(self) -> nn.Module:
        twin = stand_in(self.model, lambda _, x: torch.empty(x.shape, dtype=self._dtype(x), device="meta")).train()
        made = {x: nn.Parameter(_blank(x, x.dtype), x.requires_grad) for x in twin.parameters()}
        for module in twin.modules():
            for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
                module._parameters[name] = made[x]
            for name, x in [*module.named_buffers(recurse=False), *vars(module).items()]:
                if isinstance(x, Tensor) and not x.is_cpu:
                    setattr(module, name, _blank(x, x.dtype) if x.is_meta else x.cpu())
        return twin

    def _follow(self, twin: nn.Module, device: _Tallying, hooks: ExitStack) -> None:
        for x in twin.parameters():
            (block := device.block_of(x)).has_values = False
            device.weights.add(block)
            if x.requires_grad:  # Gradients are counted apart.
                x.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
        holders = [id(x) for module in twin.modules() for x in module.parameters(recurse=False)]
        for name in self.structure.heads:
            x, weights = twin.get_parameter(name), self._weights(self.model.get_parameter(name))
            is_tied = holders.count(id(x)) > 1 or isinstance(twin.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            device.lazy[device.block_of(x)] = weights, is_tied
        for name, module in twin.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, device, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(self._leave, device, name)))
            if self.is_compiled and name in self.blocks:
                module.forward = partial(_compiled, device, name, self.repeats, module.forward)

    def _enter(self, device: _Tallying, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        around = self._stack[-1][0] if self._stack else self.first
        piece = self.blocks.get(name) or (self._outside if around is self.first else around)
        given = next((x for x in found((args, kwargs)) if x.is_floating_point()), None)
        if name in self.blocks:
            self._outside, piece.stream = self.last, 0 if given is None else given.nbytes
        if name in self.structure.experts and given is not None:
            self._calls.append((piece, module, given.numel() // given.shape[-1], given.nbytes, device.flops))
        self._pieces.setdefault(name, piece)
        self._stack.append((piece, self.structure.split_of(name)))
        device.enter(self._stack[-1])

    def _leave(self, device: _Tallying, name: str, module: nn.Module, *_: Any) -> None:
        piece, _ = self._stack.pop()  # type: ignore[assignment]
        if self._calls and self._calls[-1][1] is module:
            (*_, tokens, nbytes, before), count = self._calls.pop(), self.structure.experts[name]  # type: ignore[assignment]
            entries = sum(x.numel() for x in module.parameters() if x.ndim > 1) / count
            piece.experts.append(Experts(count, (device.flops - before) / (2 * entries * max(tokens, 1)), nbytes))
        piece, split = self._stack[-1] if self._stack else (self.first, STREAM)
        device.enter((self._outside if piece is self.first else piece, split))

    def _weights(self, x: Tensor) -> Weights:
        used, trains = self._dtype(x), x.requires_grad
        reduced = self.precision.reduce_dtype or used
        return Weights(x.nbytes, x.numel() * used.itemsize, trains * x.nbytes, trains * x.numel() * reduced.itemsize)

    def _piece_of(self, name: str) -> Piece:
        around = [name[:at] for at, letter in enumerate(name + ".") if letter == "."][::-1]
        known = ChainMap(self.blocks, self._pieces)
        return next(filter(None, map(known.get, around)), self.first)

    def _weigh(self, device: _Tallying) -> None:
        """A head has its own weight, unless that is tied."""
        of_heads = [id(head.weights) for head in device.heads if not head.is_tied]
        lone = zip(self.structure.heads, device.lazy.values(), strict=False)
        skipped = {id(self.model.get_parameter(name)) for name, (weights, _) in lone if id(weights) in of_heads}
        for name, x in self.model.named_parameters():
            if id(x) not in skipped:
                split = self.structure.split_of(module := name.rpartition(".")[0])
                self._piece_of(module).parts[split].weights.add(self._weights(x))
        for name in self.structure.regions:
            self._piece_of(name).regions += 1
        self.first.stream = self.last.stream = next((piece.stream for piece in self.blocks.values()), 0)

    def _has_eager_attention(self) -> bool:
        """That of transformers, which `cp` replaces."""
        configs = (getattr(module, "config", None) for module in self.model.modules())
        is_eager = any(getattr(config, "_attn_implementation", None) == "eager" for config in configs)
        return is_eager and any(split.kind == "squares" for piece in self.blocks.values() for split in piece.parts)

    def _folded(self) -> list[Piece]:
        def likeness(piece: Piece) -> Any:
            sizes = (
                (split, part.weights.stored, part.weights.trained, part.saved) for split, part in piece.parts.items()
            )
            return piece.stream, *((*facts, round(math.log1p(saved), 1)) for *facts, saved in sizes), *piece.attentions

        # The one of like blocks that saves the most stands for them all.
        by_size = sorted(self.blocks.values(), key=lambda piece: sum(part.saved for part in piece.parts.values()))
        kinds = {likeness(piece): piece for piece in by_size}
        return [kinds[likeness(piece)] for piece in self.blocks.values()]


def _blank(x: Tensor, dtype: torch.dtype) -> Tensor:
    return Spec.of(torch.empty(x.shape, dtype=dtype, device="meta")).fake()


def _compiled(device: _Tallying, name: str, repeats: bool, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return device.fusion.compiled(name, repeats, lambda: forward(*args, **kwargs))


def _roots(output: Any) -> list[Tensor]:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return [x for x in found(output if loss is None else loss) if x.requires_grad]
