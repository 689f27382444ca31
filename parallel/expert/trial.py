"""Tries a user's experts on random tokens, whole and split, so that they are split only if both agree.

The copy that is tried has memory only for the few experts that the tokens choose. All ranks get the same answer.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.random.generators import fingerprint_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.example import checksum, seeded_generators
from shardmesh.parallel.analysis.shapes import Spec
from shardmesh.parallel.analysis.twin import bare_twin
from shardmesh.parallel.engine import inner_gradients, nodes_behind
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.compute.batch import Batch, Kernel
from shardmesh.parallel.expert.forms import Form, Members, OwnForward, Tokens, bound, call_own, chosen_in, form_of
from shardmesh.parallel.expert.holding import Holding, holding_instead, place_of

_TOKENS, _TOLERANCE = 7, 1e-4
# A whole module gets as many tokens as take so many multiplications. Most choose alike, and so overflow any capacity.
_WORK, _FEWEST_TOKENS, _MOST_TOKENS = 1 << 28, 32, 1024
_FORMS = "(tokens, choices, weights), (sorted tokens, counts), or equally many tokens for each expert"


def tried_form(module: nn.Module, holding: Holding, given: dict[str, Any], width: int | None) -> Form:
    """`given` are the arguments of a call, and `width` is that of the input of a list's modules."""
    kind, arguments = form_of(given, holding.count) or (None, ())
    if kind is not None and (kind == "choices" or not holding.members):
        values = {argument.role: given[argument.name] for argument in arguments}
        chosen = chosen_in(values["x"], values["choices"]) if kind == "choices" else 1
        try:
            return _tried_whole(module, holding, Form(kind, arguments, (values["x"].shape[-1], 0), chosen))
        except PlanError:
            if not holding.members:
                raise
    if not holding.members:
        raise PlanError(f"a {type(module).__name__} is called with {list(given)}, but stacked experts take {_FORMS}")
    return _tried_members(module, holding, width)


