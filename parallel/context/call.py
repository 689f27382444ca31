"""One call of attention, in whichever way it was made."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


def order_of(query: Tensor) -> tuple[int, ...]:
    """How the output's dims lie in memory: as the query's, as in torch, so that the same views work."""
    return (0, 1, 2, 3) if query.stride(1) > query.stride(2) else (0, 2, 1, 3)


@dataclass(frozen=True)
class Attention:
    """`query`, `key` and `value` are rows by heads by positions by features. Several query heads may share a key head.

    Attributes:
        mask: True or a bias for each pair that is attended to, with the positions of the whole row.
        is_causal: Whether the nth query sees the keys up to the nth.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before the mask.
        sinks: For each head, the score of one more key, whose value is zero.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def with_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> Attention:
        return replace(self, query=query, key=key, value=value)

    @property
    def _is_cast(self) -> bool:
        device = self.query.device.type
        return device != "meta" and torch.is_autocast_enabled(device) and self.query.dtype != torch.float64

    def autocast(self) -> Attention:
        if not self._is_cast:
            return self
        return self.with_inputs(*(x.to(torch.get_autocast_dtype(x.device.type)) for x in self.inputs))

    def fault(self) -> str | None:
        """What is wrong with it, apart from the numbers of positions."""
        query, key, value = (tuple(x.shape) for x in self.inputs)
        shapes = f"query {query}, key {key} and value {value}"
        if not len(query) == len(key) == len(value) == 4 or 0 in (*query[:2], *key[:2], query[3], value[3]):
            return f"{shapes} must each be rows by heads by positions by features"
        if key[:3] != value[:3] or (query[0], query[3]) != (key[0], key[3]) or query[1] % key[1]:
            return f"{shapes} do not fit each other"
        if not self.query.is_floating_point() or not (self._is_cast or len({x.dtype for x in self.inputs}) == 1):
            return f"query, key and value need one floating dtype; got {[x.dtype for x in self.inputs]}"
        if self.mask is not None and (self.is_causal or not 2 <= self.mask.ndim <= 4):
            return "a mask has 2 to 4 dims, and takes the place of is_causal"
        if self.mask is not None and not (self.mask.dtype == torch.bool or self.mask.is_floating_point()):
            return f"a mask is of bools or floats, not of {self.mask.dtype}"
        if self.sinks is not None and self.sinks.shape != query[1:2]:
            return f"sinks has one score for each of the {query[1]} heads; got the shape {tuple(self.sinks.shape)}"
        if not 0 <= self.dropout <= 1 or not (self.softcap is None or self.softcap > 0):
            return f"dropout is from 0 to 1, and softcap above 0; got {self.dropout} and {self.softcap}"
        return None

    def by_formula(self) -> Tensor:
        """On whole tensors, with no fused kernel, no dropout and a mask of floats or none."""
        key, value = (x.repeat_interleave(self.query.shape[1] // x.shape[1], 1) for x in self.inputs[1:])
        scores = self.query @ key.transpose(2, 3) * (self.query.shape[3] ** -0.5 if self.scale is None else self.scale)
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        if self.mask is not None:
            scores = scores + self.mask
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
        return scores.softmax(3)[..., : key.shape[2]] @ value
