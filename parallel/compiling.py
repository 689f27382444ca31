"""How `compile=True` uses torch's compiler."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private

# One class's blocks may differ in kind, and each kind is compiled apart for evaluation, for masks and for one row.
_MOST_COMPILATIONS = 64
# A compiled graph costs the host as much as so many ops do.
_FEW_OPS = 8


@cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of our own pointwise functions, compiled for any number of rows. Fixed widths make its kernels faster."""
    compiled = torch.compile(function, dynamic=False)

    def run(*args: Any) -> Any:
        for x in args:
            if isinstance(x, torch.Tensor) and x.ndim:
                private.expect_other_sizes(x, [0])
        with private.allowing_compilations(_MOST_COMPILATIONS):
            return compiled(*args)

    return run


class CompiledForward:
    """A block's forward, compiled for any number of rows and any length.

    With `repeats_pointwise`, the input of a matmul is not kept if pointwise ops make it from what is kept anyway.
    One that `is_in_pieces`, around experts, runs its short pieces uncompiled: a router's few ops, or a last sum.
    """

    def __init__(self, function: Callable[..., Any], repeats_pointwise: bool, is_in_pieces: bool = False) -> None:
        self.repeats_pointwise = repeats_pointwise
        self._compiled = torch.compile(function, backend=_backend(repeats_pointwise, is_in_pieces))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for x in found((args, kwargs)):
            if not isinstance(x, torch.nn.Parameter):
                for part in (x, local_of(x)):
                    private.expect_other_sizes(part, list(range(x.ndim)))
        with private.allowing_compilations(_MOST_COMPILATIONS), private.telling_hooks_apart():
            return self._compiled(*args, **kwargs)


@cache
def _backend(repeats_pointwise: bool, is_in_pieces: bool) -> Callable[..., Any]:
    """Blocks share compiled code only if they have the very same back end."""

    def compile_graph(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if is_in_pieces and _is_short(graph):
            return graph.forward
        with private.repeating_pointwise(repeats_pointwise):
            return private.inductor(graph, inputs, _improve)

    return compile_graph


def _is_short(graph: fx.GraphModule) -> bool:
    """A few ops apart from views, on at most one layer's weight.

    Our own layers, which are graphs within it, and DTensors are for the compiler.
    """
    values = {node: node.meta.get("example_value") for node in graph.graph.nodes}
    if next(graph.children(), None) is not None or found(list(values.values()), DTensor):
        return False
    matrices = [x for x in values.values() if isinstance(x, torch.nn.Parameter) and x.ndim > 1]
    made = [x for node, x in values.items() if node.op.startswith("call_") and isinstance(x, torch.Tensor)]
    return len(matrices) <= 1 and sum(private.base_of(x) is None for x in made) <= _FEW_OPS


def _improve(graph: fx.Graph) -> None:
    _keep_gradients_wide(graph)
    _join_gradients_in_place(graph)


def _join_gradients_in_place(graph: fx.Graph) -> None:
    """For `side_by_side`. Inductor's own choice is one kernel with masks, which reads shared inputs once a part."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        readers = {reader.target for flat in node.users for reader in flat.users}
        is_plain = node.args[1:] == (1,) and len({part.meta["val"].dtype for part in node.all_input_nodes}) == 1
        if is_plain and readers == {torch.ops.prims.inductor_force_stride_order.default}:
            node.target = private.concatenate_in_place


def _keep_gradients_wide(graph: fx.Graph) -> None:
    """The tracer rounds each weight's gradient to the weight's dtype. Autograd does that itself, if it is wanted."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        if result.target is torch.ops.prims.convert_element_type.default and len(result.users) == 1:
            source = wide = result.all_input_nodes[0]
            while source.target in (operator.getitem, torch.ops.aten.split_with_sizes.default):
                source = source.all_input_nodes[0]
            # Only in a backward pass do our ops get a last argument, which says what they must come after.
            if getattr(source.target, "namespace", None) == "shardmesh" and isinstance(source.args[-1], fx.Node):
                output.replace_input_with(result, wide)
                graph.erase_node(result)
