"""The parameters of one `fully_shard` call, which are gathered and reduced together."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.collectives.streams import wait_for
from shardmesh.dtensor import DeviceMesh, dynamo
from shardmesh.dtensor.movement.aliasing import write_count
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.added_parameters import AddedParameters, Place, averaged
from shardmesh.parallel.fsdp.communication import streams
from shardmesh.parallel.fsdp.communication.accumulation import Unsynced
from shardmesh.parallel.fsdp.communication.encoded import EncodedGatherer
from shardmesh.parallel.fsdp.communication.entry import Entry
from shardmesh.parallel.fsdp.communication.gather import Gatherer
from shardmesh.parallel.fsdp.communication.gradients import take_gradients
from shardmesh.parallel.fsdp.communication.reduce import Reducer, Reduction
from shardmesh.parallel.fsdp.policies import Settings
from shardmesh.parallel.fsdp.slots import Slot, holder_of
from shardmesh.parallel.fsdp.torch_private import has_gradient_hooks
from shardmesh.parallel.fsdp.views import copy_views_for_hooks

_ADVICE = (
    "Every rank of a data-parallel mesh must call the same fully sharded modules, in the same order, and run "
    "backward through them. Leave a module that only some ranks use, such as an expert, inside its parent's unit."
)
# Identical blocks send identical shapes, so only their numbers tell the watchdog that ranks have mixed them up.
_units_made: collections.Counter[tuple[int, ...]] = collections.Counter()
# By the id of a gathered parameter, for as long as its entry lives, and so holds it.
_owners: dict[int, weakref.ref[Unit]] = {}
living_units: weakref.WeakSet[Unit] = weakref.WeakSet()
# How many of a unit's calls can still be entered by a tensor other than their result, once that result is gone.
_CALLS_KEPT = 1024


class Unit:
    """Gathers, frees and reduces when told to. Every rank must tell it the same, in the same order."""

    def __init__(
        self,
        modules: list[nn.Module],
        slots: dict[str, Slot],
        ignored: list[Place],
        mesh: DeviceMesh,
        settings: Settings,
    ) -> None:
        self.name = ", ".join(type(module).__name__ for module in modules)
        self.module, self.slots, self.mesh, self.settings = modules[0], slots, mesh, settings
        self.prefetches: dict[str, list[Unit]] = {}
        self.additions = AddedParameters(modules, ignored, mesh)
        # Whether its parameters are all on other stages of a pipeline.
        self.is_elsewhere = bool(slots) and not any(slot.sharding.is_on_stage for slot in slots.values())
        self.has_ties = False  # whether another unit holds one of its parameters too
        self._reset()
        for slot in slots.values():
            slot.units.append(self)
            slot.claim()
            for other in {unit for tied in slot.sharding.slots for unit in tied.units} - {self}:
                self.has_ties = other.has_ties = True

    def _reset(self) -> None:
        self.group = self.mesh.group()
        self.number = _units_made[self.group.ranks]
        _units_made[self.group.ranks] += 1
        living_units.add(self)
        self.entries: list[Entry] = []
        self.gatherers: list[Gatherer] = []
        self.reducers: list[Reducer] = []
        self.trainable: list[Entry] = []  # in the reducers' order
        self._reduced: list[Entry] = []  # the same, in the order of `entries`
        self._of_others: list[Slot] = []  # those of its stage that only other ranks hold, such as their experts
        self.is_planned = self.is_gathered = self.is_exact = self._is_marked = False
        self.plan = 0  # counts the sets of gathered parameters that it has had
        self.is_shown = False  # whether the module holds the gathered parameters, in place of the shards
        self._before_edits: list[Tensor] = []  # while the user has them: this rank's parts as they were handed out
        self._writes: list[Any] = []  # while they are kept: how often the shards had been written to
        self._places: list[tuple[Slot, Tensor]] = []
        self._arrival: torch.cuda.Event | None = None
        self._side_stream = streams.side_stream("gather", self.mesh.device)
        # The rest is the schedule's.
        self.users = 0  # calls whose forward or backward is running
        self.owes_reduction = False
        self.is_pinned = False  # the user asked to keep it gathered, and answers for the shards not changing
        # A graph made by `create_graph` reads the parameters, and has no nodes of ours to ask for them. They stay
        # until an ordinary backward has ended.
        self.is_held = False
        self.is_kept = False  # gathered from its forward to its backward
        self.gathered_in = -1  # the number of the forward pass
        self.calls: collections.deque[Any] = collections.deque(maxlen=_CALLS_KEPT)
        self.family: dict[Unit, None] = {self: None}  # as a root: the units that have run inside it
        self.orders: dict[str, list[Unit]] = {}  # as a root: the order in which they last ran, by phase

    def __getstate__(self) -> dict[str, Any]:
        kept = ("name", "module", "slots", "additions", "mesh", "settings", "prefetches", "has_ties", "is_elsewhere")
        return {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"is_elsewhere": False} | state)
        self._reset()

    @property
    def gradient_scale(self) -> float:
        """What the mean of the ranks' gradients is multiplied by."""
        return self.mesh.size() / (self.settings.divide_factor or self.mesh.size())

    @property
    def is_trained(self) -> bool:
        """Whether any of its ranks has gradients to reduce."""
        return bool(self.trainable) or any(slot.sharded().requires_grad for slot in self._of_others)

    def refresh(self, is_exact: bool = False) -> None:
        """Follow what was done to the module's parameters since the last forward. Exact ones are not cast to fp8."""
        self.drop_cleared_gradients()
        if is_exact != self.is_exact:
            self.is_exact = is_exact
            self.is_planned &= not any(slot.encoding for slot in self.slots.values())
        if not (self.is_planned and all(map(Entry.is_current, self.entries))):
            self._plan()
        if not self.settings.keeps_casts:
            self.expire_casts()
        self.additions.refresh()
        copy_views_for_hooks(self, self.additions.hook_tables)
        for entry in self.entries:
            entry.pass_attributes(entry.sharded, entry.gathered)
        self._follow_freezing()

    def expire_casts(self) -> None:
        """The shards may have changed, so the next gather must cast them to fp8 again."""
        for gatherer in self.gatherers:
            gatherer.is_stale = True

    def _follow_freezing(self) -> list[Entry]:
        """Returns the entries that need gradients."""
        trainable = []
        for entry in self.entries:
            if (trains := entry.sharded.requires_grad) != entry.gathered.requires_grad:
                entry.gathered.requires_grad_(trains)
            if trains:
                trainable.append(entry)
        return trainable

    def prepare_backward(self) -> None:
        """As on one device, a parameter gets a gradient if it needed one in the forward pass and needs one now."""
        self.close_old_gradients()
        trainable = self._follow_freezing()
        if trainable != self._reduced:
            self.settle()
            self._reduced = trainable
            alike = _grouped_casts_first(
                trainable, lambda e: (e.reduce_dtype, e.layout.dtype, e.device, e.group, e.replicas)
            )
            self.reducers = [Reducer(entries, self.mesh) for entries in alike]
            self.trainable = [entry for reducer in self.reducers for entry in reducer.entries]

    def collected(self) -> list[Tensor]:
        """The parameters whose gradients are complete only when a backward pass ends."""
        found = self.additions.trainable() if self.additions.places else []
        for entry in self.trainable if self.has_ties else ():
            is_shared = len(entry.sharding.slots) > len(entry.slots) or len(entry.slots[0].units) > 1
            if is_shared and (has_gradient_hooks(entry.sharded) or private.accumulation_hooks(entry.sharded)):
                found.append(entry.sharded)
        return found

    def _plan(self) -> None:
        if self.entries:
            self.settle()
        self.plan += 1
        self.release()
        named = [(name, slot) for name, slot in self.slots.items() if slot.sharded() is not None]
        for name, slot in named:
            self._check(name, slot)
            slot.claim()
        self._of_others = [slot for _, slot in named if slot.sharding.is_on_stage and not slot.sharding.layout.is_held]
        named = [(name, slot) for name, slot in named if slot.sharding.layout.is_held]
        ties = _grouped(named, lambda item: id(item[1].sharded()))
        precision = self.settings.precision
        self.entries = [Entry(tied[0][0], [slot for _, slot in tied], precision, self.is_exact) for tied in ties]
        with torch.inference_mode(False):
            alike = _grouped_casts_first(self.entries, lambda entry: (entry.wire_dtype, entry.group, entry.encoding))
            self.gatherers = [
                (EncodedGatherer if run[0].encoding else Gatherer)(run, self.mesh.device) for run in alike
            ]
        self._places = [(slot, entry.gathered) for entry in self.entries for slot in entry.slots]
        for entry in self.entries:
            _owners[id(entry.gathered)] = weakref.ref(self)
            weakref.finalize(entry, _owners.pop, id(entry.gathered), None)
        self.is_planned, self.reducers, self.trainable, self._reduced = True, [], [], []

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

    def gather(self) -> None:
        """Start the all-gather, unless that is done already."""
        if self.is_gathered or not self.gatherers:
            return
        self.group.agree("the fully sharded module to gather", self.number, _ADVICE)
        for gatherer in self.gatherers:
            gatherer.allocate()
        self.is_gathered = True
        self._arrival = streams.queue(self._side_stream, f"FSDP::all_gather ({self.name})", self.module, self._fill)

    def _fill(self) -> None:
        for gatherer in self.gatherers:
            gatherer.fill(self.settings.custom_all_gather)

    def wait(self) -> None:
        """Make the current stream wait for the all-gather."""
        if self._arrival is not None:
            wait_for(self._arrival)
            self._arrival = None
        if self.is_gathered:
            self.drop_parts()

    def drop_parts(self) -> None:
        for gatherer in self.gatherers:
            gatherer.part = None

    def show(self) -> None:
        """Register the gathered parameters in the module."""
        if not self.is_shown:
            for slot, gathered in self._places:
                slot.lend(self, gathered)
            self.is_shown = True

    def hand_out(self) -> None:
        """`show`, between passes. What the user then does to the parameters reaches the shards in `hide`."""
        if not self.is_shown:
            self.show()
            self._before_edits = [entry.own_part().clone() for entry in self.entries]

    def hide(self) -> None:
        """Register the shards again, unless the module is running."""
        if self.users or not self.is_shown:
            return
        if self._before_edits:
            self._keep_edits()
        for slot, _ in self._places:
            slot.take_back(self)
        self.is_shown = False

    def _keep_edits(self) -> None:
        for entry, before in zip(self.entries, self._before_edits, strict=True):
            entry.keep_edits(before)
            entry.pass_attributes(entry.gathered, entry.sharded)
            entry.sharded.requires_grad_(entry.gathered.requires_grad)
        self._before_edits = []

    def note_writes(self) -> None:
        """For `release_if_stale`, when the gathered parameters are to stay while the user's code runs."""
        self._writes = [write_count(entry.sharded) for entry in self.entries]

    def release_if_stale(self) -> None:
        if self._writes and self._writes != [write_count(entry.sharded) for entry in self.entries]:
            self.release()

    def release(self, keep_among: int | None = None) -> None:
        """Show the shards and free the gathered parameters, but for a share of them among `keep_among` ranks."""
        if self.users:
            return
        self.hide()
        self.wait()
        self.is_pinned, self.is_kept, self._writes = False, False, []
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
        local = local_of(tensor)
        return local.layout is torch.strided and any(private.shares_storage(local, g.buffer) for g in self.gatherers)

    def has_gradients(self) -> bool:
        return any(entry.gathered.grad is not None for entry in self.trainable)

    def is_overdue(self) -> bool:
        """Whether earlier backward passes left gradients that the settings no longer hold back."""
        return self.owes_reduction or (self.settings.all_reduce and any(r.partial is not None for r in self.reducers))

    def holds_back(self) -> bool:
        return self.owes_reduction or any(reducer.partial is not None for reducer in self.reducers)

    def syncs(self) -> bool:
        """A gradient hook must see each backward's gradient, reduced, whatever the settings say."""
        return self.settings.all_reduce or self._has_hooks()

    def _has_hooks(self) -> bool:
        return any(has_gradient_hooks(entry.sharded) for entry in self.trainable)

    def close_old_gradients(self) -> None:
        """Before more are reduced: what is held back must not reach a `grad` that was cleared, or a new hook."""
        self.drop_cleared_gradients()
        if self._is_marked and self._has_hooks():
            self.settle()

    def accumulate(self) -> None:
        """Keep this backward's gradients for a later reduction. Autograd does it, unless the dtype is to widen."""
        widened = [entry for entry in self.trainable if entry.reduce_dtype != entry.gradient_dtype]
        for entry, gradient in zip(widened, take_gradients(widened), strict=True):
            entry.accumulated = None if gradient is None else gradient.to(entry.reduce_dtype)

    def reduce(self, fully: bool) -> list[Reduction]:
        """Start reducing the gradients so far. Unless `fully`, hybrid sharding's all-reduce is left for later."""
        settings = self.settings if fully == self.settings.all_reduce else replace(self.settings, all_reduce=fully)
        for entry in self.trainable if fully and self._is_marked else ():
            if entry.unsynced is not None:
                entry.unsynced.settlers.pop(self, None)
        self.group.agree("the fully sharded module to reduce", self.number, _ADVICE)
        gradients, reductions = take_gradients(self.trainable), []
        for reducer in self.reducers:
            mine, gradients = gradients[: len(reducer.entries)], gradients[len(reducer.entries) :]
            reductions.append(reducer.start(mine, settings, self.name, self.module))
        self.owes_reduction = False
        return reductions

    def mark_gradients(self) -> None:
        """After a backward pass or a reduction: mark the shards' `grad` as incomplete, or no longer so."""
        holds_back = self.holds_back()
        if not (holds_back or self._is_marked):
            return
        self._is_marked = holds_back
        for entry in self.trainable:
            if holds_back:
                entry.unsynced = Unsynced.of(entry.sharded) or Unsynced(entry.sharded)
                entry.unsynced.settlers[self] = self.settle
            else:
                self._unmark(entry)

    def _unmark(self, entry: Entry) -> None:
        if (unsynced := entry.unsynced) is not None:
            entry.unsynced = None
            unsynced.settlers.pop(self, None)
            if not unsynced.settlers:
                unsynced.remove()

    def drop_cleared_gradients(self) -> None:
        """Forget what is held back for each `grad` that the user has cleared or replaced since."""
        if not self._is_marked:
            return
        for entry in self.trainable:
            if entry.unsynced is not None and entry.sharded.grad is not entry.unsynced.gradient:
                self._unmark(entry)
                entry.gathered.grad = entry.accumulated = None
                for reducer in self.reducers:
                    reducer.forget(entry)
        if all(entry.unsynced is None for entry in self.trainable):
            self.discard_gradients()

    @dynamo.disable
    def settle(self) -> None:
        """Reduce what is held back, now, since the gradients are about to be read."""
        self.drop_cleared_gradients()
        if self._is_marked:
            with torch.inference_mode(False), torch.no_grad():
                for reduction in self.reduce(fully=True):
                    reduction.deliver(is_late=True)
                self.mark_gradients()

    def discard_gradients(self) -> None:
        for entry in self.entries:
            entry.gathered.grad = entry.accumulated = None
        for reducer in self.reducers:
            reducer.partial = None
        self.owes_reduction = False
        self.mark_gradients()


