"""Sums of the pieces' results, in float32. A result that is alone is passed on as its kernel gave it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardmesh.parallel.context.ring.passing import Stretch


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Sums:
    """For the positions of `run`. `likes` give the results' dtypes and their other sizes."""

    def __init__(self, likes: Sequence[Tensor], run: range) -> None:
        self.likes, self.run = likes, run
        self._alone: Sequence[Tensor] | None = None
        self._sums: Stretch | None = None

    def blanks(self, run: range) -> list[Tensor]:
        return [x.new_empty(len(x), len(run), *x.shape[2:]) for x in self.likes]

    def add(self, run: range, rows: range | None, parts: Sequence[Tensor]) -> None:
        if self._sums is None and self._alone is None and run == self.run and rows is None:
            self._alone = parts
        else:
            self._merge(self._so_far().at(run, rows), parts)

    def result(self) -> list[Tensor]:
        totals = self._alone or self._so_far().tensors
        return [x.to(like.dtype) for x, like in zip(totals, self.likes, strict=True)]

    def _so_far(self) -> Stretch:
        if self._sums is None:
            totals = self._nothing() if self._alone is None else [x.to(wide(x.dtype)) for x in self._alone]
            self._sums, self._alone = Stretch(self.run, totals), None
        return self._sums

    def _nothing(self) -> list[Tensor]:
        return [x.new_zeros(len(x), len(self.run), *x.shape[2:], dtype=wide(x.dtype)) for x in self.likes]

    def _merge(self, totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        for total, part in zip(totals, parts, strict=True):
            total.add_(part)


class Outputs(Sums):
    """An output and its log-sum-exp. Each part counts by its share of the softmax's denominator."""

    def _nothing(self) -> list[Tensor]:
        out, normalizer = super()._nothing()
        return [out, normalizer.fill_(-torch.inf)]

    def _merge(self, totals: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        (out, normalizer), (part, its_normalizer) = totals, parts
        joined = torch.logaddexp(normalizer, its_normalizer)
        old, new = (
            (x - joined).exp_().masked_fill_(x == -torch.inf, 0)[..., None] for x in (normalizer, its_normalizer)
        )
        out.mul_(old).addcmul_(part, new)
        normalizer.copy_(joined)
