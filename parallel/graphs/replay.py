"""Recording a training step as a CUDA graph, and running that in its place."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardmesh.collectives import Group
from shardmesh.collectives.observe import observe
from shardmesh.collectives.streams import SideStream
from shardmesh.dtensor import dynamo
from shardmesh.dtensor.nested import tree_mapped
from shardmesh.dtensor.torch_private import pytree
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.graphs.conditions import (
    CapturedState,
    CaptureError,
    check_optimizer,
    describe_argument,
    first_change,
    host_state_of,
    parameters_of,
)
from shardmesh.parallel.graphs.masks import Masks

P = ParamSpec("P")
R = TypeVar("R")


def capture(step: Callable[P, R], *, warmup: int = 3) -> Callable[P, R]:
    """Make a training step replay as one CUDA graph, so that the GPU does not wait for Python. Returns the new step.

    `step` is a whole training step: forward, backward and `optimizer.step()`, with any collectives. Every call of
    the result trains once. The first `warmup` calls run `step` as it is; the next records it, and from then on its
    Python code no longer runs. Tensor arguments are copied in, and results come back as detached copies.

    A `RuntimeError` gives the reason if a graph cannot do the same: arguments that change in shape or, for
    constants, in value; parameters used only in some steps; a read on the host, such as `.item()`; an optimizer
    that is not `capturable`; or hyperparameters, parameters or a train mode changed since the recording.

    Example, on GPUs:
        >>> gpus = init_device_mesh("cuda", (2,))
        >>> model = fully_shard(nn.Linear(8, 8), mesh=gpus)
        >>> optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        >>> calls = []
        >>> def train(x):
        ...     calls.append("Python ran")
        ...     loss = model(x).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        ...     return loss
        >>> step = capture(train, warmup=3)
        >>> for _ in range(10):
        ...     loss = step(torch.randn(4, 8, device=gpus.device))
        >>> print(len(calls))  # Three to warm up, and one to record.
        4
    """
    if not callable(step):
        raise TypeError(f"capture takes the function that runs one training step; got {step!r}")
    if not isinstance(warmup, int) or warmup < 2:
        raise ValueError(f"warmup is at least 2: one step to set things up and one to compare with; got {warmup!r}")
    return _captured(step, warmup)


def _captured(step: Callable[..., Any], warmup: int) -> Callable[..., Any]:
    if not torch.cuda.is_available():
        raise CaptureError("CUDA graphs need a GPU, and torch finds none; call the step itself instead")
    return _CapturedStep(step, warmup)


class _CapturedStep:
    def __init__(self, step: Callable[..., Any], warmup: int) -> None:
        self.step, self.warmups_left = step, warmup
        self.name = getattr(step, "__name__", type(step).__name__)
        # Autograd ties its nodes to streams, so warm-up must use the stream that is captured.
        self.stream = torch.cuda.Stream()
        self.tree: Any = None
        self.names: list[str] = []
        self.arguments: list[tuple[str, Any]] = []
        self.updates: list[tuple[Optimizer, list[bool]]] = []  # each optimizer step, and who had a gradient
        self.graph: torch.cuda.CUDAGraph | None = None
        self.masks = Masks()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._checked_leaves({"args": args, "kwargs": kwargs})
        if self.warmups_left:
            return self._warm_up(args, kwargs)
        if self.graph is None:
            self._record(leaves)
        elif change := self.captured.change():
            raise CaptureError(f"since {self.name} was recorded, {change}; undo that, or call capture again")
        assert self.graph is not None
        for index, static in self.inputs.items():
            static.copy_(leaves[index])
        self.graph.replay()
        for group in self.groups:
            group.note_replay(self.name, self.stream.device)
        for index in self.written:
            leaves[index].copy_(self.inputs[index])
        return _copied(self.output)

    def _checked_leaves(self, given: dict[str, Any]) -> list[Any]:
        leaves, tree = pytree.tree_flatten(given)
        if self.tree is None:
            paths = [path for path, _ in pytree.tree_flatten_with_path(given)[0]]
            self.names = [f"{path[0].key}{pytree.keystr(path[1:])}" for path in paths]  # type: ignore[attr-defined]
        elif tree != self.tree:
            raise CaptureError(f"the arguments of {self.name} are no longer laid out as {', '.join(self.names)}")
        described = [(name, describe_argument(name, leaf)) for name, leaf in zip(self.names, leaves, strict=True)]
        if self.tree is None:
            self.tree, self.arguments = tree, described
            self.masks.may_be_packed = any("position" in name for name in self.names)
        elif change := first_change(self.arguments, described):
            raise CaptureError(
                f"{change}. A graph has fixed shapes and constants: pad or drop an odd batch, "
                "and pass a number that changes as a tensor on the GPU"
            )
        return leaves

    def _warm_up(self, args: Any, kwargs: Any) -> Any:
        output = SideStream(self.stream).run(self._run_watched, args, kwargs)
        self.warmups_left -= 1
        return _copied(output)

    def _run_watched(self, args: Any, kwargs: Any) -> Any:
        """Run the step's Python code, and check that it updates what it did before, and nothing on the host."""
        updates: list[tuple[Optimizer, list[bool]]] = []

        @dynamo.disable
        def before_update(optimizer: Optimizer, *_: Any) -> None:
            check_optimizer(optimizer)
            updates.append((optimizer, [parameter.grad is not None for parameter in parameters_of([optimizer])]))

        before = host_state_of(self._optimizers())
        with register_optimizer_step_pre_hook(before_update), self.masks.as_in_eager_code():
            output = self.step(*args, **kwargs)
        if not updates:
            raise CaptureError(f"{self.name} stepped no optimizer; every call must be a whole training step")
        if self.updates and updates != self.updates:
            raise CaptureError(
                f"{self.name} did not update the same parameters as in its last call; "
                "a graph cannot replay parameters that are used only in some steps"
            )
        if change := first_change(before, host_state_of(self._optimizers())):
            raise CaptureError(
                f"inside {self.name}, {change}, on the host, where a replay does nothing; "
                "step a scheduler outside it, and use an optimizer that has capturable=True"
            )
        self.updates = updates
        return output

    def _optimizers(self) -> list[Optimizer]:
        return list(dict.fromkeys(optimizer for optimizer, _ in self.updates))

    def _record(self, leaves: list[Any]) -> None:
        self.inputs = {index: leaf.clone() for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        versions = {index: static._version for index, static in self.inputs.items()}
        given = pytree.tree_unflatten([self.inputs.get(index, leaf) for index, leaf in enumerate(leaves)], self.tree)
        self.captured, graph = CapturedState(self._optimizers()), torch.cuda.CUDAGraph()
        self.groups: dict[Group, None] = {}
        gc.collect()  # A dropped graph that was collected during the recording would spoil it.
        # Other threads, such as a data loader's, may go on using CUDA.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"), _no_host_reads(self.name):
            try:
                with observe(lambda record: self.groups.setdefault(record.group)):
                    self.output = tree_mapped(Tensor.detach, self._run_watched(**given))
            except Exception:
                # Nothing that was recorded has run. The side streams must rejoin this one before it ends.
                schedule.reset()
                self.captured.restore_gradients()
                raise
        self.captured.note_captured()
        self.written = [index for index, static in self.inputs.items() if static._version != versions[index]]
        self.graph = graph


@contextlib.contextmanager
def _no_host_reads(name: str) -> Iterator[None]:
    """Stop a read before CUDA sees it, which would leave the capture, and the generator, unusable."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):  # Torch gives this error no type of its own.
            raise
        raise CaptureError(
            f"{name} waits for the GPU, at the line in the traceback above: by .item(), a test of a tensor, a "
            "shape that depends on data, or a copy from or to the host. Return the tensor, and read it outside"
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _copied(output: Any) -> Any:
    return tree_mapped(lambda tensor: tensor.detach().clone(), output)
