"""`verify`: whether a parallel model gives the numbers of one device, and if not, where and why."""

from __future__ import annotations

import math
import statistics
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from shardmesh.collectives import Group, functional, world
from shardmesh.dtensor import DeviceMesh, DTensor, Shard, nested
from shardmesh.dtensor.autograd.plain_operands import trial
from shardmesh.dtensor.nested import tree_mapped
from shardmesh.parallel.analysis.example import Example, checksum
from shardmesh.parallel.verification.measure import TOLERANCES, coarsest, error, scale, share_of, typical, whole
from shardmesh.parallel.verification.runs import Observation, Run, parameters_of, rounding_otherwise, run, watch

# A difference may be this many times the effect of rounding. That effect has a long tail, from units that ReLU
# switches on or off, so it is measured several times.
_MARGIN, _PROBES = 4, 4


@dataclass(frozen=True)
class Difference:
    """One place where the two models differ.

    Attributes:
        kind: "weight", "replica", "output" or "gradient".
        name: The module or parameter.
        error: The norm of the difference, relative to the reference's norm.
        cause: What would most likely give such a difference.
    """

    kind: str
    name: str
    error: float
    cause: str

    def __str__(self) -> str:
        what = "replicas" if self.kind == "replica" else self.kind
        return f"{what} of {self.name or 'the model'}: relative error {self.error:.3g}; {self.cause}"


@dataclass(frozen=True)
class Report:
    """What `verify` found, the same on every rank. The first difference is the one to look into."""

    differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return "outputs, gradients and replicas match, within rounding"
        more = len(self.differences) - 1
        return str(self.differences[0]) + (f" ({more} more in .differences)" if more else "")