@contextmanager
def _trying(module: nn.Module) -> Iterator[None]:
    try:
        with (
            private.without_modes(),
            private.outside_checkpoint(),
            seeded_generators(),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except PlanError:
        raise
    except Exception as error:  # The module is the user's, and may refuse the trial in any way.
        fault = f"{type(error).__name__}: {error}".splitlines()[0]
        raise PlanError(
            f"a {type(module).__name__} failed on the CPU with some of its experts ({fault}). It must take their "
            "number from its weights or from an attribute such as num_experts, and the number chosen from its "
            "arguments or from one such as top_k"
        ) from error


def _tried_whole(module: nn.Module, holding: Holding, form: Form) -> Form:
    count, kind = holding.count, type(module).__name__
    runs = [range(1), range(max(count - form.chosen, 1), count)]
    with _trying(module):
        twin = _twin(module, holding, runs)
        work = form.chosen * sum(x.numel() for x in _of_experts(twin, holding, runs[0]))
        tokens = min(max(_WORK // work, _FEWEST_TOKENS), _MOST_TOKENS) | 1
        values = _call_for(form, count, [at for run in runs for at in run], tokens)
        draws = _draws(twin.train(), values)
        _require_no_mark(twin, values)
        with _WithoutDropout() if draws else nullcontext():
            has_noise = draws and _draws(twin, values)
            for training in (False,) if has_noise else (True, False):
                wanted = _compared(twin.train(training), holding, form, values, runs)
        if holding.members and draws and (has_noise or _draws(_with_quiet_members(twin, holding), values)):
            raise PlanError(f"a {kind} draws random numbers outside its experts")
        reached = {id(node.variable) for node in nodes_behind([wanted.grad_fn]) if hasattr(node, "variable")}
        parameters = [getattr(*place) for place in holding.places(twin)]
        unused = [at for at, x in enumerate(parameters) if id(x) not in reached]
    form = replace(form, widths=(form.widths[0], wanted.shape[-1]), draws=draws)
    return replace(form, calls_all=not unused) if holding.members else replace(form, unused=frozenset(unused))


def _compared(twin: nn.Module, holding: Holding, form: Form, values: dict[str, Any], runs: list[range]) -> Tensor:
    """The module's result, if the ranks' terms add up to it, and give its arguments the same gradients."""
    wanted, tokens = call_own(twin, values), form.tokens(values, holding.count, "")
    kernel: Kernel = Members(holding) if holding.members else OwnForward(form, holding)
    cut = len(tokens.x) // 2
    slices = tokens.mapped(lambda x: x[:cut]), tokens.mapped(lambda x: x[cut:])
    got = torch.cat([_terms(twin, holding, kernel, part, runs) for part in slices])
    is_shaped = isinstance(wanted, Tensor) and wanted.shape[:-1] == values[form.arguments[0].name].shape[:-1]
    if is_shaped and _agree(got, flat := wanted.flatten(0, -2)):
        inputs, grad = [x for x in found(values) if x.requires_grad], torch.randn_like(flat)
        sides = [_gradients(y, inputs, grad) for y in (got, flat)]
        if all(map(_agree, *sides)):
            return wanted  # type: ignore[no-any-return]
    raise PlanError(
        f"a {type(twin).__name__} does not give, for each token, the sum of its experts' weighted outputs, so its "
        "experts cannot be on different ranks; move the rest of its work, such as a capacity, to the module around it"
    )


def _gradients(y: Any, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    gradients = inner_gradients(torch.autograd.graph.get_gradient_edge(y), grad, inputs, True)
    return [torch.zeros_like(x) if each is None else each for x, each in zip(inputs, gradients, strict=True)]


def _with_quiet_members(twin: nn.Module, holding: Holding) -> nn.Module:
    twin.train()
    for name in holding.members:
        twin.get_submodule(name).eval()
    return twin


def _require_no_mark(twin: nn.Module, values: dict[str, Any]) -> None:
    """After a first call, which may fill a cache. A rank would count, or keep, only what came to its own experts."""

    def held() -> dict[str, Any]:
        tables = {name: vars(inner) | inner._buffers for name, inner in twin.named_modules()}
        return {f"{name}.{key}".lstrip("."): x for name, table in tables.items() for key, x in table.items()}

    def state(x: Any) -> Any:
        if isinstance(x, Tensor):
            return id(x), checksum(x)
        return len(x) if isinstance(x, list) else x if isinstance(x, int | float) else None

    before = {name: (x, state(x)) for name, x in held().items()}
    call_own(twin, values)
    if changed := [name for name, x in held().items() if name not in before or before[name][1] != state(x)]:
        raise PlanError(
            f"a {type(twin).__name__} changes {changed[0]} in each call, which would then differ between the ranks; "
            "move that to the module around the experts"
        )


class _WithoutDropout(TorchFunctionMode):
    """So that the rest of what a module does in training can be compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if args and func in (F.dropout, torch.dropout) else func(*args, **(kwargs or {}))


def _tried_members(module: nn.Module, holding: Holding, width: int | None) -> Form:
    """Each kind of module must treat each row by itself, and all must give one width."""
    kinds = {repr(member): member for member in map(module.get_submodule, holding.members)}
    widths, draws = set(), False
    for member in kinds.values():
        if width is None:
            width = next((x.shape[1] for x in member.parameters() if x.ndim == 2), 1)
        with _trying(member):
            twin, x = _twin(member, None, []), torch.randn(_TOKENS, width)
            draws |= _draws(twin.train(), bound(twin, [x], {}))
            for inner in twin.modules():  # A batch norm combines the rows only in training.
                inner.training = hasattr(inner, "running_mean") or not draws
            if not _agree(torch.cat([twin(x[:3]), twin(x[3:])]), y := twin(x)) or y.ndim != 2:
                raise PlanError(f"an expert, a {type(member).__name__}, does not treat each token by itself")
            _require_no_mark(twin.train(), bound(twin, [x], {}))
            widths.add(y.shape[-1])
    if len(widths) > 1:
        raise PlanError(f"the experts of a {type(module).__name__} give different widths: {sorted(widths)}")
    return Form("turns", (), (width or 0, widths.pop()), draws=draws)


def _twin(module: nn.Module, holding: Holding | None, runs: list[range]) -> nn.Module:
    def untouched(x: Tensor) -> Tensor:
        return nn.Parameter(Spec.of(torch.empty(x.shape, dtype=torch.float32, device="meta")).fake())

    def copied(x: Tensor) -> Tensor:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return torch.ones(x.shape, dtype=dtype) if x.is_meta else x.detach().to("cpu", dtype, copy=True)

    twin = bare_twin(module, [], untouched, copied).eval()
    skipped = {id(x) for inner in holding.modules(twin) for x in inner.parameters(False)} if holding else set()
    parts = [x for x in twin.parameters() if id(x) not in skipped]
    for run in runs:
        parts += _of_experts(twin, holding, run)  # type: ignore[arg-type]
    for part in parts:
        part.detach().uniform_(-1, 1).mul_(max(part.shape[-1:], default=1) ** -0.5)
    return twin


def _of_experts(twin: nn.Module, holding: Holding, run: range) -> list[Tensor]:
    rows = {place_of(twin, name): each for name, each in holding.rows.items()}
    places = holding.places(twin, run)
    parts = [slice(run.start * rows[place], run.stop * rows[place]) if place in rows else ... for place in places]
    return [getattr(*place)[part] for place, part in zip(places, parts, strict=True)]


def _call_for(form: Form, count: int, experts: list[int], tokens: int) -> dict[str, Any]:
    """The arguments of a call whose tokens choose among these experts."""
    tokens = 2 * count if form.kind == "batches" else tokens
    choices = torch.tensor(experts)[torch.rand(tokens, len(experts)).argsort(1)[:, : form.chosen]]
    choices[0], last = torch.tensor(experts[: form.chosen]), torch.tensor(experts[-form.chosen :])
    choices[1], choices[_TOKENS:] = last, last.flip(0)
    values = {"x": torch.randn(tokens, form.widths[0]), "choices": choices, "weights": torch.rand(choices.shape)}
    made: dict[str, Any] = {}
    for argument in form.arguments:
        if argument.role == "counts":
            counts = choices.flatten().bincount(minlength=count)
            made[argument.name] = counts.tolist() if argument.dtype is None else counts.to(argument.dtype)
            continue
        x = values[argument.role] if argument.role == "x" or argument.has_lines else values[argument.role][:, 0]
        if form.kind == "batches" and argument.ndim > 2:
            x = x.view(count, *[1] * (argument.ndim - 3), 2, -1)
        x = x[(None,) * (argument.ndim - x.ndim)]
        made[argument.name] = x.to(argument.dtype) if argument.role == "choices" else x.requires_grad_().clone()
    return made


def _draws(twin: nn.Module, values: dict[str, Any]) -> bool:
    before = fingerprint_of(torch.default_generator)
    call_own(twin, values)
    return fingerprint_of(torch.default_generator) != before


def _terms(twin: nn.Module, holding: Holding, kernel: Kernel, tokens: Tokens, runs: list[range]) -> Tensor:
    chosen = tokens.choices.unique().tolist()
    terms = [_share(twin, holding, kernel, tokens, run) for run in runs if any(at in run for at in chosen)]
    return torch.stack(terms).sum(0)


def _share(twin: nn.Module, holding: Holding, kernel: Kernel, tokens: Tokens, run: range) -> Tensor:
    """The terms of the result that a rank with these experts would give."""
    experts, order = tokens.choices.flatten().sort(stable=True)
    order = order[(experts >= run.start) & (experts < run.stop)]
    counts = (tokens.choices.flatten()[order] - run.start).bincount(minlength=len(run))
    rows = order // tokens.choices.shape[1]
    weights = None if tokens.weights is None else tokens.weights.flatten()[order]
    with holding_instead(holding.places(twin, run), _of_experts(twin, holding, run)):
        y = kernel(twin, Batch(tokens.x[rows], weights, run, counts.tolist(), counts.cumsum(0).int()))
    return y.new_zeros(len(tokens.x), y.shape[1]).index_add(0, rows, y)


def _agree(got: Any, wanted: Tensor) -> bool:
    return got.shape == wanted.shape and bool((got - wanted).norm() <= _TOLERANCE * wanted.norm())
