"""`auto_plan`: from regions, vocabularies and the stream between them to a plan, checked against the unsplit model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor, Replicate
from shardmesh.parallel.analysis.blocks import lineage
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.analysis.model import ExampleError, ModelAnalysis
from shardmesh.parallel.analysis.trace import Value, values_in
from shardmesh.parallel.auto.check import first_difference, require_equal_ranks
from shardmesh.parallel.auto.experts import find_experts
from shardmesh.parallel.auto.regions import Region, find_regions
from shardmesh.parallel.auto.residual_stream import ResidualStream
from shardmesh.parallel.auto.size_reads import kind_of, mark_regions_that_read_sizes
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.attention import MultiheadAttentionParallel
from shardmesh.parallel.tensor.prepare import PrepareModuleOutput
from shardmesh.parallel.tensor.safeguards.hooks import Membership
from shardmesh.parallel.tensor.sequence import SequenceParallel
from shardmesh.parallel.tensor.styles import ColwiseParallel, ParallelStyle, RowwiseParallel, check_mesh
from shardmesh.parallel.tensor.weights import ParameterParallel

# A table or an output layer with less than this share of the weights is not worth a collective.
_WORTH_SPLITTING = 0.01


class Plan(dict[str, ParallelStyle]):
    """Styles by module name, as `parallelize_module` takes them.

    Attributes:
        whole: For each module with parameters that stay replicated, why.
        notes: For each column-parallel layer that returns DTensors, why its region cannot run on plain tensors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.whole: dict[str, str] = {}
        self.notes: dict[str, str] = {}

    def __repr__(self) -> str:
        comments = {name: f"  # On DTensors: {note}" for name, note in self.notes.items() if note}
        lines = [f"{name!r}: {style!r},{comments.get(name, '')}" for name, style in self.items()]
        lines += [
            f"# {name or '(the model)'} stays whole: {why}" for name, why in self.whole.items() if name not in self
        ]
        return "\n".join(["{", *(f"    {line}" for line in lines), "}"])


def auto_plan(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    sequence_parallel: bool = False,
) -> Plan:
    """Find a tensor-parallel plan from the data flow of `model(*args, **kwargs)`. Every rank of the mesh calls it.

    The parallelized model takes and returns whole tensors, as the original does. The model is left unchanged and
    may be on `meta`. If it has real weights, the plan is checked on the example in train and eval mode, forward and
    backward, and whatever fails the check stays replicated.

    Args:
        model: A module that is not parallelized or sharded yet, with the same weights on every rank.
        mesh: The mesh of one axis that the plan is for.
        args: Positional arguments for one small example, the same on every rank.
        kwargs: Its keyword arguments.
        sequence_parallel: Also split the activations between the regions along the sequence, which is dim 1.

    Returns:
        A dict of styles that can be printed and edited. Its `whole` says why each other module was left so.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        >>> plan = auto_plan(model, mesh, args=(torch.randn(2, 8),))
        >>> print({name: type(style).__name__ for name, style in plan.items()})
        {'0': 'ColwiseParallel', '2': 'RowwiseParallel'}
        >>> parallelize_module(model, mesh, plan)
    """
    check_mesh(mesh)
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise PlanError("auto_plan needs the model as it is on one device; call it before parallelizing or sharding")
    example = Example.of(args, kwargs)
    if _has_peers(mesh) and not any(parameter.is_meta for parameter in model.parameters()):
        require_equal_ranks(model, example, mesh)
    try:
        analysis = ModelAnalysis(model, example)
    except ExampleError as error:
        raise PlanError(f"auto_plan {error}") from error.__cause__
    return plan_from(analysis, mesh, sequence_parallel)


def plan_from(analysis: ModelAnalysis, mesh: DeviceMesh, sequence_parallel: bool) -> Plan:
    planner, can_check = _Planner(analysis, mesh, sequence_parallel), analysis.has_weights and _has_peers(mesh)
    return planner.checked_plan() if can_check else planner.plan(planner.parts, sequence_parallel)


def _has_peers(mesh: DeviceMesh) -> bool:
    """The dry back end has no other ranks, so its results could not pass a check."""
    return mesh.group(0).backend_name(mesh.device_type) != "dry"


