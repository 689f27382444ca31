"""The tables, the moves of rows and the activation, which are kernels of their own on a GPU, beside plain code."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardmesh.parallel.expert.compute.swiglu import swiglu
from shardmesh.parallel.expert.travel import tables
from shardmesh.parallel.expert.travel.moves import collect, spread
from shardmesh.parallel.expert.travel.table_shape import IS_INVALID, MOST_SLICES, Shape

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=no_gpu)])


def sent_by_one_rank(shape, tokens, chosen, length, device):
    """Some choices are none, and some tokens choose one expert twice."""
    choices, weights = torch.randint(-1, shape.experts + 1, (tokens, chosen)), torch.rand(tokens, chosen)
    table = torch.empty(shape.ranks, shape.line, dtype=torch.long, device=device)
    notes = torch.empty(tokens * min(chosen, shape.ranks), 2 * chosen, device=device)
    tables.count(choices.to(device), length, torch.tensor([7, 2**40], device=device), shape, table)
    places = tables.place(choices.to(device), weights.to(device), length, shape, table, notes).tolist()

    assert table[:, :2].tolist() == [[7, 2**40]] * shape.ranks
    entries, lines, row, by_destination = shape.entries(table).tolist(), choices.tolist(), 0, {}
    for at, rank in itertools.product(range(MOST_SLICES), range(shape.ranks)):
        own, first, counts = range(shape.experts)[rank * shape.most :][: shape.most], row, [0] * shape.most
        wanted = []
        for token in range(tokens)[at * length :][:length]:
            among = [own.index(each) if each in own else -1 for each in lines[token]]
            assert places[token][rank] == (row if max(among) >= 0 else -1)
            if max(among) >= 0:
                counts = [count + among.count(place) for place, count in enumerate(counts)]
                wanted.append(among + weights[token].tolist())
                row += 1
        assert entries[rank][at] == [row - first, 0, *counts]
        assert notes[first:row].tolist() == wanted
        by_destination[at, rank] = notes[first:row]
    return table, by_destination


@pytest.mark.parametrize(
    ("ranks", "experts", "chosen", "tokens", "length"),
    [(4, 6, 2, 9, 4), (3, 7, 3, 40, 3), (1, 1, 1, 1, 1), (2, 80, 10, 30, 30), (3, 12, 8, 2500, 1300)],
)
def test_rows_reach_their_experts_in_order(device, ranks, experts, chosen, tokens, length):
    torch.manual_seed(0)
    shape = Shape(ranks, experts, -(-experts // ranks), 2)
    senders = [sent_by_one_rank(shape, tokens * (rank != 1), chosen, length, device) for rank in range(ranks)]
    for rank, at in itertools.product(range(ranks), range(3)):
        table = torch.stack([sent[rank] for sent, _ in senders])
        notes = torch.cat([notes[at, rank] for _, notes in senders])
        own, lines = len(range(experts)[rank * shape.most :][: shape.most]), notes.tolist()
        pairs = sorted((line[k], row, k) for row, line in enumerate(lines) for k in range(chosen) if line[k] >= 0)
        places, weights, ends = tables.sort(notes, chosen, at, own, len(pairs), shape, table)
        wanted = [[-1] * chosen for _ in lines]
        for place, (_, row, k) in enumerate(pairs):
            wanted[row][k] = place
        assert places.tolist() == wanted
        assert weights.tolist() == [lines[row][chosen + k] for _, row, k in pairs]
        assert ends.tolist() == [sum(pair[0] <= expert for pair in pairs) for expert in range(own)]


@pytest.mark.parametrize("choice", [-2, 7])
def test_a_choice_out_of_range_is_told_to_every_rank(device, choice):
    shape = Shape(2, 6, 3, 1)
    table = torch.empty(2, shape.line, dtype=torch.long, device=device)
    tables.count(torch.tensor([[0], [1], [choice]], device=device), 2, table.new_zeros(1), shape, table)
    assert shape.entries(table)[..., IS_INVALID].nonzero().tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize("width", [1, 24, 1500])
def test_collecting_is_the_gradient_of_spreading(device, width):
    torch.manual_seed(0)
    places = (torch.randperm(21, device=device).int() - 6).clamp(min=-1).view(7, 3)
    matrix = (places[..., None] == torch.arange(15, device=device)).sum(1).double()
    short, long = (torch.randn(rows, width, device=device).double() for rows in (7, 15))
    assert_close(spread(short, places, 15, 1 / 3), matrix.t() @ short / 3, rtol=1e-12, atol=1e-12)
    assert_close(collect(long, places, scale=3.0), matrix @ long * 3, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (7, 300), (0, 8)])
def test_swiglu_and_its_gradients(device, dtype, rows, width):
    torch.manual_seed(0)
    hidden = (torch.randn(rows, 2 * width, device=device) * 3).to(dtype).requires_grad_()
    weights, grad = torch.rand(rows, device=device).requires_grad_(), torch.randn(rows, width, device=device).to(dtype)
    gate, up = hidden.double().chunk(2, 1)
    got, want = swiglu(hidden, weights), (F.silu(gate) * up * weights[:, None]).to(dtype)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y, (hidden, weights), grad) for y in (got, want)))


def test_a_kernel_is_not_reused_for_other_dtypes_or_alignments(device):
    places = torch.tensor([[1], [0]], dtype=torch.int32, device=device)
    for dtype, offset in itertools.product([torch.float32, torch.bfloat16], [0, 1, 0]):
        x = torch.arange(130, dtype=dtype, device=device)[offset:][:128].view(2, 64)
        assert torch.equal(spread(x, places, 2), x.flip(0))
