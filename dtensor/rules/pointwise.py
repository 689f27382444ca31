"""Ops that work on each element by itself. Torch tags most of them; their in-place and `out=` forms follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.propagation.notation import Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten
from shardmesh.dtensor.torch_private import Op, running_node_name

# The inputs in which an op is linear, so that a pending sum may pass.
_LINEAR: dict[str, list[Any]] = {
    **{name: [(0, 1)] for name in ("add", "sub", "rsub", "copy")},
    **{name: [0] for name in ("neg", "div", "clone", "zero", "_to_copy", "conj_physical", "_conj_physical")},
    "mul": [0, 1],
    "where": [(1, 2)],
}

_UNTAGGED = aten_ops("""
    _to_copy copy fill zero complex polar floor_divide _add_relu _prelu_kernel _prelu_kernel_backward masked_fill
    _masked_scale _conj_physical conj_physical logical_and logical_or logical_xor logical_not hardswish heaviside
    celu elu gelu hardshrink hardsigmoid hardtanh leaky_relu mish silu softplus softshrink threshold isneginf isposinf
    elu_backward gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward log_sigmoid_backward mish_backward silu_backward softplus_backward softshrink_backward
    threshold_backward rrelu_with_noise_backward _standard_gamma_grad _dirichlet_grad rsub
    __lshift__ __rshift__ fake_quantize_per_tensor_affine_cachemask
""")


def pointwise_rule(name: str, inputs: int, outputs: int = 1) -> Rule:
    text = terms(["*d"] * inputs, ["*d"] * outputs)
    return factors(text, linear=_LINEAR.get(name, ()), copies=name in ("clone", "copy", "_to_copy"))


@rule(*_UNTAGGED)
def pointwise(*, op: Op, inputs: int, rounding_mode: str | None = None) -> Answer:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return None
    name = "" if rounding_mode else op.overloadpacket.__name__.removesuffix("_")
    return pointwise_rule(name, inputs, len(op._schema.returns))


def divide_expanded(x: Tensor, number: Any) -> Tensor:
    """A mean's gradient is expanded and then divided, which would make the whole tensor on every rank."""
    if not running_node_name().startswith("MeanBackward"):
        return aten.div.Tensor(x, number)
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return aten.div.Tensor(once, number).expand(x.shape)


@rule(aten.log_sigmoid_forward)
def log_sigmoid() -> Rule:
    def local(piece: Piece) -> tuple[Tensor, Tensor]:
        out, buffer = piece.call()
        return out, out if out.is_cuda else buffer  # CUDA leaves the buffer empty, and never reads it.

    return factors("*d -> *d, *d", local=local)


@rule(aten.equal)
def equal() -> Answer:
    return lambda a, b: a.shape == b.shape and bool((a == b).all())


@rule(aten.allclose)
def allclose() -> Answer:
    return lambda a, b, rtol, atol, equal_nan: bool(torch.isclose(a, b, rtol, atol, equal_nan).all())


@rule(aten.is_same_size)
def is_same_size() -> Answer:
    return lambda a, b: a.shape == b.shape


@rule(*aten_ops("_local_scalar_dense _assert_async _linalg_check_errors"))
def read_on_the_host() -> Rule:
    return factors("? -> ?")


@rule(*aten_ops("_assert_tensor_metadata is_pinned record_stream"))
def about_the_local_tensor(*, op: Op) -> Answer:
    if op.overloadpacket is aten._assert_tensor_metadata:
        return lambda: None
    return factors("? -> ?", unread=[0])


@rule(aten._pin_memory)
def pin_memory() -> Rule:
    return pointwise_rule("clone", 1)


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar)
def look_up() -> Rule:
    return factors("*d, ? -> *d")
