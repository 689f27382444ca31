import pytest
import torch
from torch.utils._pytree import tree_leaves

from shardmesh.parallel.analysis.shapes import infer, meta_result

aten = torch.ops.aten


def forms(result):
    return [(x.shape, x.stride(), x.dtype) for x in tree_leaves(result)]


def test_a_known_result_is_a_new_tensor_of_the_kernels_form():
    x, flags = torch.empty(3, 4, device="meta"), torch.empty(3, 4, dtype=torch.bool, device="meta")
    calls = [(aten.add.Tensor, (flags, number)) for number in (1, 1.0, True)]
    calls += [(aten.sin.default, (each,)) for each in (x, x.t(), x.t().contiguous(), x.half())]
    calls += [(aten.max.dim, (x, dim)) for dim in (0, 1)] + [(aten.unsafe_split.Tensor, (x, 2))]
    for op, args in calls:
        first, second = meta_result(op, args, {}), meta_result(op, args, {})
        assert forms(first) == forms(second) == forms(op(*args))
        assert tree_leaves(first)[0] is not tree_leaves(second)[0]


def test_a_sparse_result_stays_sparse():
    places, values = torch.empty(1, 2, dtype=torch.long, device="meta"), torch.empty(2, device="meta")
    op, options = (
        aten._sparse_coo_tensor_with_dims_and_tensors.default,
        {"layout": torch.sparse_coo, "device": values.device},
    )
    assert meta_result(op, (1, 0, [5], places, values), options).is_sparse


def test_views_writes_and_errors_are_the_kernels_own_each_time():
    x = torch.empty(3, 4, device="meta")
    for _ in range(2):
        assert meta_result(aten.t.default, (x,), {})._base is x
        assert meta_result(aten.sin_.default, (x,), {}) is x
        with pytest.raises(RuntimeError, match="same reduction dim"):
            meta_result(aten.mm.default, (x, x), {})


def test_a_custom_op_is_asked_each_time_and_may_take_a_dict_and_answer_on_the_cpu():
    library, widths = torch.library.Library("test_shapes", "DEF"), iter(range(4))
    library.define("sizes(Tensor x, Dict(str, float) options) -> Tensor")
    library.impl("sizes", lambda x, options: torch.ones(next(widths), device="cpu"), "Meta")
    op, args = torch.ops.test_shapes.sizes.default, (torch.empty(3, device="meta"), {"scale": 2.0})
    assert [meta_result(op, args, {}).tolist() for _ in range(2)] == [[], [1]]
    assert [infer(op, args, {}).result.shape for _ in range(2)] == [(2,), (3,)]
