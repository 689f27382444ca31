"""The parameters of one `fully_shard` call, which are gathered and reduced together."""

from __future__ import annotations

import collections
import enum
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp import streams
from shardmesh.parallel.fsdp.entry import Entry
from shardmesh.parallel.fsdp.gather import Gatherer
from shardmesh.parallel.fsdp.gradients import take_gradients
from shardmesh.parallel.fsdp.policies import Settings
from shardmesh.parallel.fsdp.reduce import Reducer, Reduction
from shardmesh.parallel.fsdp.slots import Slot

_ADVICE = (
    "Every rank of a data-parallel mesh must call the same fully sharded modules, in the same order, and run "
    "backward through them. Leave a module that only some ranks use, such as an expert, inside its parent's unit."
)
# Identical blocks send identical shapes, so only their numbers tell the watchdog that ranks have mixed them up.
_units_made: collections.Counter[tuple[int, ...]] = collections.Counter()


class Shown(enum.Enum):
    """Where the module shows a unit's gathered parameters."""

    NOWHERE = enum.auto()
    # `module.weight` is gathered, as code that uses the last layer after forward expects, while `parameters()` gives
    # the shards, as `zero_grad()` and a new optimizer need.
    AS_ATTRIBUTES = enum.auto()
    REGISTERED = enum.auto()


