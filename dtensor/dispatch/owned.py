"""Plans for ops on tensors that only some ranks of an axis hold.

The owners run the op among themselves, on the same tensors without that axis. The other ranks only learn the results'
layouts, once, from the op on `meta`. An op that has no one set of owners gets its operands broadcast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import keep_gradient_plain
from shardmesh.dtensor.dispatch.call import Call, changed_at
from shardmesh.dtensor.dispatch.execution import Plan, admit_plain
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.aliasing import write_counter_of, written
from shardmesh.dtensor.nested import mapped
from shardmesh.dtensor.placements import LayoutError, Placement, Replicate
from shardmesh.dtensor.tensor import DTensor, moved, wrap, wrap_view


def plan_owned(call: Call) -> Plan:
    form, owned = call.form, {slot: x._layout for slot, x in call.sharded.items() if x._layout.owner is not None}
    homes = [owned.get(slot) for slot in call.writes] or list(owned.values())
    if homes[0] is None or call.schema.depends_on_data or any(not _same_owners(homes[0], home) for home in homes):
        if any(slot in owned for slot in call.writes):
            raise LayoutError(f"{call.schema.op} cannot write to {homes}; redistribute them to Replicate() first")
        slots = list(owned)
        return lambda given, _: form.call(form.schema.op, changed_at(given, slots, _broadcast))
    return _OnOwners(call, homes[0]).run


def _same_owners(first: Layout, other: Layout | None) -> bool:
    return other is not None and (other.mesh, other.owner_axis, other.owner) == (
        first.mesh,
        first.owner_axis,
        first.owner,
    )


def _broadcast(x: DTensor) -> DTensor:
    return moved(x, x._layout.unowned())


class _OnOwners:
    def __init__(self, call: Call, home: Layout) -> None:
        self.form, self.home, self.plain = call.form, home, call.plain
        self.sharded, self.slots, self.writes = list(call.sharded), list(call.tensors), call.writes
        self.layouts: Any = None  # Those of the results, as a rank that does not hold them has found.

    def run(self, given: Sequence[Any], _: list[Any]) -> Any:
        schema, first = self.form.schema, self.slots[0].read(given)
        if schema.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
            with torch.inference_mode(False):  # A view shares its base's version counter, so it needs to have one.
                return self.run(given, [])
        admit_plain(self.form, self.plain, given, self.home.mesh)
        values = changed_at(given, self.sharded, self._brought)
        if self.home.is_held:
            result = mapped(self._owned, self.form.call(schema.op, changed_at(values, self.slots, self._inside)))
        else:
            result = self._elsewhere(values, self.form.named(given).get("device") or first.device)
        if not self.writes:
            return result
        named = self.form.named(given)
        results = result if len(schema.returned) > 1 else [result]
        kept = [named[name] if name else value for name, value in zip(schema.returned, results, strict=False)]
        return tuple(kept) if len(kept) > 1 else next(iter(kept), None)

    def _brought(self, x: DTensor) -> Tensor:
        """Every rank calls this, so it may communicate along the owners' axis."""
        if x.device_mesh != self.home.mesh:
            keep_gradient_plain(x)
            return x.full_tensor().detach()
        return x if _same_owners(self.home, x._layout) else moved(x, self._along_axis(x._layout.unowned(), Replicate()))

    def _along_axis(self, layout: Layout, placement: Placement | None) -> Layout:
        placements = [placement if at == self.home.owner_axis else p for at, p in enumerate(layout.placements)]
        return Layout.of(self.home.mesh, placements, layout.shape, layout.dtype, layout.stride)  # type: ignore[arg-type]

    def _inside(self, x: Tensor) -> Tensor:
        return _alias(x, x._layout.within(self.home.owner_axis)) if isinstance(x, DTensor) else x.detach()

    def _owned(self, x: Any) -> DTensor:
        return _alias(x, self._along_axis(x._layout, self.home.owner))

    def _elsewhere(self, values: list[Any], device: torch.device) -> Any:
        """A random op is run on scratch memory, so that this rank's generator keeps up with the owners'."""
        schema = self.form.schema
        if self.layouts is None or schema.draws:
            scratch = device if schema.draws else torch.device("meta")
            stand_ins = changed_at(values, self.slots, lambda x: self._stand_in(x, scratch))
            stand_ins = [scratch if isinstance(value, torch.device) else value for value in stand_ins]
            result = self.form.call(schema.op, stand_ins)
            self.layouts = [mapped(lambda x: self._along_axis(x._layout, self.home.owner), result)]
        for slot in self.writes:
            written(slot.read(values))
        return mapped(lambda each: nothing_of(each, device), self.layouts[0], Layout)

    def _stand_in(self, x: Tensor, device: torch.device) -> Tensor:
        if not isinstance(x, DTensor):
            return x.to(device) if x.ndim else x
        layout = x._layout.within(self.home.owner_axis)
        return wrap(torch.ones(layout.local_shape, dtype=x.dtype, device=device), layout)


def nothing_of(layout: Layout, device: torch.device) -> DTensor:
    """A DTensor as a rank that is not among its owners has it."""
    return wrap(torch.zeros(layout.local_shape, dtype=layout.dtype, device=device), layout)


def _alias(x: DTensor, layout: Layout) -> DTensor:
    alias = wrap_view(x._local_tensor, layout)
    alias._write_counter, alias._mirror = write_counter_of(x), x._mirror
    return alias
