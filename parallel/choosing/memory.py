"""A model of one rank's peak. It follows what `recompute="auto"` and `forward_backward` do with free memory."""

from __future__ import annotations

from shardmesh.parallel.choosing.layout import Layout, Task
from shardmesh.parallel.choosing.survey import Weights
from shardmesh.parallel.choosing.units import Unit


class Memory:
    """Of a rank that has so many of each of the `units`, and holds the activations of `flights` micro-batches.

    Attributes:
        sharded: All its shards.
        recomputed: The share of its blocks that are.
        kept: How many of each unit stay gathered between micro-batches.
    """

    def __init__(self, task: Task, layout: Layout, units: dict[Unit, int], flights: float) -> None:
        self.layout, self.units, self.sharded = layout, units, Weights()
        self.blocks = {unit: count for unit, count in units.items() if unit.is_block}
        self.around = [unit for unit in units if not unit.is_block]
        for unit, count in units.items():
            self.sharded.add(unit.sharded, count)
        self.on_device = not task.offloads
        self.gradients = self.sharded.trained * self.on_device
        self.state = self.sharded.stored * self.on_device + 2 * self.gradients  # With AdamW's two moments.
        largest = max((unit.held for unit in self.blocks), default=0)
        needed = self.state + self.gradients + 2 * sum(unit.held for unit in self.around[:1]) + 2 * largest
        self.recomputed = self._recomputed(task.room - needed)
        self.saved = flights * sum(count * self._saved(unit) for unit, count in self.blocks.items())
        # A pipeline decides before its first forward, and any other step after it.
        allocated = self.state + self.saved + sum(unit.load.saved + unit.whole.used for unit in self.around)
        self.kept = self._kept((task.room - max(needed, allocated * (layout.shape.pp == 1))) / 2)

    def _recomputed(self, free: float) -> float:
        if self.layout.recompute != "auto" or not self.blocks:
            return float(self.layout.recompute != "none")
        count = sum(self.blocks.values())
        saved = sum(each * unit.load.saved for unit, each in self.blocks.items())
        inputs = sum(each * unit.load.inputs for unit, each in self.blocks.items())
        room = free - 2 * max(unit.load.saved for unit in self.blocks) - inputs
        return 1 - min(max(room * count // max(saved, 1), 0), count) / count

    def _saved(self, unit: Unit) -> float:
        load = unit.load
        if_recomputed = load.saved_if_selective if self.layout.recompute == "selective" else load.saved_if_full
        return self.recomputed * if_recomputed + (1 - self.recomputed) * load.saved

    def _kept(self, room: float) -> dict[Unit, int]:
        kept = dict.fromkeys(self.units, 0)
        for unit, count in self.units.items() if self.layout.microbatches > 1 or self.layout.shape.pp > 1 else ():
            kept[unit] = int(min(max(room, 0) // max(unit.held, 1), count))
            room -= kept[unit] * unit.held
        return kept

    @property
    def peak(self) -> float:
        freed = {unit: count - self.kept[unit] for unit, count in self.units.items() if self.kept[unit] < count}
        # The shards of a kept unit's gradients come only as its whole gradients go.
        early = sum(count * unit.sharded.trained for unit, count in freed.items()) * (self.layout.microbatches > 1)
        gathered = sum(unit.whole.used for unit in freed if not unit.is_block)
        held = sum(count * unit.held for unit, count in self.kept.items())
        base = self.state + held + early * self.on_device + gathered + self.saved
        travelling = max((unit.held for unit in freed if unit.is_block), default=0)
        of_block = max(
            (unit.load.working + unit.load.remade * bool(self.recomputed) for unit in self.blocks), default=0
        )
        of_loss = sum(unit.load.saved for unit in self.around) + max((x.load.working for x in self.around), default=0)
        casting = max((unit.held for unit in self.around), default=0) + travelling
        has_head = any(not unit.is_first for unit in self.around)
        in_the_loss = base + of_loss + max((unit.whole.used for unit in self.blocks), default=0)
        in_the_last_block = base + max(2 * travelling + of_block, casting if has_head else 0)
        in_the_first_piece = self.state + self.gradients + gathered + casting
        in_the_optimizer = self.state + 2 * self.gradients  # AdamW's default form makes one more copy of all.
        return max(in_the_loss, in_the_last_block, in_the_first_piece, in_the_optimizer)
