"""Finds a model's modules of experts, and checks on the example that they can be split."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.analysis.trace import values_in
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.compute.transformers_experts import is_registered
from shardmesh.parallel.expert.forms import Form, bound, registered_form
from shardmesh.parallel.expert.holding import LISTS, Holding, is_named_experts
from shardmesh.parallel.expert.layer import ExpertLayer
from shardmesh.parallel.expert.style import ExpertParallel, checked_holding
from shardmesh.parallel.tensor.plan import matches

SPLIT_BY_EP = "ep splits its experts"
Wanted = ExpertParallel | str | Sequence[str] | Mapping[str, ExpertParallel] | None


def find_experts(model: nn.Module, wanted: Wanted, analysis: ModelAnalysis | None) -> dict[str, ExpertParallel]:
    """A style for each such module, by its name. The analysis then leaves the experts to it."""
    names = {module: name for name, module in model.named_modules()}
    styles = {names[module]: copy.copy(style) for module, style in _chosen(model, wanted).items()}
    if not styles:
        raise PlanError(
            f"ep= found no experts in this {type(model).__name__}: none that transformers registers, and no module "
            'with "expert" in its name or class. Name them, as in experts="blocks.*.moe.ffns"'
        )
    holders = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    forms: dict[Any, Form] = {}
    for name, style in styles.items():
        module = model.get_submodule(name)
        try:
            holding = checked_holding(module, style.num_experts)
            inside = {names[inner] for inner in holding.modules(module)}
            if any(holders[id(getattr(*place))] > 1 for place in holding.places(module)):
                raise PlanError("a weight of these experts is tied to one outside them")
            if sum(module in parent.children() for parent in names) > 1:
                raise PlanError("several layers share these experts")
            style._form = _form(name, module, holding, analysis, forms)
            if analysis is not None:
                _require_read_inside(inside, analysis)
                analysis.leave_whole(inside, SPLIT_BY_EP)
        except PlanError as error:
            raise PlanError(f"ep= cannot split {name or 'the model'}: {error}") from error.__cause__
    return styles


def is_expert(model: nn.Module, styles: Mapping[str, ExpertParallel], name: str) -> bool:
    """Whether a module is one of the experts, or a part of one. Such a module is no block and no output layer."""
    around = (each for each in styles if name.startswith(f"{each}.") or not each)
    holdings = ((model.get_submodule(each), styles[each].num_experts) for each in around)
    return any(model.get_submodule(name) in Holding.of(*each).modules(each[0]) for each in holdings)


def _chosen(model: nn.Module, wanted: Wanted) -> dict[nn.Module, ExpertParallel]:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    if isinstance(wanted, ExpertParallel):
        found = dict.fromkeys(_likely(model, ""), wanted)
    else:
        keys = [wanted] if isinstance(wanted, str) else wanted or ()
        plan = wanted if isinstance(wanted, Mapping) else dict.fromkeys(keys, ExpertParallel())
        found = {module: style for key, style in plan.items() for _, module in matches(model, key)}
    # A bare list is called by the module around it.
    return {parents.get(each, each) if _is_bare(each) else each: style for each, style in found.items()}


def require_wanted(wanted: Any) -> None:
    if wanted is None or isinstance(wanted, ExpertParallel | str):
        return
    is_plan = isinstance(wanted, Mapping) and all(isinstance(style, ExpertParallel) for style in wanted.values())
    if not ((is_plan or isinstance(wanted, list | tuple)) and all(isinstance(key, str) for key in wanted)):
        raise PlanError(f"experts is a name, a list of names, an ExpertParallel or a dict of those; got {wanted!r}")


def _is_bare(module: nn.Module) -> bool:
    return isinstance(module, LISTS) and type(module).forward is nn.Module.forward


def _likely(module: nn.Module, name: str) -> list[nn.Module]:
    """The innermost that look like experts. A list comes with the module that is named for it."""
    if is_registered(module):
        return [module]
    is_named = is_named_experts(name) or is_named_experts(type(module).__name__)
    if "share" in name.lower():
        return []
    inside = [found for key, child in module.named_children() for found in _likely(child, key)]
    if is_named and not inside and _holds_experts(module):
        return [module]
    return inside


def _holds_experts(module: nn.Module) -> bool:
    """Unlike one expert, which may be named so too."""
    try:
        return Holding.of(module, None).count > 1
    except PlanError:
        return False


def _form(
    name: str, module: nn.Module, holding: Holding, analysis: ModelAnalysis | None, known: dict[Any, Form]
) -> Form | None:
    """Like modules are tried once. Without a call in the example, that waits for the first real one."""
    if not (calls := [] if analysis is None else analysis.calls.get(name, [])):
        return registered_form(module) if is_registered(module) else None
    members = (analysis.calls.get(f"{name}.{member}".lstrip("."), []) for member in holding.members)  # type: ignore[union-attr]
    inputs = [values_in(call.arguments) for calls in members for call in calls]
    if any(len(values) != 1 for values in inputs):
        raise PlanError("each expert of a list must be called with its tokens alone")
    given, width = bound(module, *calls[0].arguments), next((values[0].shape[-1] for values in inputs), None)
    settings = [
        (key, x) for inner in module.modules() for key, x in vars(inner).items() if isinstance(x, int | float | str)
    ]
    key = repr(module), repr(settings), *(x.shape for x in module.parameters()), *(x.shape for x in values_in(given))
    if key not in known:
        known[key] = ExpertLayer.form_for(module, holding, given, width)
    return known[key]


def _require_read_inside(inside: set[str], analysis: ModelAnalysis) -> None:
    for op in (op for trace in analysis.traces for op in trace.ops):
        for value in op.inputs:
            is_theirs = value.parameter is not None and value.parameter.rpartition(".")[0] in inside
            if is_theirs and not any(call.name in inside for call in op.call.lineage()):
                raise PlanError(f"{op.call.name or 'the model'} reads {value.parameter} outside the experts' own call")
