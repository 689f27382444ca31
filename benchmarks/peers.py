"""What a rank of a dry job would get from real peers. The `dry` back end gives zeros, or the rank's own tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.collectives.backends.base import DONE, Work
from shardmesh.collectives.backends.dry import Dry
from shardmesh.parallel.expert.travel.routes import Routes


@contextmanager
def receiving_noise() -> Iterator[None]:
    """A GPU multiplies zeros faster."""
    usual = Group._pass

    def with_noise(group: Group, kind: str, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Work:
        work = usual(group, kind, tensors, *args, **kwargs)
        for x in tensors if kind == "recv" else ():
            x.normal_() if x.itemsize == 2 else x.fill_(12)  # The wider ones are log-sum-exps.
        return work

    with mock.patch.object(Group, "_pass", with_noise):
        yield


@contextmanager
def with_a_last_stage() -> Iterator[None]:
    """It tells the weight of the loss, by which all stages divide."""

    def broadcast(backend: Dry, x: Tensor, root: int) -> Work:
        x.fill_(1) if root != backend.rank else None
        return DONE

    with mock.patch.object(Dry, "broadcast", broadcast):
        yield


@contextmanager
def chosen_by_lot(device: torch.device, favour: float = 1.0, favourites: int = 0) -> Iterator[None]:
    """The routers do their work, but the tokens go to experts that were drawn beforehand.

    An untrained router has favourites of its own. Here each of the first `favourites` is `favour` times as likely.
    """
    usual = Routes.__init__

    @cache
    def drawn(tokens: int, chosen: int, experts: int) -> Tensor:
        odds = torch.ones(tokens, experts, device=device)
        odds[:, :favourites] = favour
        return odds.multinomial(chosen)

    def by_lot(routes: Routes, choices: Tensor, weights: Tensor, deal: Any, *rest: Any) -> None:
        usual(routes, drawn(*choices.shape, deal.experts), weights, deal, *rest)

    with mock.patch.object(Routes, "__init__", by_lot), nullcontext() if favour == 1 else _all_ranks_alike():
        yield


@contextmanager
def _all_ranks_alike() -> Iterator[None]:
    """Each rank sends this one what it sends itself. `dry` alone echoes all that it sends: the mean load."""

    def all_to_all(self: Dry, out: Tensor, tensor: Tensor, out_counts: Any, in_counts: Any) -> Work:
        own, out = tensor.numel() // self.size if in_counts is None else in_counts[0], out.view(-1)
        if len(out) == own * self.size:
            self.all_gather(out, tensor.view(-1)[:own], None)
        else:
            for part in out.split(max(tensor.numel(), 1)):
                part.copy_(tensor.view(-1)[: len(part)])
        return DONE

    with mock.patch.object(Dry, "all_to_all", all_to_all):
        yield
