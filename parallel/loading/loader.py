"""`DataLoader`: torch's loader, given each rank's rows of the global batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import data

from shardmesh.collectives.control import values_of
from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel.analysis.host_generators import host_generators_kept, seed_host
from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.loading import order
from shardmesh.parallel.loading.joining import Collate, global_batch
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.batches import on_device
from shardmesh.parallel.rows.generators import seed_from

_PASSED_ON = {"num_workers", "pin_memory", "prefetch_factor", "worker_init_fn", "multiprocessing_context", "timeout"}


class DataLoader:
    """Loads global batches that are the same on any mesh. Every rank iterates it, and reads only its own rows.

    Its state is one position in the epoch, so put it in a checkpoint, and a job resumes on any mesh. It leaves the
    generators alone: what a data set draws depends only on `seed`, the epoch and the sample's position.

    Args:
        dataset: Map-style, or iterable. Every rank reads all of an iterable one, and collates only its own rows.
        mesh: The one that was given to `parallelize`.
        batch_size: The rows of a batch, over all ranks.
        shuffle: Whether each epoch has another order. An iterable data set must shuffle itself.
        seed: For that order, and for what the data set draws.
        drop_last: Whether to leave out a last batch that is short.
        collate_fn: As in torch. It may pad to the longest sample.
        local_batches: Yield each rank's rows as plain tensors, not the whole batch as DTensors. A last batch with
            fewer rows than there are data-parallel ranks is then added to the one before it.
        options: For torch's loader: `num_workers`, `pin_memory`, `prefetch_factor`, `worker_init_fn`,
            `multiprocessing_context` and `timeout`.

    Attributes:
        epoch: How many passes over the data have ended.
        position: How many samples of this epoch it has yielded, over all ranks.

    Example:
        >>> loader = DataLoader(range(12), mesh, batch_size=4)
        >>> batch = next(iter(loader))
        >>> print(batch.full_tensor(), batch.to_local())
        tensor([0, 1, 2, 3]) tensor([0, 1])
        >>> resumed = DataLoader(range(12), mesh, batch_size=4)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> print([batch.full_tensor().tolist() for batch in resumed])
        [[4, 5, 6, 7], [8, 9, 10, 11]]
    """

    def __init__(
        self,
        dataset: Any,
        mesh: DeviceMesh,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        local_batches: bool = False,
        **options: Any,
    ) -> None:
        self._axes = axes = Axes.of(mesh)
        self._is_stream = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")
        if unknown := sorted(options.keys() - _PASSED_ON):
            raise TypeError(f"DataLoader takes no {unknown[0]}; of torch's other options it takes {sorted(_PASSED_ON)}")
        if not is_count(batch_size, least := axes.shares if local_batches else 1):
            raise PlanError(f"batch_size counts the rows of all ranks, and is at least {least}; got {batch_size!r}")
        if self._is_stream and (shuffle or isinstance(dataset, Iterator)):
            raise PlanError("an iterable data set must shuffle itself, and start anew each time that it is iterated")
        self.dataset, self.batch_size, self._options = dataset, batch_size, options
        self._shuffle, self._seed, self._drop_last, self._is_local = shuffle, seed, drop_last, local_batches
        self._collate = collate_fn or data.default_collate
        self.epoch = self.position = self._start = 0
        first, *others = values_of(axes.everyone.group(), [self._length(), batch_size, shuffle, seed, drop_last])
        if different := [other for other in others if other != first]:
            raise PlanError(
                "every rank gives DataLoader the whole data set, and the same arguments; but the length, batch_size, "
                f"shuffle, seed and drop_last are {first} on one rank and {different[0]} on another"
            )

    def _length(self) -> int | None:
        return None if self._is_stream else len(self.dataset)

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        if not isinstance(self.dataset, Sized):
            raise TypeError("this iterable data set has no length")
        whole, rest = divmod(len(self.dataset), self.batch_size)
        is_joined = self._is_local and whole and rest < self._axes.shares
        return whole + bool(rest and not self._drop_last and not is_joined)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless it is the present one. Epochs also follow each other by themselves."""
        if epoch != self.epoch:
            self.epoch, self.position, self._start = epoch, 0, 0

    def __iter__(self) -> Iterator[Any]:
        """From the start of the epoch, or from the position that was loaded."""
        length = self._length()
        if length and self._start < self.position > length - (self.batch_size if self._drop_last else 1):
            self.set_epoch(self.epoch + 1)  # The last loop took the last batch, and asked for no more.
        self.position = self._start
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        reader = _Reader(None if self._is_stream else self.dataset, self._collate, seed_from(self._seed, self.epoch))
        with torch.device("cpu"):
            options = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator(), **self._options}
            parts = iter(data.DataLoader(reader, sampler=self._shares(reader.seed), **options))
        return self._batches(parts)

    def _shares(self, seed: int) -> Iterator[_Share]:
        axes, position, size, length = self._axes, self._start, self.batch_size, self._length()
        if length is None:
            runs = order.runs_of_samples(self.dataset, seed, position, size)
        else:
            runs = order.runs_of_indices(length, self._shuffle, seed, position, size)
        runs = (run for run in runs if len(run) == size or not self._drop_last)
        for run in order.with_tail_joined(runs, axes.shares) if self._is_local else runs:
            if self._is_local and len(run) < axes.shares:
                raise PlanError(f"with local_batches, {len(run)} samples are too few for {axes.shares} ranks")
            rows = axes.rows_of_all(len(run))
            even = range(len(run) * axes.share // axes.shares, len(run) * (axes.share + 1) // axes.shares)
            mine = even if self._is_local else rows[axes.share]
            may_differ = self._collate is not data.default_collate or not rows[-1]
            yield _Share(run[mine.start : mine.stop], position + mine.start, len(run), may_differ and self._joins)
            position += len(run)

    @property
    def _joins(self) -> bool:
        return self._axes.shares > 1 and not self._is_local

    def _batches(self, parts: Iterator[Any]) -> Iterator[Any]:
        for batch, held, count in parts:
            if self._joins:
                seed = seed_from(self._seed, self.epoch, self.position)
                batch = global_batch(batch, held.samples, count, partial(_collated, self._collate, seed), self._axes)
            self.position += count
            yield on_device(batch, self._axes)
        self.set_epoch(self.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank."""
        order = {"seed": self._seed, "shuffle": self._shuffle, "length": self._length()}
        return {"epoch": self.epoch, "position": self.position, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The mesh and `batch_size` may be others than when it was saved, but the order of the samples may not."""
        for name, value in self.state_dict().items():
            if name not in ("epoch", "position") and state[name] != value:
                raise PlanError(
                    f"the loader was saved with {name} {state[name]!r} and now has {value!r}, so its position means "
                    "other samples; make it as before, or leave it out of the state to start the data anew"
                )
        self.epoch, self.position, self._start = state["epoch"], state["position"], state["position"]


@dataclass(frozen=True)
class _Share:
    """This rank's part of a batch of `count`: indices, or a stream's samples, from `position` on."""

    keys: list[Any]
    position: int
    count: int
    keeps_samples: bool


class _Held:
    """Samples that may have to be collated again. Torch does not look inside, and so does not pin them."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples


@dataclass
class _Reader(data.Dataset[Any]):
    """What the workers run."""

    dataset: Any
    collate: Collate
    seed: int

    def __getitem__(self, share: _Share) -> tuple[Any, _Held, int]:
        with host_generators_kept():
            samples = (
                share.keys if self.dataset is None else list(map(self._sample, enumerate(share.keys, share.position)))
            )
        batch = _collated(self.collate, seed_from(self.seed, "collate", share.position), samples) if samples else None
        return batch, _Held(samples if share.keeps_samples else []), share.count

    def _sample(self, place: tuple[int, int]) -> Any:
        seed_host(seed_from(self.seed, place[0]))
        return self.dataset[place[1]]


def _collated(collate: Collate, seed: int, samples: list[Any]) -> Any:
    with host_generators_kept():
        seed_host(seed)
        return collate(list(samples))  # It may sort its list in place.


def _unchanged(value: Any) -> Any:
    return value
