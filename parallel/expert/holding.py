"""How a module holds its experts: stacked along the first dim of its parameters, or as a list of modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from shardmesh.dtensor import Owner, Placement, Replicate, Shard
from shardmesh.dtensor.parameters.places import Place
from shardmesh.parallel.errors import PlanError

LISTS = (nn.ModuleList, nn.ModuleDict)


def is_named_experts(name: str) -> bool:
    """Shared experts take every token, and so are dense layers."""
    return "expert" in name.lower() and "share" not in name.lower()


@dataclass(frozen=True)
class Holding:
    """Names are those within the module.

    Attributes:
        count: Of the experts.
        rows: For each stacked parameter, how much of its first dim is one expert's. All experts share the others.
        members: The experts that are modules. The other parameters are then none of theirs.
    """

    count: int
    rows: Mapping[str, int]
    members: tuple[str, ...] = ()

    @staticmethod
    def of(module: nn.Module, count: int | None) -> Holding:
        if members := _members(module):
            return Holding(len(members), {}, members)
        parameters = dict(module.named_parameters())
        stacks = {len(x) for x in parameters.values() if x.ndim == 3}
        count = count or (next(iter(stacks)) if len(stacks) == 1 else getattr(module, "num_experts", None))
        if not isinstance(count, int):
            raise PlanError(
                f"found no experts in this {type(module).__name__}: it has neither a list of modules nor 3-D weights "
                "with one first dim. For other stacked weights, give ExpertParallel(num_experts=...)"
            )
        if stacks:  # A vector of a submodule, such as a norm's, may have that size by chance.
            chosen = (
                name for name, x in parameters.items() if x.shape[:1] == (count,) and (x.ndim > 1 or "." not in name)
            )
        else:
            chosen = (name for name, x in parameters.items() if x.ndim and len(x) % count == 0)
        if not (rows := {name: len(parameters[name]) // count for name in chosen}):
            raise PlanError(f"no parameter of this {type(module).__name__} has a first dim for {count} experts")
        return Holding(count, rows)

    def modules(self, module: nn.Module, experts: range | None = None) -> list[nn.Module]:
        """All those whose parameters belong to these experts, or to any."""
        names = self.members if experts is None else self.members[experts.start : experts.stop]
        roots = [module.get_submodule(name) for name in names] if self.members else [module]
        return [inner for root in roots for inner in root.modules()]

    def places(self, module: nn.Module, experts: range | None = None) -> list[Place]:
        modules = self.modules(module, experts)
        return [(inner, name) for inner in modules for name, x in inner._parameters.items() if x is not None]

    def placements(self, module: nn.Module, ranks: int) -> dict[Place, Placement]:
        if self.members:
            most = -(-self.count // ranks)
            return {
                place: Owner(at // most) for at in range(self.count) for place in self.places(module, range(at, at + 1))
            }
        return {
            place_of(module, name): Shard(0, block=self.rows[name]) if name in self.rows else Replicate()
            for name, _ in module.named_parameters(remove_duplicate=False)
        }


def place_of(module: nn.Module, name: str) -> Place:
    owner, _, own = name.rpartition(".")
    return module.get_submodule(owner), own


def _members(module: nn.Module) -> tuple[str, ...]:
    lists = (
        {"": module}
        if isinstance(module, LISTS)
        else {n: x for n, x in module.named_children() if isinstance(x, LISTS)}
    )
    named = {name: each for name, each in lists.items() if is_named_experts(name)} or lists
    if len(named) != 1:
        return ()
    ((prefix, found),) = named.items()
    names = [name for name, child in found.named_children() if next(child.parameters(), None) is not None]
    is_stacked = not is_named_experts(prefix) and any(x.ndim == 3 for x in module.parameters(recurse=False))
    return () if is_stacked else tuple(f"{prefix}.{name}" if prefix else name for name in names)


@contextmanager
def holding_instead(places: list[Place], tensors: list[Tensor]) -> Iterator[None]:
    """The modules have these tensors as their parameters for a while."""
    before = [module._parameters[name] for module, name in places]
    try:
        for (module, name), x in zip(places, tensors, strict=True):
            module._parameters[name] = x  # type: ignore[assignment]
        yield
    finally:
        for (module, name), old in zip(places, before, strict=True):
            module._parameters[name] = old