def verify(
    reference: nn.Module, model: nn.Module, *, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> Report:
    """Run both models forward and backward, and compare their weights, outputs and gradients. Every rank calls it.

    The weights, gradients, buffers and random generators are left as they were found.

    Args:
        reference: The model as it is on one device.
        model: The parallel model, with the same weights and in the same mode.
        args: Positional arguments for both. Ranks of a data-parallel axis may pass different batches. The reference
            gets the whole of each DTensor.
        kwargs: Keyword arguments for both.

    Example:
        >>> import copy
        >>> reference = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        >>> forgets_the_sum = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Partial())}
        >>> model = parallelize_module(copy.deepcopy(reference), mesh, forgets_the_sum)
        >>> report = verify(reference, model, args=(torch.randn(2, 4),))
        >>> print(report.ok, report.differences[0].name)  # The first module that differs.
        False 2
    """
    if any(isinstance(parameter, DTensor) for parameter in reference.parameters()):
        raise ValueError(
            "the reference has sharded parameters; pass a copy made before parallelizing, as the first model"
        )
    if any(parameter.is_meta for module in (reference, model) for parameter in module.parameters()):
        raise ValueError("verify needs real weights, but a model is on meta; load or initialise it first")
    meshes = _meshes(model)
    group = max(meshes, key=DeviceMesh.size).group() if meshes else world()
    return compare(reference, model, Example.of(args, kwargs), group)


def _meshes(model: nn.Module) -> list[DeviceMesh]:
    return list(dict.fromkeys(p.device_mesh for p in model.parameters() if isinstance(p, DTensor)))


def compare(reference: nn.Module, model: nn.Module, example: Example, group: Group) -> Report:
    """`verify`, among the ranks of `group`."""
    comparison = _Comparison(reference, model, example, group)
    with trial():
        return Report(tuple(comparison.weights() or comparison.results()))


class _Comparison:
    """Every branch that communicates depends only on what the ranks have agreed on through `_worst`."""

    def __init__(self, reference: nn.Module, model: nn.Module, example: Example, group: Group) -> None:
        self.reference, self.model, self.example, self.group = reference, model, example, group
        self.whole_example = Example(*tree_mapped(_whole_input, (example.args, example.kwargs), DTensor))
        self.wanted, self.held = parameters_of(reference), parameters_of(model)
        self.dtype = coarsest(p.dtype for p in (*self.wanted.values(), *self.held.values()))
        # The axes that could have split a plain tensor or left it as a pending sum, innermost first.
        axes = [mesh.group(axis) for mesh in _meshes(model) for axis in reversed(range(mesh.ndim))]
        self.axes = [axis for axis in dict.fromkeys([*axes, group]) if axis.size > 1]

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    def _worst(self, errors: dict[str, float]) -> dict[str, float]:
        """Each name's largest error on any rank."""
        worst: dict[str, float] = {}
        for told in self.group.exchange({name: repr(value) for name, value in errors.items()}):
            for name, value in told.items():
                worst[name] = max(worst.get(name, 0.0), float(value))
        return worst

    def _agreed(self, differences: Iterable[Difference]) -> list[Difference]:
        """The first rank's wording, as causes are worked out from each rank's own numbers."""
        told = self.group.exchange([asdict(replace(d, error=repr(d.error))) for d in differences])  # type: ignore[arg-type]
        return [Difference(**{**fields, "error": float(fields["error"])}) for fields in told[0]]

    def _matching(self, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        """`want`, or this rank's chunk of it if `got` is a plain shard."""
        if got.shape == want.shape:
            return want
        shares = (share_of(want, got, axis.size, axis.rank) for axis in self.axes)
        return next((share for share in shares if share is not None), want)

    def _error(self, got: torch.Tensor | None, want: torch.Tensor | None, floor: float = 0.0) -> float:
        if got is None or want is None:
            other = want if got is None else whole(got)
            return 0.0 if other is None or typical(other) <= floor * self.tolerance else math.inf
        got = whole(got)
        return error(got, self._matching(got, want), floor)

    def weights(self) -> list[Difference]:
        lone = [name for name in self.wanted | self.held if (name in self.wanted) != (name in self.held)]
        if lone:
            return [Difference("weight", name, math.inf, "only one of the models has it") for name in lone]
        errors = self._worst(
            {name: self._error(p.detach(), self.wanted[name].detach()) for name, p in self.held.items()}
        )
        drifted = self._drifted(self.held)
        return [Difference("replica", name, errors[name], _DRIFTED) for name in drifted] + [
            Difference("weight", name, value, "the models do not hold the same weights; load one from the other")
            for name, value in errors.items()
            if value > self.tolerance and name not in drifted
        ]

    def _drifted(self, tensors: dict[str, Any]) -> list[str]:
        """The tensors of which two ranks hold the same part with different bytes."""
        parts = {}
        for name, x in tensors.items():
            if isinstance(x, DTensor) and x._layout.is_held and not x._layout.is_pending:
                parts[name] = repr(x._layout.ranges()), checksum(x._local_tensor)
            elif x is not None and not isinstance(x, DTensor) and x.shape == self.wanted[name].shape:
                parts[name] = "", checksum(x)
        sums: dict[tuple[str, str], set[str]] = {}
        for told in self.group.exchange(parts):
            for name, (part, digest) in told.items():
                sums.setdefault((name, part), set()).add(digest)
        return list(dict.fromkeys(name for (name, _), digests in sums.items() if len(digests) > 1))

    def results(self) -> list[Difference]:
        want = self._run_reference()
        got = run(self.model, self.example, lambda name, x: self._direction(name, x, want))
        self.dtype = coarsest([self.dtype, *(x.dtype for x in got.outputs.values())])
        errors = self._errors(got, want)
        if max(errors.values(), default=0.0) <= self.tolerance:
            return []
        wanted_observations, observations = watch(self.reference, self.whole_example), watch(self.model, self.example)
        # Autocast and mixed precision show only in the activations.
        self.dtype = coarsest([self.dtype, *(x.dtype for x in observations.values())])
        errors = self._beyond_rounding(errors, want)
        last = [Difference("output", f"the model's {n}", errors[n], _UNSEEN) for n in errors if n not in want.gradients]
        if last:
            return self._agreed([*self._first_wrong_module(observations, wanted_observations), *last])
        order = {seen.module: index for index, seen in enumerate(wanted_observations)}
        names = sorted(errors, key=lambda name: -order.get(name.rpartition(".")[0], -1) if name in self.wanted else 1)
        causes = {name: self._gradient_cause(got.gradients[name], want.gradients[name]) for name in names}
        return self._agreed(Difference("gradient", name, errors[name], causes[name]) for name in names)

    def _errors(self, got: Run, want: Run) -> dict[str, float]:
        floors = _floors({name: want.gradients[name] for name in self.wanted})
        errors = {n: self._error(got.outputs.get(n), want.outputs.get(n)) for n in want.outputs | got.outputs}
        errors |= {n: self._error(got.gradients[n], x, floors.get(n, 0.0)) for n, x in want.gradients.items()}
        return self._worst(errors)

    def _beyond_rounding(self, errors: dict[str, float], want: Run) -> dict[str, float]:
        """A deep model can magnify rounding far beyond the tolerance, so measure how much the reference does."""
        errors = {name: value for name, value in errors.items() if value > self.tolerance}
        for seed in range(_PROBES):
            if not errors:
                break
            with rounding_otherwise(self.reference, self.dtype, seed):
                noise = self._errors(self._run_reference(), want)
            usual = statistics.median(noise.values())
            limits = {name: max(noise.get(name, 0.0), usual if name in want.gradients else 0.0) for name in errors}
            errors = {name: value for name, value in errors.items() if value > _MARGIN * limits[name]}
        return errors

    def _direction(self, name: str, x: torch.Tensor, want: Run) -> torch.Tensor | None:
        if name not in want.outputs:
            return None
        direction = self._matching(x, _direction(name, want.outputs[name]))
        return direction.to(x) if direction.shape == x.shape else torch.zeros_like(x)

    def _run_reference(self) -> Run:
        """Where ranks have batches of their own, the parameters' gradients are averaged, as FSDP's are."""
        want = run(self.reference, self.whole_example, _direction)
        inputs = nested.found((self.whole_example.args, self.whole_example.kwargs))
        first, *others = self.group.exchange([checksum(x) for x in inputs])
        if all(sums == first for sums in others):
            return want
        used = self._worst({name: float(want.gradients[name] is not None) for name in self.wanted})
        for name, parameter in self.wanted.items():
            if used[name]:
                x = torch.zeros_like(parameter) if (x := want.gradients[name]) is None else x.to_dense()
                want.gradients[name] = functional.all_reduce(x, self.group, "avg")
        return want

    def _cause(self, got: torch.Tensor, want: torch.Tensor) -> str | None:
        """A missing reduction or a wrong factor, if either explains the difference. All ranks have equal shapes."""
        for axis in self.axes if got.shape == want.shape else ():
            total = functional.all_reduce(got.to(torch.promote_types(got.dtype, torch.float32)), axis)
            apart = self._worst({"sum": error(total, want), "replicas": error(got * axis.size, total)})
            if apart["sum"] <= self.tolerance < apart["replicas"]:
                return _UNSUMMED.format(axis.size)
        factor = scale(got, self._matching(got, want), self.tolerance)
        if factor is None:
            return None
        ranks = next((a.size for a in self.axes if abs(abs(math.log(abs(factor))) - math.log(a.size)) < 0.05), None)
        if ranks is None:
            return f"a wrong scale: it is {factor:.3g} times the reference"
        hint = "a replicated value was summed, or a mean was not divided" if factor > 1 else "a sum was averaged"
        return f"a wrong scale: it is {factor:.3g} times the reference, as if {hint} over the {ranks} ranks"

    def _gradient_cause(self, got: torch.Tensor | None, want: torch.Tensor | None) -> str:
        absent = self._worst({"got": float(got is None), "want": float(want is None)})
        if got is None or want is None or absent["got"] or absent["want"]:
            return (
                f"{'the model' if absent['got'] else 'the reference'} has none: it is frozen, detached or unused there"
            )
        return self._cause(whole(got), want) or _UPSTREAM

    def _first_wrong_module(
        self, got: dict[Observation, torch.Tensor], want: dict[Observation, torch.Tensor]
    ) -> list[Difference]:
        """The first value that is wrong, passing over pending sums that a later module reduces."""
        common = set.intersection(*map(set, self.group.exchange([repr(seen) for seen in got if seen in want])))
        observations = [seen for seen in got if repr(seen) in common]
        errors = self._worst(
            {repr(seen): self._observation_error(seen, got[seen], want[seen]) for seen in observations}
        )
        suspect: Difference | None = None
        for seen in observations:
            if errors[repr(seen)] <= self.tolerance:
                if suspect is not None and seen.what.startswith("output") and _encloses(seen.module, suspect.name):
                    suspect = None
                continue
            cause = self._cause(whole(got[seen]), want[seen])
            if cause is not None and cause.startswith(_UNSUMMED[:19]):
                suspect = suspect or Difference("output", seen.module, errors[repr(seen)], cause)
                continue
            return [suspect or self._located(seen, errors[repr(seen)], cause, got[seen].shape != want[seen].shape)]
        return [suspect] if suspect else []

    def _observation_error(self, seen: Observation, got: torch.Tensor, want: torch.Tensor) -> float:
        """A plain shard may be cut as its layer's weight is, in blocks and groups."""
        errors = [self._error(got, want)]
        if not isinstance(got, DTensor) and got.ndim and got.shape[:-1] == want.shape[:-1] and got.shape != want.shape:
            for name, parameter in self.held.items():
                if isinstance(parameter, DTensor) and name.rpartition(".")[0] == seen.module:
                    mesh, cut = parameter.device_mesh, parameter.placements[-1]
                    if isinstance(cut, Shard) and parameter.shape[cut.dim] == want.shape[-1]:
                        runs = cut.ranges(want.shape[-1], mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1))
                        errors.append(error(got, want[..., [index for run in runs for index in run]]))
        return min(errors)

    def _located(self, seen: Observation, apart: float, cause: str | None, is_shard: bool) -> Difference:
        if seen.what.startswith("output"):
            return Difference("output", seen.module, apart, cause or _IN_MODULE)
        # What is wrong on the way in was made by the code of the module that calls this one.
        caller = seen.module.rpartition(".")[0]
        cause = cause or (_MIXED if is_shard else _IN_MODULE)
        return Difference("output", caller, apart, f"already wrong in the input of {seen.module}: {cause}")


def _encloses(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _whole_input(x: DTensor) -> torch.Tensor:
    return whole(x).requires_grad_(x.requires_grad)


def _direction(name: str, like: torch.Tensor) -> torch.Tensor:
    """A fixed random gradient for an output. Ones would leave the gradient of a softmax or a norm at zero."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(like.shape, generator=generator, device="cpu").to(like) if like.ndim else torch.ones_like(like)


def _floors(gradients: dict[str, torch.Tensor | None]) -> dict[str, float]:
    """A gradient that should be zero, as a key bias's is, holds only the rounding of its neighbours' terms."""
    sizes = {name: typical(x) for name, x in gradients.items() if x is not None}
    overall = sorted(sizes.values())[len(sizes) // 2] / 100 if sizes else 0.0
    by_module: dict[str, float] = {}
    for name, size in sizes.items():
        by_module[name.rpartition(".")[0]] = max(size / 2, by_module.get(name.rpartition(".")[0], overall))
    return {name: by_module.get(name.rpartition(".")[0], overall) for name in gradients}


_DRIFTED = "replicas that drifted: ranks were seeded differently, or stepped with gradients that were not summed"
_UNSUMMED = "a missing reduction: each rank holds one term, and their sum over the {} ranks is right"
_UPSTREAM = (
    "the gradient that reaches it is already wrong, though the forward pass is right: probably a missing "
    "reduction of the input gradient of the split layers after it"
)
_MIXED = (
    "the split features are combined wrongly; a fused weight such as QKV needs Shard(-1, groups=3), and code that "
    "needs all the features or their count needs use_local_output=False"
)
_IN_MODULE = "its inputs are right, so look at its own code: a plain shard taken as whole, or random numbers by rank"
_UNSEEN = "it follows from the first difference, or from code outside any module"
