"""What `parallelize` decided for a model, and how it is printed."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel.analysis.twin import first_calls
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.finding import SPLIT_BY_EP
from shardmesh.parallel.expert.style import layer_of
from shardmesh.parallel.fsdp import MixedPrecisionPolicy, OffloadPolicy
from shardmesh.parallel.pipeline.executor import schedule_of
from shardmesh.parallel.pipeline.schedules import PipelineSchedule
from shardmesh.parallel.recompute.block import BlockForward, BlockOptions
from shardmesh.parallel.rows.batches import size_of
from shardmesh.parallel.rows.forward import RowsForward
from shardmesh.parallel.rows.guesses import Guess
from shardmesh.parallel.rows.proofs import NO_POSITIONS, NO_ROWS
from shardmesh.parallel.rows.scope import Program
from shardmesh.parallel.tensor.forward import is_styled
from shardmesh.parallel.training.planning import Findings


class ModelPlan:
    """What `parallelize` decided. `print` it.

    Attributes:
        mesh: The mesh, without its axes of one rank other than `dp`.
        microbatches: Into how many `forward_backward` cuts a batch by default.
        reasons: If the mesh was chosen, why.
        blocks: The names of the repeated blocks.
        heads: The names of the layers whose logits are lazy.
        tensor: The tensor-parallel plan, as `auto_plan` gives it; empty without the axis `tp`.
        experts: The names of the modules whose experts are split.
        stages: The stage of each block, by its name; empty without the axis `pp`.
    """

    microbatches, reasons = 1, ""

    def __init__(
        self,
        program: Program,
        found: Findings,
        options: BlockOptions,
        policies: tuple[MixedPrecisionPolicy, OffloadPolicy],
        memory_limit: int | None,
    ) -> None:
        self.blocks, self.heads, self.tensor = found.blocks, list(found.heads), found.tensor
        self._program, self._options, self._policies = program, options, policies
        self.stages = {} if found.stages is None else dict(found.stages.of_blocks)
        self._layers, self.experts = found.layers, list(found.experts)
        self._flops, self._example, self._memory_limit = found.flops, found.example, memory_limit

    @property
    def mesh(self) -> DeviceMesh:
        return self._program.axes.everyone

    @property
    def slow(self) -> dict[str, str]:
        """Why a module's last call did not run on each rank's own rows or positions, by its name.

        Until the first call, it is the example's.
        """
        forwards = self._forwards()
        if not any(forward.was_asked or forward.along_context for forward in forwards.values()):
            self._preview(forwards)
        return self._reasons("along_context") | self._reasons("why_not_local")

    def _reasons(self, kind: str) -> dict[str, str]:
        reasons = {name: why for name, each in self._forwards().items() if isinstance(why := getattr(each, kind), str)}
        return {name: why for name, why in reasons.items() if why not in (NO_ROWS, NO_POSITIONS) or name in self.blocks}

    def schedule(self, microbatches: int) -> PipelineSchedule:
        """The one that `forward_backward` runs for this many micro-batches."""
        pipeline = self._program.pipeline
        return PipelineSchedule("1f1b", 1, microbatches) if pipeline is None else schedule_of(pipeline, microbatches)

    def _preview(self, forwards: dict[str, RowsForward]) -> None:
        program, example = self._program, self._example
        if example is None:
            return
        splits_rows = size_of(example)[0] > 1 and program.axes.shares > 1 and not program.local_batches
        if not (levels := [program.axes] * splits_rows + list(filter(None, [program.axes.context]))):
            return
        for name, arguments in first_calls(program.model, example, self.blocks).items():
            forwards[name].preview(arguments, levels)

    def _forwards(self) -> dict[str, RowsForward]:
        modules = self._program.model.named_modules()
        return {
            name: forward for name, module in modules if isinstance(forward := vars(module).get("forward"), RowsForward)
        }

    def __repr__(self) -> str:
        axes, (precision, offload) = self._program.axes, self._policies
        shards = axes.weights.size(-1)
        weights = [f"sharded over {shards} rank{'s' * (shards > 1)}"]
        weights += [f"in {axes.weights.size(0)} replicas"] * (axes.weights.ndim > 1)
        weights += [f"computed in {precision.param_dtype}"] * bool(precision.param_dtype)
        weights += ["kept on the host"] * (type(offload) is not OffloadPolicy)
        sections = {
            "Choice": self.reasons.splitlines(),
            "Blocks": [*_folded((name, "") for name in self.blocks), *self._block_options()] or ["none found"],
            "Pipeline": self._pipeline(),
            "Weights": [", ".join(weights)],
            "Rows": self._rows(),
            "Positions": self._positions(),
            "Tensor parallelism": self._styles(),
            "Experts": self._experts(),
            "In fp8": self._in_fp8(),
            "Lazy logits": [name or "(the model)" for name in self.heads],
        }
        lines = [f"{self._program.model._fsdp_plain_class.__name__} on {axes.everyone}"]  # type: ignore[union-attr]
        for title, entries in sections.items():
            lines += [f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []
        return "\n".join(lines)

    def _block_options(self) -> list[str]:
        options, lines = self._options, ["compiled"] * self._options.compile
        if options.recompute != "none":
            blocks = [each for each in self._forwards().values() if isinstance(each, BlockForward)]
            line = f"recomputed: {options.recompute}, {sum(each.was_recomputed for each in blocks)} of {len(blocks)}"
            if options.recompute == "selective":
                line += f", keeping attention, collectives and {options.keep_matmuls} matmuls"
            lines.append(line + ", with their inputs on the host" * options.offload_inputs)
        return lines

    def _pipeline(self) -> list[str]:
        if (pipeline := self._program.pipeline) is None:
            return []
        stages, ranks, kind = pipeline.stages, pipeline.line.group.size, self.schedule(1).kind
        lines = [
            pipeline.kind + ", but compiled blocks cannot put off their weights' gradients" * (kind != pipeline.kind)
        ]
        for stage, share in enumerate(stages.shares):
            names = [name for name, its in self.stages.items() if its == stage]
            blocks = f"{names[0]} to {names[-1]} ({len(names)})" if names[1:] else "".join(names) or "no block"
            lines.append(f"stage {stage} on rank {stage % ranks}: {blocks}, {share:.0%} of the FLOPs")
        lines += _folded((name, f"is on stages {list(on)}") for name, on in stages.of_parameters.items() if on[1:])
        reasons = ((name, pipeline.followed.get(self._program.model.get_submodule(name))) for name in self.blocks)
        lines += _folded(
            (name, f"is followed op by op on all stages, which is slow: {why}") for name, why in reasons if why
        )
        return lines + [f"in the last step all stages waited for {pipeline.waited_for}"] * bool(pipeline.waited_for)

    def _own_blocks(self) -> list[str]:
        pipeline = self._program.pipeline
        return [name for name in self.blocks if pipeline is None or pipeline.line.holds(self.stages[name])]

    def _rows(self) -> list[str]:
        program, forwards = self._program, self._forwards()
        if program.axes.shares == 1:
            return []
        if program.local_batches:
            return [f"each of {program.axes.shares} shares passes its own batch"]
        lines, slow = (
            [f"cut into {program.axes.shares} shares"],
            {n: why for n, why in self.slow.items() if forwards[n].why_not_local},
        )
        asked = [name for name in self._own_blocks() if forwards[name].was_asked]
        lines += _folded((name, "runs on each rank's own rows") for name in asked if name not in slow)
        lines += _folded((name, "is traced at its first call") for name in self._own_blocks() if name not in asked)
        how = {name: "gets all the rows" if is_styled(forwards[name].module) else "runs on DTensors" for name in slow}
        return lines + _folded((name, f"{how[name]}, which is slow: {why}") for name, why in slow.items())

    def _positions(self) -> list[str]:
        if (context := self._program.axes.context) is None:
            return []
        lines = [f"cut into {context.shares} runs, with attention={self._program.attention!r}"]
        forwards, slow = self._forwards(), self.slow and self._reasons("along_context")
        guesses = {name: guess for name, each in forwards.items() if isinstance(guess := each.along_context, Guess)}
        parts = {name: "positions" if guess.are_positions else "rows" for name, guess in guesses.items()}
        shown = [name for name, part in parts.items() if name in self.blocks or part == "rows"]
        lines += _folded((name, f"runs on each rank's own {parts[name]}") for name in shown)
        return lines + _folded((name, f"runs on DTensors, which is slow: {why}") for name, why in slow.items())

    def _experts(self) -> list[str]:
        layers = ((name, layer_of(self._program.model.get_submodule(name))) for name in self.experts)
        return _folded((name, layer.summary()) for name, layer in layers if layer is not None)

    def _in_fp8(self) -> list[str]:
        scales = self._options.fp8
        reasons = [(name, layers.not_in_fp8) for layers in self._layers for name in layers.forms if scales]
        lines = _folded((name, f"is not: {why}" if why else f"with scales by {scales}") for name, why in reasons)
        return lines or ["no layer"] * bool(scales)

    def _styles(self) -> list[str]:
        plan = self.tensor
        notes = {name: f", on DTensors, which is slow: {note}" for name, note in plan.notes.items() if note}
        styles = _folded((name, f"{style!r}{notes.get(name, '')}") for name, style in plan.items())
        whole = {name: why for name, why in plan.whole.items() if name not in plan and why != SPLIT_BY_EP}
        return styles + _folded((name, f"stays whole: {why}") for name, why in whole.items())


def _folded(entries: Iterable[tuple[str, str]]) -> list[str]:
    """One line for the modules whose names differ only in their numbers."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in entries:
        groups.setdefault((_numbers_hidden(name), _numbers_hidden(text)), []).append(f"{name or '(the model)'} {text}")
    lines = [f"{name} ({len(found)}) {text}" if found[1:] else found[0] for (name, text), found in groups.items()]
    return [line.rstrip() for line in lines]


def _numbers_hidden(text: str) -> str:
    return re.sub(r"(?<=\.)\d+\b|^\d+\b", "*", text)


def plan_of(model: nn.Module) -> ModelPlan:
    """The plan that `parallelize` made for a model. One rank alone may ask for it and print it.

    Example:
        >>> model = parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh, recompute="full")
        >>> print(plan_of(model))
        Sequential on DeviceMesh((dp=2), 'cpu')
        Blocks:
          * (2)
          recomputed: full, 2 of 2
        Weights:
          sharded over 2 ranks
        Rows:
          cut into 2 shares
          * (2) is traced at its first call
    """
    plan = getattr(model, "_parallel_plan", None) if isinstance(model, nn.Module) else None
    if plan is None:
        raise PlanError(f"this {type(model).__name__} has not been given to parallelize")
    return plan
