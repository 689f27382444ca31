"""`estimate` follows attention over split positions."""

import pytest
import torch

from shardmesh.parallel import estimate, forward_backward, parallelize
from tests.parallel.context.support import causal


def ranks_of(length, document=None, ranks=(0,), **options):
    def setup(mesh):
        with torch.device("meta"):
            model = causal("llama", intermediate_size=1024)
        parallelize(model, mesh, args=(torch.zeros(2, 8, dtype=torch.long),), **options)
        model.to_empty(device=mesh.device)
        batch = dict.fromkeys(["input_ids", "labels"], torch.zeros(1, length, dtype=torch.long))
        batch |= {"position_ids": torch.arange(length)[None] % document} if document else {}
        return model, lambda: forward_backward(model, batch)

    return estimate(setup, {"cp": 4}, ranks=ranks, steps=1)


def test_the_ring_is_balanced_and_short_documents_cost_little():
    first, last = ranks_of(1 << 16, ranks=[0, 3], attention="ring")
    (by_heads,), (packed,) = ranks_of(1 << 16, attention="all_to_all"), ranks_of(1 << 16, document=1 << 12)
    assert [last.flops, by_heads.flops] == pytest.approx([first.flops] * 2, rel=1e-3)
    assert packed.flops < first.flops / 4


def test_memory_follows_the_length_and_slices_save_it():
    (short,), (long,) = (ranks_of(length, 1 << 12, recompute="full") for length in (1 << 15, 1 << 16))
    (sliced,) = ranks_of(1 << 16, 1 << 12, recompute="full", slice_positions=1 << 11)
    assert long.peak < 2 * short.peak
    assert sliced.peak < long.peak / 3
