"""What a trace shows of the linear layers: which read one input, and which choose experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from shardmesh.parallel.analysis.trace import Trace, Value, values_in, weight_behind

_CHOICES = frozenset({"topk", "sort", "argsort", "argmax", "max", "kthvalue", "multinomial"})


def by_input(trace: Trace, layers: Collection[str]) -> list[list[str]]:
    """The layers that ran, in order. Those that one module calls on one tensor, and only so, are together."""
    calls = [call for call in trace.calls if call.name in layers]
    counts, written = Counter(call.name for call in calls), {op.written for op in trace.ops}
    groups: dict[object, list[str]] = {}
    for call in calls:
        x = next(iter(values_in(call.arguments)), None)
        is_shared = counts[call.name] == 1 and x not in written
        if call.name not in (group := groups.setdefault((call.parent, x) if is_shared else call.name, [])):
            group.append(call.name)
    return list(groups.values())


def routers(trace: Trace, layers: Collection[str]) -> set[str]:
    """The layers whose outputs are ranked, with no other matrix of weights between."""
    ranked: set[Value] = set()
    for op in reversed(trace.ops):
        has_matrix = any(len(weight.shape) > 1 for x in op.inputs if (weight := weight_behind(x)))
        if op.name in _CHOICES and len(op.outputs) + op.name.startswith(("arg", "multi")) > 1:
            ranked.add(op.inputs[0])
        elif not (has_matrix or ranked.isdisjoint(op.outputs)):
            ranked.update(op.inputs)
    return {call.name for call in trace.calls if call.name in layers and call.result in ranked}
