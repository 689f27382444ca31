"""Finds a model's repeated blocks, from its tree of modules and what an example did."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from torch import nn

from shardmesh.parallel.analysis.layers import projection
from shardmesh.parallel.analysis.trace import Call, Trace, values_in


def find_blocks(model: nn.Module, trace: Trace | None) -> list[str]:
    """The names of the modules that repeat, one after another. None of them is inside another.

    With no trace, the members of a list count as following each other.
    """
    finder = _Finder(model, trace)
    blocks = finder.blocks_in(model, with_layers=False) or finder.blocks_in(model, with_layers=True)
    return [finder.names[block] for block in dict.fromkeys(blocks)]


def lineage(name: str) -> list[str]:
    """A module's name, and those of the modules around it from the innermost."""
    return [name[:at] for at, letter in enumerate(f"{name}.") if letter == "."][::-1]


class _Finder:
    def __init__(self, model: nn.Module, trace: Trace | None) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.calls = None if trace is None else {call.name: call for call in reversed(trace.calls)}

    def blocks_in(self, parent: nn.Module, with_layers: bool) -> list[nn.Module]:
        """`with_layers` lets a single layer be a block, for a model that is a stack of those."""
        repeated, blocks = self._repeated(parent, with_layers), []
        for child in parent.children():
            if child in repeated and not self._is_stage(child):
                blocks.append(child)
            else:
                blocks += self.blocks_in(child, with_layers)
        return blocks

    def _repeated(self, parent: nn.Module, with_layers: bool) -> list[nn.Module]:
        members = [child for child in parent.children() if _can_be_block(child, with_layers)]
        if not isinstance(parent, nn.ModuleList | nn.ModuleDict):
            kinds = Counter(map(type, members))
            is_list = isinstance(parent, nn.Sequential) or self.calls is not None
            members = [child for child in members if is_list and kinds[type(child)] > 1]
        return members if self._is_chain(members) else []

    def _is_chain(self, members: list[nn.Module]) -> bool:
        """Unlike experts or heads, blocks feed each other. Those that the example did not call may."""
        calls = [call for member in members if (call := (self.calls or {}).get(self.names[member]))]
        return len(calls) < 2 or any(_feeds(a, b) or _feeds(b, a) for a, b in pairwise(calls))

    def _is_stage(self, module: nn.Module) -> bool:
        """Whether most of its weights are in a list of like blocks, as in a tower or a stage of a vision model."""
        for parent in module.modules() if self.calls is not None else ():
            members = self._repeated(parent, False) if isinstance(parent, nn.ModuleList | nn.Sequential) else []
            alike = [[_size(member) for member in members if type(member) is kind] for kind in set(map(type, members))]
            is_called = all(self.names[member] in (self.calls or ()) for member in members)
            if is_called and any(len(sizes) > 1 and 2 * sum(sizes) > _size(module) for sizes in alike):
                return True
        return False


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _can_be_block(module: nn.Module, with_layers: bool) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    has_matrix = any(parameter.ndim > 1 for parameter in module.parameters())
    is_layer = type(module).__module__.startswith("torch.nn.") or projection(module) is not None
    return has_forward and has_matrix and (with_layers or next(module.children(), None) is not None or not is_layer)


def _feeds(earlier: Call, later: Call) -> bool:
    results, waiting = set(values_in(earlier.result)), values_in(later.arguments)
    seen = set(waiting)
    while waiting:
        if (value := waiting.pop()) in results and value.maker is not None:
            return True
        inputs = set(value.maker.inputs if value.maker else ()) - seen
        seen |= inputs
        waiting += inputs
    return False
