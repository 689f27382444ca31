"""A faked device that charges each kernel and each new tensor to a part of the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.nested import found
from shardmesh.parallel.choosing.survey import EXPERTS, STREAM, Attention, Part, Piece, Split
from shardmesh.parallel.hardware.profile import DeviceProfile, Kernel, host_seconds, kernel_seconds
from shardmesh.parallel.logits.operations import FOLLOWED_OPS
from shardmesh.parallel.simulation import costs
from shardmesh.parallel.simulation.guessing import GuessingDevice
from shardmesh.parallel.simulation.origins import Origins
from shardmesh.parallel.simulation.timeline import Block, MemoryTimeline

Place = tuple[Piece, Split]
_MEAN, _SUM = 1, 2  # As ATen numbers a loss's reductions.


class Tally(GuessingDevice):
    """For rows of `length` tokens. Its user says where the forward is, and the backward pass follows from that.

    Attributes:
        weights: Each weight's name, by its block.
        shapes: The weights' sizes, each sorted. Those of the example's length are left out.
        lazy: The names of those that make lazy logits.
        logits: For each product with one of those: its name, and the matmul's positions, width and classes.
        computes_logits: Whether an op followed for which those would not stay lazy.
        means: Losses that are a mean over what a layer gave, and so the same in any micro-batches.
        sums: Scalars that come from a sum over the rows, which a mean of micro-batches would divide.
    """

    def __init__(self, profile: DeviceProfile, length: int, first: Piece) -> None:
        super().__init__(MemoryTimeline())
        self.profile, self.length = profile, length
        self.weights: dict[Block, str] = {}
        self.shapes: set[tuple[int, ...]] = set()
        self.lazy: set[str] = set()
        self.logits: list[tuple[str, int, int, int]] = []
        self.has_batch_norm = self.mixes_positions = self.computes_logits = False
        self.means: set[Block] = set()
        self.sums: set[Block] = set()
        self._follows_a_layer = False  # Whether the last matmul was with a weight.
        self._origins = Origins[Place]((first, STREAM))
        self._makers: dict[Block, Part] = {}
        self._square: Split | None = None  # While an op on such tensors runs.
        self._began: dict[Piece, int] = {}  # The bytes that were allocated when each one's backward did.

    def enter(self, place: Place) -> None:
        """What follows lazy logits is the loss, which they do in another way. So it is charged to no piece."""
        if not self.logits:
            self._origins.begin(place)

    def end_forward(self) -> None:
        for block, part in self._makers.items():
            part.saved += block.nbytes
        self.timeline.enter("backward")

    def _part(self) -> Part:
        piece, split = self._origins.of_running_node()
        return piece.parts[self._square or split]

    def launch(self, kernel: Kernel) -> None:
        super().launch(kernel)
        own = self._part().passes[self.timeline.phase == "backward"]
        own.kernels += 1
        own.host += host_seconds(self.profile, self.recording.events.pop().before)
        seconds = kernel_seconds(self.profile, kernel) - self.profile.kernel_time
        if "matmul" in kernel.rate:  # Without reading the weights, which does not grow with the tokens.
            own.matmuls += kernel.amount / getattr(self.profile, kernel.rate)
        elif "attention" in kernel.rate:
            own.attention += seconds
        else:
            own.others += seconds

    def _account(self, op: Any, args: Any, named: dict[str, Any], result: Any, tensors: list[Tensor]) -> None:
        name, (piece, split) = op.overloadpacket.__name__, self._origins.of_running_node()
        square = next((x for x in (*found(result), *tensors) if self._is_square(x, name)), None)
        self._square = None if square is None else Split("squares", split.units if square.shape[-3] > 1 else 1)
        if self.timeline.phase == "forward":
            self._note(name, named, result, tensors)
            if costs.is_attention(name):
                piece.attentions.append(self._attention(op, named, split))
        super()._account(op, args, named, result, tensors)
        for x in found(result):
            self._makers.setdefault(self.block_of(x), self._part())
        if self.timeline.phase == "backward":
            self._note_spike(piece, split, found(result))
        self._square = None

    def _note_spike(self, piece: Piece, split: Split, results: list[Tensor]) -> None:
        """Weights' gradients do not grow with the tokens, and split experts run other code."""
        for x in results:
            if x.ndim > 1 and tuple(sorted(x.shape)) in self.shapes:
                self.timeline.resize(self.block_of(x), 0)
        began = self._began.setdefault(piece, self.timeline.allocated)
        if split != EXPERTS:
            piece.spike = max(piece.spike, self.timeline.allocated - began)

    def _is_square(self, x: Tensor, name: str) -> bool:
        """In three dims it could also be a row that is as long as the model is wide."""
        has_heads = x.ndim > 3 or (x.ndim == 3 and (x.dtype == torch.bool or name == "bmm"))
        return has_heads and x.shape[-2:] == (self.length,) * 2 and self.length > 1 and not costs.is_attention(name)

    def _attention(self, op: Any, named: dict[str, Any], split: Split) -> Attention:
        query, key, value = named["query"], named["key"], named["value"]
        causal = costs.flops(op, (), named | {"is_causal": True}, None) / self.profile.attention
        # A learned bias, or keys of another length, keep a block on DTensors.
        bias = named.get("attn_bias")
        self.mixes_positions |= key.shape[2] != query.shape[2] or (bias is not None and bias.requires_grad)
        heads = split.units if split.kind == "layers" else key.shape[1]
        return Attention(query.nbytes, key.nbytes + value.nbytes, heads, causal)

    def _note(self, name: str, named: dict[str, Any], result: Any, tensors: list[Tensor]) -> None:
        piece, split = self._origins.of_running_node()
        self.has_batch_norm |= "batch_norm" in name and bool(named.get("training", True))
        if (
            name in ("nll_loss_forward", "mse_loss")
            and named.get("reduction", _MEAN) == _MEAN
            and self._follows_a_layer
        ):
            self.means.add(self.block_of(found(result)[0]))
        is_sum = name == "sum" or named.get("reduction") == _SUM or any(self.block_of(x) in self.sums for x in tensors)
        if is_sum and (scalars := [x for x in found(result) if not x.ndim and x.is_floating_point()]):
            self.sums.add(self.block_of(scalars[0]))
        if logits := [x for x in tensors if self._is_logits(x)]:
            self.computes_logits |= name.rstrip("_") not in FOLLOWED_OPS or len(logits) > 1
        if name in ("convolution", "cumsum") and piece.stream and split != EXPERTS:
            self.mixes_positions |= tensors[0].is_floating_point()
        if name in costs.MATMULS and self._square is None:
            self._note_matmul(result, *[x for x in tensors if x.ndim > 1][-2:])

    def _is_logits(self, x: Tensor) -> bool:
        is_wide = x.ndim > 1 and any(x.shape[-1] == classes for *_, classes in self.logits)
        return is_wide and x.is_floating_point() and self.block_of(x) not in self.weights

    def _note_matmul(self, result: Tensor, left: Tensor, right: Tensor) -> None:
        self._follows_a_layer = self.block_of(right) in self.weights
        if (weight := self.weights.get(self.block_of(right))) in self.lazy and result.ndim == 2:
            self.logits.append((weight, len(left), len(right), right.shape[1]))
            self._origins.begin((Piece(), STREAM), is_in_an_op=True)
        else:
            self._part().matmul_inputs += sum(x.nbytes for x in (left, right) if self.block_of(x) not in self.weights)
            self._part().matmul_outputs.append(result.nbytes)
