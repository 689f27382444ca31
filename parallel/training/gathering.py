"""`gathered`: evaluation and generation with no collective along the data-parallel axes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.random.generators import fingerprint_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.expert.style import layer_of
from shardmesh.parallel.fsdp.module import units_of
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.rows.generators import generators_of, seed_from
from shardmesh.parallel.training.plan import plan_of

M = TypeVar("M", bound=nn.Module)


@contextmanager
def gathered(model: M) -> Iterator[M]:
    """Let each data-parallel rank run a parallelized model by itself, as `generate` needs.

    It keeps the weights whole along the data-parallel axes. Every rank enters and leaves.

    Inside, a plain batch is each rank's own, and the model returns plain tensors. So ranks may pass different prompts,
    make different numbers of calls and stop at different lengths. Ranks along `tp` still work as one.

    Example:
        >>> model = parallelize(nn.Linear(4, 4), mesh)
        >>> x = torch.ones(1, 4)
        >>> with gathered(model):
        ...     for _ in range(3 + rank):  # As in generation, the ranks stop at different times.
        ...         x = model(x)
        >>> print(type(x).__name__)
        Tensor
    """
    program = plan_of(model)._program
    if program.is_gathered:
        yield model
        return
    program.additions.follow(program.model, program.axes)
    units, mesh = units_of(program.model), program.axes.everyone
    settings = [unit.settings.reshard_after_forward for unit in units]
    were_alike = len(set(map(tuple, _generator_states(mesh)))) == 1
    try:
        for unit in units:
            unit.settings.reshard_after_forward = False
            schedule.unshard(unit)
        program.is_gathered = True
        private.announce_sharding(program.model, False)
        with ExitStack() as stack:
            for layer in filter(None, map(layer_of, program.model.modules())):
                stack.enter_context(layer.weights.gathered())
            yield model
    finally:
        program.is_gathered = False
        private.announce_sharding(program.model, program.local_batches)
        for unit, setting in zip(units, settings, strict=True):
            unit.settings.reshard_after_forward = setting
            unit.release()
    # Sampling for different lengths parts the generators, which dropout on a global batch needs equal.
    if were_alike and len(set(map(tuple, states := _generator_states(mesh)))) > 1:
        for generator in generators_of(mesh.device):
            generator.manual_seed(seed_from(states))


def _generator_states(mesh: DeviceMesh) -> list[list[int]]:
    return mesh.group().exchange([fingerprint_of(generator) for generator in generators_of(mesh.device)])
