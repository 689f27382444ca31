"""One run of a model on the example, which leaves its gradients, buffers and the generators as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found, named_tensors
from shardmesh.dtensor.parameters.places import without_wrappers
from shardmesh.dtensor.torch_private import WRAPPED_NAMES
from shardmesh.parallel.analysis.example import Example, seeded_generators
from shardmesh.parallel.staged_tensors import is_staged


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    return {without_wrappers(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}


@dataclass
class Run:
    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor | None]  # Of the parameters and the inputs.


@contextmanager
def _unmarked(model: nn.Module) -> Iterator[None]:
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        with seeded_generators(model), torch.enable_grad():
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, saved in buffers:
            # Through `data`, which leaves the version alone: a graph of the caller's may have saved this buffer.
            buffer.data.copy_(saved)
            setattr(module, name, buffer)


def _of_all_stages(x: Any) -> torch.Tensor:
    return x.computed() if is_staged(x) else x


def run(model: nn.Module, example: Example, direction: Callable[[str, torch.Tensor], torch.Tensor | None]) -> Run:
    """Forward, then backward from `direction(name, output)` at each output."""
    args, kwargs = example.fresh()
    inputs = dict([*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs")])
    with _unmarked(model):
        returned = named_tensors(model(*args, **kwargs), "output")
        outputs = {name: _of_all_stages(x) for name, x in returned}
        outputs = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in outputs.items()}
        starts = [
            (x, grad) for name, x in outputs.items() if x.requires_grad and (grad := direction(name, x)) is not None
        ]
        if starts:
            torch.autograd.backward([x for x, _ in starts], [grad for _, grad in starts])
        return Run(
            {name: x.detach() for name, x in outputs.items()},
            {name: x.grad for name, x in parameters_of(model).items()}
            | {name: x.grad for name, x in inputs.items() if x.requires_grad},
        )


@contextmanager
def rounding_otherwise(model: nn.Module, dtype: torch.dtype, seed: int) -> Iterator[None]:
    """Disturb each layer's output as another order of summation in `dtype` would."""
    generator = torch.Generator().manual_seed(seed)

    def disturb(_: nn.Module, __: Any, y: Any) -> Any:
        if not (isinstance(y, torch.Tensor) and y.is_floating_point()):
            return None
        noise = torch.rand(y.shape, generator=generator, device="cpu").sub_(0.5).mul_(torch.finfo(dtype).eps)
        return (y + y * noise.to(y.device)).to(y.dtype)

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


@dataclass(frozen=True)
class Observation:
    """A tensor that went into or came out of one call of a module."""

    module: str
    call: int
    what: str


@dataclass(frozen=True)
class Observer:
    """A hook that notes a module's first input, or its output. In a pipeline it runs on every stage."""

    note: Callable[[str, str, Any], None]
    name: str

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        self.note(self.name, *(("output", *output) if output else ("input", args[:1] and args[0])))


def watch(model: nn.Module, example: Example) -> dict[Observation, torch.Tensor]:
    """What every module takes and returns, in the order of a forward pass."""
    seen: dict[Observation, torch.Tensor] = {}
    calls: dict[str, int] = {}

    def note(name: str, what: str, value: Any) -> None:
        calls[name] = calls.get(name, 0) + (what == "input")
        for path, x in named_tensors(value, what):
            seen[Observation(name, calls[name], path)] = x.detach().clone()

    args, kwargs = example.fresh()
    with ExitStack() as stack, _unmarked(model), torch.compiler.set_stance("force_eager"):
        for full_name, module in model.named_modules():
            if full_name.rpartition(".")[2] not in WRAPPED_NAMES:
                name = without_wrappers(full_name)
                stack.enter_context(module.register_forward_pre_hook(Observer(note, name)))
                stack.enter_context(module.register_forward_hook(Observer(note, name)))
        outputs = [x for x in found(model(*args, **kwargs)) if x.requires_grad]
        if outputs:  # A sharded model gives up its gathered parameters in the backward pass.
            torch.autograd.backward(outputs, [torch.zeros_like(x) for x in outputs])
    return {what: _of_all_stages(x) for what, x in seen.items()}