class Unit:
    """Gathers, frees and reduces when told to. Every rank must tell it the same, in the same order."""

    def __init__(self, modules: list[nn.Module], slots: dict[str, Slot], mesh: DeviceMesh, settings: Settings) -> None:
        self.name = ", ".join(type(module).__name__ for module in modules)
        self.module, self.slots, self.mesh, self.settings = modules[0], slots, mesh, settings
        self.prefetches: dict[str, list[Unit]] = {}
        self._reset()
        for slot in slots.values():
            slot.units.append(self)

    def _reset(self) -> None:
        self.group = self.mesh.group()
        self.number = _units_made[self.group.ranks]
        _units_made[self.group.ranks] += 1
        self.entries: list[Entry] = []
        self.gatherers: list[Gatherer] = []
        self.reducers: list[Reducer] = []
        self.trainable: list[Entry] = []
        self.is_planned = self.is_gathered = False
        self.shown = Shown.NOWHERE
        self._places: list[tuple[Slot, Tensor]] = []
        self._arrival: torch.cuda.Event | None = None
        self._lane = streams.lane("gather", self.mesh.device)
        # The rest is the schedule's.
        self.users = 0  # calls whose forward or backward is running
        self.owes_reduction = False
        self.is_pinned = False  # the user asked to keep it gathered, and answers for the shards not changing
        # A graph made by `create_graph` reads the parameters, and has no nodes of ours to ask for them. They stay
        # until an ordinary backward has ended.
        self.is_held = False
        self.is_watched = False
        self.gathered_in = -1  # the number of the forward pass
        self.calls: weakref.WeakSet[Any] = weakref.WeakSet()  # those that still await their backward
        self.family: dict[Unit, None] = {self: None}  # as a root: the units that have run inside it
        self.orders: dict[str, list[Unit]] = {}  # as a root: the order in which they last ran, by phase

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("name", "module", "slots", "mesh", "settings", "prefetches")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def refresh(self) -> None:
        """Follow what was done to the module's parameters since the last forward."""
        changed = not (self.is_planned and all(map(Entry.is_current, self.entries)))
        if changed:
            self._plan()
        for entry in self.entries:
            if entry.gathered.requires_grad != entry.sharded.requires_grad:
                entry.gathered.requires_grad_(entry.sharded.requires_grad)
                changed = True
        if changed:
            self._plan_reductions()

    def _plan(self) -> None:
        for call in self.calls:
            call.is_outdated = True  # its graph holds the old parameters, so its gradients would go nowhere
        if self.owes_reduction:
            raise RuntimeError(f"the parameters of {self.name} were replaced while it held unsynced gradients")
        self.release()
        named = [(name, slot) for name, slot in self.slots.items() if slot.sharded() is not None]
        for name, slot in named:
            self._check(name, slot)
        ties = _grouped(named, lambda item: id(item[1].sharded()))
        precision = self.settings.precision
        self.entries = [Entry(tied[0][0], [slot for _, slot in tied], precision) for tied in ties]
        with torch.inference_mode(False):
            alike = _grouped(self.entries, lambda entry: (entry.dtype, entry.group))
            self.gatherers = [Gatherer(entries, self.mesh.device) for entries in alike]
        self._places = [(slot, entry.gathered) for entry in self.entries for slot in entry.slots]
        self.is_planned, self.is_watched = True, False

    def _check(self, name: str, slot: Slot) -> None:
        value, where = slot.sharded(), f"parameter {name!r} of {self.name}"
        if not slot.sharding.fits(value):
            raise RuntimeError(
                f"{where} was replaced after fully_shard by one that is not split as {slot.sharding.layout}. Change "
                "the model and apply tensor parallelism before fully_shard, and set values with load_state_dict"
            )
        device, home = value._local_tensor.device, slot.sharding.device
        if device.type != home.type:
            advice = (
                "call to_empty(device={!r}) and initialize or load it" if value.is_meta else "move it with to({!r})"
            )
            raise RuntimeError(f"{where} is on {device}, but its shards belong on {home}: {advice.format(home.type)}")

    def _plan_reductions(self) -> None:
        if any(reducer.partial is not None for reducer in self.reducers):
            raise RuntimeError(f"{self.name} was changed while set_requires_all_reduce(False) held back its gradients")
        trainable = [entry for entry in self.entries if entry.sharded.requires_grad]
        alike = _grouped(trainable, lambda e: (e.reduce_dtype, e.layout.dtype, e.device, e.group, e.replicas))
        with torch.inference_mode(False):
            self.reducers = [Reducer(entries, self.mesh.device) for entries in alike]
        self.trainable = [entry for reducer in self.reducers for entry in reducer.entries]

    def gather(self) -> None:
        """Start the all-gather, unless that is done already."""
        if self.is_gathered or not self.gatherers:
            return
        self.group.agree("the fully sharded module to gather", self.number, _ADVICE)
        for gatherer in self.gatherers:
            gatherer.allocate()
        self.is_gathered = True
        self._arrival = self._lane.run(f"FSDP::all_gather ({self.name})", self.module, self._fill)

    def _fill(self) -> None:
        for gatherer in self.gatherers:
            gatherer.fill(self.settings.custom_all_gather)

    def wait(self) -> None:
        """Make the current stream wait for the all-gather."""
        if self._arrival is not None:
            self._arrival.wait()
            self._arrival = None
        if self.is_gathered:
            self.drop_parts()

    def drop_parts(self) -> None:
        for gatherer in self.gatherers:
            gatherer.part = None

    def show(self, where: Shown) -> None:
        if where is self.shown:
            return
        if self.shown is Shown.REGISTERED:
            for slot, _ in self._places:
                slot.take_back(self)
        elif self.shown is Shown.AS_ATTRIBUTES:
            for slot, _ in self._places:
                vars(slot.module).pop(slot.name, None)
        if where is Shown.REGISTERED:
            for slot, gathered in self._places:
                slot.lend(self, gathered)
        elif where is Shown.AS_ATTRIBUTES:
            for slot, gathered in self._places:
                vars(slot.module)[slot.name] = gathered
        self.shown = where

    def hide(self) -> None:
        """Register the shards again, unless the module is running."""
        if not self.users and self.shown is Shown.REGISTERED:
            self.show(Shown.NOWHERE)

    def release(self, keep_among: int | None = None) -> None:
        """Show the shards and free the gathered parameters, but for a share of them among `keep_among` ranks."""
        if self.users:
            return
        self.show(Shown.NOWHERE)
        self.wait()
        self.is_pinned = False
        if not self.is_gathered:
            self.drop_parts()
            return
        self.is_gathered = False
        for gatherer in self.gatherers:
            if keep_among is not None:
                group = self.mesh.group(-1)
                first = group.rank - group.rank % keep_among
                gatherer.keep_part(group.subgroup(group.ranks[first : first + keep_among]))
            gatherer.free()

    def write_back(self) -> None:
        if self.is_gathered:
            for gatherer in self.gatherers:
                gatherer.write_back()

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of the gathered parameters."""
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        return local.layout is torch.strided and any(private.shares_storage(local, g.buffer) for g in self.gatherers)

    def has_gradients(self) -> bool:
        return any(entry.gathered.grad is not None for entry in self.trainable)

    def is_overdue(self) -> bool:
        """Whether earlier backward passes left gradients that the settings no longer hold back."""
        return self.owes_reduction or (self.settings.all_reduce and any(r.partial is not None for r in self.reducers))

    def accumulate(self) -> None:
        """Keep this backward's gradients for a later reduction. Autograd does it, unless the dtype is to widen."""
        widened = [entry for entry in self.trainable if entry.reduce_dtype != entry.dtype]
        for entry, gradient in zip(widened, take_gradients(widened), strict=True):
            entry.accumulated = None if gradient is None else gradient.to(entry.reduce_dtype)

    def reduce(self) -> list[Reduction]:
        """Start reducing the gradients so far."""
        self.group.agree("the fully sharded module to reduce", self.number, _ADVICE)
        gradients, reductions = take_gradients(self.trainable), []
        for reducer in self.reducers:
            mine, gradients = gradients[: len(reducer.entries)], gradients[len(reducer.entries) :]
            reductions.append(reducer.start(mine, self.settings, self.name, self.module))
        self.owes_reduction = False
        return reductions

    def discard_gradients(self) -> None:
        for entry in self.entries:
            entry.gathered.grad = entry.accumulated = None
        for reducer in self.reducers:
            reducer.partial = None
        self.owes_reduction = False


def _grouped(items: Iterable[Any], key: Callable[[Any], object]) -> list[list[Any]]:
    """The items with equal keys together, in the order of their first appearance."""
    groups: dict[object, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