def slot_behind(tensor: Tensor) -> Slot | None:
    """A slot whose shard or gathered parameter this is."""
    unit = ref() if (ref := _owners.get(id(tensor))) else None
    return holder_of(tensor) if unit is None else next((slot for slot, x in unit._places if x is tensor), None)


def owners_of(tensors: Iterable[Tensor]) -> list[Unit]:
    """The units whose gathered parameters are among these, in an order that all ranks share."""
    return sort_leaves(tensors)[0]


def sort_leaves(tensors: Iterable[Tensor]) -> tuple[list[Unit], list[Tensor]]:
    """`owners_of` these tensors, and those that are no gathered parameters."""
    by_id = {id(tensor): tensor for tensor in tensors}
    refs = set(map(_owners.get, by_id))
    others = [tensor for key, tensor in by_id.items() if key not in _owners] if None in refs else []
    return _in_order({ref() for ref in refs if ref is not None}), others


def adopters_of(tensors: Iterable[Tensor]) -> list[Unit]:
    """The units to which some of these were added after sharding. A pass may reach those without entering the unit."""
    reached = {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter) and not holder_of(tensor)}
    return _in_order(unit for unit in living_units if unit.additions.is_among(reached)) if reached else []


def _in_order(units: Iterable[Unit | None]) -> list[Unit]:
    return sorted(filter(None, units), key=lambda unit: (unit.group.ranks, unit.number))


def average_additions(units: Iterable[Unit]) -> None:
    """Replace the `grad` of the units' added parameters by its mean over the ranks."""
    buckets: dict[tuple[DeviceMesh, float], dict[int, Tensor]] = {}
    for unit in units:
        for parameter in unit.additions.trainable():
            buckets.setdefault((unit.mesh, unit.gradient_scale), {})[id(parameter)] = parameter
    for (mesh, scale), bucket in buckets.items():
        parameters = list(bucket.values())
        means = averaged(parameters, [parameter.grad for parameter in parameters], mesh, scale)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean


def _grouped_casts_first(entries: list[Entry], key: Callable[[Entry], object]) -> list[list[Entry]]:
    """What is only cast, as a rank's own experts are, then need not wait for the wire."""
    return sorted(_grouped(entries, key), key=lambda batch: batch[0].group.size > 1)


def _grouped(items: Iterable[Any], key: Callable[[Any], object]) -> list[list[Any]]:
    """The items with equal keys together, in the order of their first appearance."""
    groups: dict[object, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