class _Planner:
    def __init__(self, analysis: ModelAnalysis, mesh: DeviceMesh, sequence_parallel: bool) -> None:
        self.analysis, self.mesh, self.sequence_parallel = analysis, mesh, sequence_parallel
        self.regions, reasons = find_regions(analysis)
        mark_regions_that_read_sizes(analysis, self.regions, mesh.size())
        self.reasons = reasons | analysis.whole
        self.vocabulary = self._vocabulary_layers()
        self.experts = find_experts(analysis)
        self.handlers: dict[Value, list[str]] = {}  # The modules that take or return each value.
        for call in (call for trace in analysis.traces for call in trace.calls):
            for value in values_in((call.arguments, call.result)):
                self.handlers.setdefault(value, []).append(call.name)
        # What is kept or given up together when a check fails.
        kinds: dict[frozenset[str], set[str]] = {}
        for region in self.regions:
            kinds.setdefault(kind_of(region), set()).update(region.cuts)
        parts = (*kinds.values(), analysis.attentions, set(self.experts), self.vocabulary)
        self.parts = [names for names in parts if names]

    def _vocabulary_layers(self) -> set[str]:
        """The large tables, and the large linear layers that no other follows."""
        analysis = self.analysis
        taken = {name for region in self.regions for name in region.cuts}
        least = _WORTH_SPLITTING * sum(parameter.numel() for parameter in analysis.model.parameters())
        followed = _followed(analysis)
        layers = set()
        for name in (name for name in analysis.calls if name not in taken and name not in followed):
            if name in analysis.lookups or name in analysis.linears:
                rows = len(analysis.weight(name)) if name in analysis.lookups else analysis.width(name)
                if analysis.weight(name).numel() >= least and rows >= self.mesh.size():
                    layers.add(name)
                else:
                    self.reasons[name] = "it is too small to be worth a collective"
        # All that share a weight are split, or none.
        for name in (name for name in (*analysis.lookups, *analysis.linears) if name not in layers):
            for tied in [other for other in layers if analysis.weight(other) is analysis.weight(name)]:
                layers.remove(tied)
                self.reasons[tied] = f"its weight is tied to that of {name}"
        return layers

    def checked_plan(self) -> Plan:
        """The whole plan if it passes, or else as many of its parts as pass."""
        plan = self.plan(self.parts, self.sequence_parallel)
        if self._difference(plan) is None:
            return plan
        kept: list[set[str]] = []
        for part in self.parts:
            difference = self._difference(self.plan([*kept, part], False))
            plain = [region for region in self.regions if part >= region.cuts.keys() and not region.needs_dtensors]
            if difference is not None and plain:
                for region in plain:
                    region.needs_dtensors.append(f"plain shards failed the check: {difference}")
                difference = self._difference(self.plan([*kept, part], False))
            if difference is None:
                kept.append(part)
            else:
                self.reasons |= dict.fromkeys(part, f"splitting it failed the check: {difference}")
        if self.sequence_parallel:
            difference = self._difference(plan := self.plan(kept, True))
            if difference is None:
                return plan
            self.reasons |= dict.fromkeys(self.analysis.norms, f"sequence parallelism failed the check: {difference}")
        return self.plan(kept, False)

    def _difference(self, plan: Plan) -> str | None:
        return first_difference(self.analysis, self.mesh, plan) if plan else None

    def plan(self, parts: list[set[str]], sequence_parallel: bool) -> Plan:
        analysis, names = self.analysis, set().union(*parts)
        regions = [region for region in self.regions if names >= region.cuts.keys()]
        stream = self._stream(regions, names) if sequence_parallel else None

        def output(name: str) -> dict[str, Any]:
            placement = Replicate() if stream is None else stream.placement(name)
            return {"output_layouts": placement, "use_local_output": placement.is_replicate()}

        styles: dict[str, ParallelStyle] = {}
        plan = Plan()
        if stream is not None:
            styles |= {name: _gather_outputs(analysis.calls[name][0].result) for name in stream.gathered}
            for name, dim in stream.norms.items():
                styles[name] = SequenceParallel(sequence_dim=dim, input_layouts=Replicate(), **output(name))
        for region in regions:
            plain = not region.needs_dtensors
            for name in region.columns:
                styles[name] = ColwiseParallel(output_layouts=region.cuts[name], use_local_output=plain)
                if not plain:
                    plan.notes[name] = region.needs_dtensors[0]
            for name in region.row_names:
                styles[name] = RowwiseParallel(input_layouts=region.cuts[name], **output(name))
            for name, dim in region.norm_dims.items():
                styles[name] = SequenceParallel(sequence_dim=dim, use_local_output=plain)
            if plain:
                self._note_members(region, styles)
        for name in names & analysis.attentions:
            styles[name] = MultiheadAttentionParallel(**output(name))
        for name in names & self.experts.keys():
            styles[name] = ParameterParallel(placements=self.experts[name])
        for name in names & self.vocabulary:
            if name in analysis.lookups:
                styles[name] = RowwiseParallel(input_layouts=Replicate(), **output(name))
            else:
                styles[name] = ColwiseParallel(output_layouts=Replicate())
        plan.update((name, styles[name]) for name in analysis.modules if name in styles)
        self._explain(plan)
        return plan

    def _note_members(self, region: Region, styles: dict[str, ParallelStyle]) -> None:
        """What it takes to move the region to DTensors later, when a hook is put on one of its modules."""
        makers = (*region.columns, *region.norm_dims)
        seen = {name for value in region.values for name in self.handlers.get(value, ())}
        # The trace misses a call such as `block.forward(x)`, but values must cross what holds only some of the rest.
        around = {outer for name in seen for outer in lineage(name)} - seen
        crossed = {outer for outer in around if not all(name.startswith(f"{outer}.") for name in seen)}
        modules = tuple(sorted(seen | crossed))
        for name in makers:
            styles[name]._membership = Membership(name, makers, modules)

    def _stream(self, regions: list[Region], names: set[str]) -> ResidualStream:
        analysis = self.analysis
        attentions, vocabulary = names & analysis.attentions, names & self.vocabulary
        rows = {name for region in regions for name in region.row_names}
        makers = rows | attentions | (vocabulary & analysis.lookups)
        inner_norms = {name for region in regions for name, _ in region.norms}
        sequence_first = any(not analysis.modules[name].batch_first for name in attentions)
        stream = ResidualStream(0 if sequence_first else 1, makers, names - makers, analysis.norms - inner_norms)
        stream.settle(analysis)
        return stream

    def _explain(self, plan: Plan) -> None:
        analysis = self.analysis
        styled = [name for name, style in plan.items() if style._replaces_forward]
        covered = {id(parameter) for name in styled for parameter in analysis.modules[name].parameters()}
        for name, module in analysis.modules.items():
            if all(id(parameter) in covered for parameter in module.parameters(recurse=False)):
                continue
            if name in self.reasons:
                plan.whole[name] = self.reasons[name]
            elif name not in analysis.calls:
                plan.whole[name] = "the example does not call it"
            elif name in analysis.norms:
                plan.whole[name] = "it works on each position by itself, and its input is not split by position"
            else:
                plan.whole[name] = "its parameters are not those of a linear layer, an embedding or a norm"


def _gather_outputs(result: Any) -> ParallelStyle:
    parts = result if isinstance(result, tuple) else (result,)
    layouts = tuple(Replicate() if part is None or values_in(part) else None for part in parts)
    return PrepareModuleOutput(output_layouts=layouts, desired_output_layouts=layouts)


def _followed(analysis: ModelAnalysis) -> set[str]:
    """The linear layers whose output reaches another."""
    needed: set[Value] = set()
    followed = set()
    for op in (op for trace in analysis.traces for op in reversed(trace.ops)):
        reaches = not needed.isdisjoint(op.outputs)
        if op.call.name in analysis.linears and op is op.call.ops[-1] and op.call.result in needed:
            followed.add(op.call.name)
        if reaches or op.call.name in analysis.linears or op.call.name in analysis.attentions:
            needed.update(op.inputs)
    return followed
