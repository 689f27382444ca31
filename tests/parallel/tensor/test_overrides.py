"""Subclasses of the styles that override the methods which PyTorch's styles have."""

from functools import partial

import pytest
import torch
from torch import nn

from shardmesh.dtensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import assert_matches, mlp, mlp_plan, parallel_copy


def scaling(style):
    """The style, with its input doubled and its output tripled."""

    class Scaling(style):
        @staticmethod
        def _prepare_input_fn(input_layouts, desired_input_layouts, mod, inputs, device_mesh):
            return 2 * style._prepare_input_fn(input_layouts, desired_input_layouts, mod, inputs, device_mesh)

        def _prepare_output_fn(self, output_layouts, use_local_output, mod, outputs, device_mesh):
            assert isinstance(outputs, DTensor)
            return 3 * super()._prepare_output_fn(output_layouts, use_local_output, mod, outputs, device_mesh)

    return Scaling


def scale(module):
    module.register_forward_pre_hook(lambda _, args: 2 * args[0])
    module.register_forward_hook(lambda _, __, y: 3 * y)


@pytest.mark.parametrize("hidden", [8, 7])
@on_mesh(tp=2)
def test_input_and_output_functions_of_the_linear_styles(mesh, hidden):
    reference = mlp(hidden=hidden)
    model = parallel_copy(reference, mesh, {"0": scaling(ColwiseParallel)(), "2": scaling(RowwiseParallel)()})
    scale(reference[0]), scale(reference[2])
    with CommDebugMode() as sent:
        model(seeded(3, 6).requires_grad_()).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}
    model.zero_grad()
    assert_matches(model, reference, seeded(3, 6))


class Gathering(ColwiseParallel):
    @staticmethod
    def _prepare_output_fn(output_layouts, use_local_output, mod, outputs, device_mesh):
        return outputs.full_tensor()


@on_mesh(tp=2, timeout=400)
def test_an_overriding_style_compiles(mesh):
    torch.compiler.reset()
    reference = mlp()
    model = parallel_copy(reference, mesh, {"0": Gathering()})
    model.compile(backend="aot_eager", fullgraph=True)
    assert_matches(model, reference, seeded(3, 6))


class Partitions(RowwiseParallel):
    def _partition_linear_fn(self, name, module, device_mesh):
        super()._partition_linear_fn(name, module, device_mesh)
        module.bias = nn.Parameter(module.bias.detach().redistribute(placements=[Shard(0)]))

    def _partition_embedding_fn(self, name, module, device_mesh):
        module.weight = nn.Parameter(distribute_tensor(module.weight, device_mesh, [Shard(1)]))


class Assembled(ColwiseParallel):
    def _apply(self, module, device_mesh):
        prepare_input = partial(self._prepare_input_fn, self.input_layouts, self.desired_input_layouts)
        prepare_output = partial(self._prepare_output_fn, self.output_layouts, self.use_local_output)
        return distribute_module(module, device_mesh, self._partition_linear_fn, prepare_input, prepare_output)


@on_mesh(tp=2)
def test_partition_functions_and_a_style_assembled_from_the_methods(mesh):
    reference = nn.Sequential(nn.Embedding(10, 6), mlp())
    plan = {"0": Partitions(input_layouts=Replicate()), "1.0": Assembled(), "1.2": Partitions()}
    model = parallel_copy(reference, mesh, plan)
    held = [p.placements[0] for p in model.parameters()]
    assert held == [Shard(1), Shard(0), Shard(0), Shard(1), Shard(0)]
    assert_matches(model, reference, seeded(2, 3, dtype=torch.long))


class Positions(SequenceParallel):
    def _replicate_module_fn(self, name, module, device_mesh):
        super()._replicate_module_fn(name, module, device_mesh)
        module.was_replicated = True

    @staticmethod
    def _prepare_input_fn(sequence_sharding, mod, inputs, device_mesh):
        return 2 * SequenceParallel._prepare_input_fn(sequence_sharding, mod, inputs, device_mesh)

    @staticmethod
    def _prepare_output_fn(use_local_output, mod, outputs, device_mesh):
        assert outputs.placements == (Shard(1),)
        return 3 * SequenceParallel._prepare_output_fn(use_local_output, mod, outputs, device_mesh)


@on_mesh(tp=2)
def test_the_functions_of_sequence_parallel(mesh):
    reference = nn.LayerNorm(6, eps=1.0)
    style = Positions(input_layouts=Replicate(), output_layouts=Replicate(), use_local_output=True)
    model = parallel_copy(reference, mesh, style)
    scale(reference)
    assert model.was_replicated
    assert_matches(model, reference, seeded(2, 4, 6))


class EachArgument(PrepareModuleInput):
    def _prepare_input_arg(self, input, mesh, input_layout, desired_layout):
        return 2 * super()._prepare_input_arg(input, mesh, input_layout, desired_layout)


class AllArguments(PrepareModuleInput):
    def _prepare_input_fn(self, inputs, device_mesh):
        return 2 * super()._prepare_input_fn(inputs, device_mesh)[0]


class Keywords(PrepareModuleInput):
    def _prepare_input_kwarg_fn(self, inputs, kwarg_inputs, device_mesh):
        args, kwargs = super()._prepare_input_kwarg_fn((), {"input": inputs[0]}, device_mesh)
        return args, {"input": 2 * kwargs["input"]}


class Results(PrepareModuleOutput):
    def _prepare_out_fn(self, outputs, device_mesh):
        return 3 * super()._prepare_out_fn(outputs, device_mesh)


@pytest.mark.parametrize("kind", [EachArgument, AllArguments, Keywords])
@on_mesh(tp=2)
def test_the_functions_of_the_styles_that_prepare(mesh, kind):
    if kind is Keywords:
        inputs = kind(input_kwarg_layouts={"input": Replicate()}, desired_input_kwarg_layouts={"input": Shard(0)})
    else:
        inputs = kind(input_layouts=Replicate(), desired_input_layouts=Shard(0))
    reference = mlp()
    outputs = Results(output_layouts=Replicate(), desired_output_layouts=Shard(1), use_local_output=False)
    model = parallel_copy(reference, mesh, {"": inputs, "[2]": outputs, **mlp_plan()})
    scale(reference)
    assert model(seeded(4, 6)).placements == (Shard(1),)
    assert_matches(model, reference, seeded(4, 6))
