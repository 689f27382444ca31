"""Ops that treat each image or matrix of a batch by itself: pooling, padding, resampling and linear algebra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import aten_ops, rule

_SPATIAL = """
    avg_pool{n}d _adaptive_avg_pool{n}d adaptive_max_pool{n}d max_pool{n}d_with_indices max_unpool{n}d
    fractional_max_pool{n}d reflection_pad{n}d replication_pad{n}d upsample_nearest{n}d _upsample_nearest_exact{n}d
"""
# The ops whose first input ends in this many dims of one item.
_BY_ITEM_DIMS = {
    1: _SPATIAL.format(n=1) + "upsample_linear1d",
    2: _SPATIAL.format(n=2)
    + """upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im
    linalg_cholesky_ex cholesky cholesky_inverse linalg_inv_ex _linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex
    linalg_matrix_exp linalg_householder_product linalg_ldl_factor_ex""",
    3: _SPATIAL.format(n=3) + "upsample_trilinear3d pixel_shuffle pixel_unshuffle im2col grid_sampler_2d",
    4: "grid_sampler_3d",
}


def _batch(x: Meta, item_dims: int, inputs: int, outputs: int, **options: Any) -> Rule:
    batch = x.names()[: max(x.ndim - item_dims, 0)]
    term = [*batch, "*_"]
    return factors(terms([term] * inputs, [term] * outputs), nonempty=" ".join(batch), **options)


def _register(item_dims: int, names: list[str]) -> None:
    @rule(*aten_ops(" ".join(f"{name}.default {name}_backward.default" for name in names)))
    def each_item(x: Meta, *, inputs: int, results: list[Tensor], input_size: Sequence[int] | None = None) -> Rule:
        def local(piece: Piece) -> Tensor:
            return piece.call(input_size=piece.shape())

        return _batch(x, item_dims, inputs, len(results), local=None if input_size is None else local)


for _item_dims, _names in _BY_ITEM_DIMS.items():
    _register(_item_dims, _names.split())


@rule(*aten_ops("channel_shuffle cudnn_grid_sampler cudnn_grid_sampler_backward"))
def each_sample(x: Meta, *, inputs: int, results: list[Tensor]) -> Rule:
    return _batch(x, x.ndim - 1, inputs, len(results))


@rule(*aten_ops("linalg_qr _linalg_svd _linalg_eigh"))
def factorization(x: Meta, *, results: list[Tensor]) -> Rule:
    batch = [*x.names()[:-2], "*_"]
    # A factor that was not asked for comes back as an empty vector.
    outputs = ["?" if result.shape == (0,) else batch for result in results]
    return factors(terms([batch], outputs), nonempty=" ".join(batch[:-1]))


@rule(*aten_ops("linalg_solve_triangular _cdist_forward"))
def pairs_of_matrices() -> Rule:
    return factors("*batch _ _, *batch _ _ -> *batch _ _", nonempty="batch")
