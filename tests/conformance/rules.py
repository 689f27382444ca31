"""Checks each rule by itself: runs the local op on every sharding that the rule allows, against the whole op.

The calls come from watching an OpInfo's samples run forward and backward on plain tensors.
"""

import random
from contextlib import suppress

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.dtensor.dispatch.call import Call
from shardmesh.dtensor.dispatch.planning import by_solution, find_rule, problem_of
from shardmesh.dtensor.propagation.notation import Mismatch, Rule
from shardmesh.dtensor.propagation.schema import Form, schema_of
from tests.conformance.checks import differences, pairs, place

_seen = set()


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
        # One call of each op for each combination of ranks is enough, and pointwise ops all have one rule.
        key = (op, *(() if schema_of(op).is_pointwise else [x.ndim for x in tensors]))
        usable = tensors and all(x.layout == torch.strided for x in tensors) and not op._schema.is_mutable
        if usable and key not in _seen and "empty" not in op.name() and "as_strided" not in op.name():
            _seen.add(key)
            self.calls.append((op, *tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))))
        result = op(*args, **kwargs)
        return result.zero_() if "empty" in op.name() else result  # Every rank must record the same values.


def check_rules(api, info, options):
    torch.manual_seed(options.seed)
    samples = list(info.sample_inputs(options.device, options.dtype, requires_grad=info.supports_autograd))
    with _Calls() as watched:
        for sample in random.Random(options.seed).sample(samples, min(len(samples), options.samples)):
            with suppress(Exception):
                results = tree_flatten(info.op(sample.input, *sample.args, **sample.kwargs))[0]
                results = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
                torch.autograd.backward(results, [torch.randn_like(x) for x in results])
    found = [text for call in watched.calls for text in _check_call(api, *call)]
    assert not any(found), next(filter(None, found))
    return len(found)


def _check_call(api, op, args, kwargs):
    """Yields what is wrong with each sharding, or nothing."""
    form, values = Form(schema_of(op), len(args), list(kwargs)), [*args, *kwargs.values()]

    def copied():
        return tree_map_only(torch.Tensor, torch.clone, values)

    torch.manual_seed(0)
    want, tried = tree_flatten(form.call(op, copied()))[0], set()
    for rule, problem in _problems(api, form, values):
        for solution in problem.every_solution():
            if (key := (rule.text, rule.local is None, *solution.inputs)) in tried:
                continue
            tried.add(key)
            given = copied()
            for slot, layout in zip(form.slots(values), solution.inputs, strict=True):
                if layout is not None:
                    slot.write(given, place(api, slot.read(values), layout.mesh, layout.placements))
            # Whether a rule fits depends on the dims that are split, so it must be the one given for these.
            call = Call(form, given)
            again = find_rule(call)
            if isinstance(again, Rule) and (again.text, again.local is None) == key[:2]:
                torch.manual_seed(0)
                with torch._C._AutoDispatchBelowADInplaceOrView():
                    got = by_solution(call, rule, solution)(given, tree_map_only(DTensor, DTensor._current, given))
                compared = [pair for pair in zip(tree_flatten(got)[0], want, strict=True) if pair[1] is not None]
                wrong = (
                    list(differences(pairs(api, *({"results": side} for side in zip(*compared, strict=True)))))
                    if compared
                    else []
                )
                yield wrong and f"{op} under '{rule}' with {solution.inputs}: {wrong[0]}"


def _problems(api, form, values):
    """A rule may depend on which dims are split, so ask for it with none split and with each of the first input's."""
    first = next(x for x in tree_flatten(values)[0] if isinstance(x, torch.Tensor))
    for split in [Replicate(), *map(Shard, range(first.ndim))]:
        given = tree_map_only(
            torch.Tensor, lambda x, p=split: place(api, x, api.line, [p if x is first else Replicate()]), values
        )
        call = Call(form, given)
        if isinstance(rule := find_rule(call), Rule):
            with suppress(Mismatch):
                yield rule, problem_of(call, rule)
