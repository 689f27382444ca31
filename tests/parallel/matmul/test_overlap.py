import pytest

from shardmesh.parallel import forward_backward
from tests.harness import on_mesh
from tests.parallel.matmul.support import Decoder, as_if_large
from tests.parallel.training.support import (
    accumulate,
    assert_same_backward,
    assert_same_gradients,
    pair,
    text,
)


@pytest.mark.parametrize("recompute", ["none", "selective"])
@on_mesh(dp=2, tp=2)
@as_if_large()
def test_sliced_layers_give_one_devices_gradients_for_any_batch(mesh, recompute):
    model, reference = pair(mesh, Decoder(bias=True), recompute=recompute)
    for rows, length in ((2, 16), (6, 12), (4, 7), (1, 8)):
        assert_same_backward(model, reference, lambda model: model(**text(rows, length)))  # noqa: B023
    model.zero_grad(), reference.zero_grad()
    forward_backward(model, text(4, 16), text(4, 10, seed=1))
    accumulate(reference, [text(4, 16), text(4, 10, seed=1)])
    assert_same_gradients(model, reference)
