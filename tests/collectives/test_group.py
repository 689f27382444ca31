"""Every collective, on every back end, against the same arithmetic in one process."""

import copy
import functools
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from shardmesh.collectives import observe
from shardmesh.collectives.backends.reductions import ALLOWED, OPS
from tests.harness import on_ranks, seeded

ALL = ("gloo", "mpi", "nccl")
SIZES = pytest.mark.parametrize("sizes", [None, (3, 1, 2, 2), (2, 0, 1, 0), (0, 0, 0, 0)], ids=str)
WAITS = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str)


def each(group, *shape, dtype=torch.float32):
    """What every rank holds."""
    return [seeded(*shape, seed=rank, dtype=dtype) for rank in range(group.size)]


def reduced(tensors, op):
    dtype = tensors[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    stack = torch.stack([tensor.to(wide) for tensor in tensors])
    reduce = {"sum": torch.sum, "avg": torch.mean, "min": torch.amin, "max": torch.amax, "product": torch.prod}[op]
    return reduce(stack, 0).to(dtype)


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def assert_replicated(group, tensor):
    copies = torch.empty(group.size, tensor.nbytes, dtype=torch.uint8)
    group.all_gather(copies, bits(tensor))
    assert (copies == bits(tensor)).all()


@WAITS
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (70_001,)], ids=str)
@on_ranks(4, backends=ALL)
def test_all_reduce_gives_every_rank_the_same_bits(group, shape, async_op):
    for op in OPS:
        held = each(group, shape)
        mine = held[group.rank].clone()
        group.all_reduce(mine, op, async_op=async_op).wait()
        assert_close(mine, reduced(held, op))
        assert_replicated(group, mine)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@on_ranks(4, backends=ALL)
def test_every_dtype_with_arithmetic_is_reduced(group):
    for dtype, op in sorted(ALLOWED, key=str):
        # Small powers of two, so that narrow types are exact whatever the order.
        held = [(2.0 ** (x % 2)).to(dtype) for x in each(group, 8, dtype=torch.int64)]
        if dtype == torch.bool:
            held = each(group, 8, dtype=dtype)
        want, mine, part = reduced(held, op), held[group.rank].clone(), torch.empty(2, dtype=dtype)
        group.reduce_scatter(part, mine, op)
        group.all_reduce(mine, op)
        assert torch.equal(bits(mine), bits(want)), (dtype, op)
        assert torch.equal(bits(part), bits(want).chunk(4)[group.rank]), (dtype, op)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@on_ranks(4, backends=ALL)
def test_every_dtype_is_moved(group):
    for dtype in DTYPES:
        held = [x.view(dtype) for x in each(group, 4 * dtype.itemsize, dtype=torch.uint8)]
        mine, whole, swapped = held[group.rank], torch.empty(16, dtype=dtype), torch.empty(4, dtype=dtype)
        group.all_gather(whole, mine)
        group.all_to_all(swapped, mine)
        group.broadcast(copied := bits(mine).clone().view(dtype), root=2)
        assert torch.equal(bits(whole), torch.cat([bits(x) for x in held])), dtype
        assert torch.equal(bits(swapped), torch.cat([bits(x).chunk(4)[group.rank] for x in held])), dtype
        assert torch.equal(bits(copied), bits(held[2])), dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [4, 100_000])
@on_ranks(4, backends=("gloo", "mpi"))
def test_narrow_floats_are_rounded_once_on_cpu(group, dtype, count):
    # Added one at a time in the narrow type, each 1 would be lost.
    large = 2 / torch.finfo(dtype).eps
    mine, part = torch.full((count,), [large, 1, 1, 0][group.rank], dtype=dtype), torch.empty(count // 4, dtype=dtype)
    group.reduce_scatter(part, mine)
    group.all_reduce(mine)
    assert mine.unique().tolist() == part.unique().tolist() == [large + 2]


@on_ranks(4, backends=ALL)
def test_extremes_keep_nan_and_the_order_of_unsigned_integers(group):
    for op in ("min", "max"):
        x = torch.tensor([float("nan") if group.rank == 2 else 1.0])
        group.all_reduce(x, op)
        assert x.isnan().all()
        values = [1, 2**63 + 5, 7, 2**64 - 1]
        group.all_reduce(y := torch.tensor([values[group.rank]], dtype=torch.uint64), op)
        assert y.tolist() == [min(values) if op == "min" else max(values)]


@WAITS
@SIZES
@on_ranks(4, backends=ALL)
def test_gathering_and_scattering(group, sizes, async_op):
    rows = list(sizes or [2] * 4)
    whole = seeded(sum(rows), 3)
    mine = whole.split(rows)[group.rank].clone()
    group.all_gather(out := torch.empty_like(whole), mine, sizes, async_op).wait()
    assert torch.equal(out, whole)
    out = torch.empty_like(whole) if group.rank == 1 else None
    group.gather(out, mine, 1, sizes, async_op).wait()
    assert out is None or torch.equal(out, whole)
    group.scatter(out := torch.empty_like(mine), whole if group.rank == 3 else None, 3, sizes, async_op).wait()
    assert torch.equal(out, mine)
    held = each(group, sum(rows), 3)
    for op in OPS:
        group.reduce_scatter(out, held[group.rank], op, sizes, async_op).wait()
        assert_close(out, reduced(held, op).split(rows)[group.rank])


@WAITS
@on_ranks(4, backends=ALL)
def test_uneven_all_to_all(group, async_op):
    rows = [[(source + 2 * target) % 3 for target in range(4)] for source in range(4)]
    held = [seeded(sum(sent), 2, seed=source) for source, sent in enumerate(rows)]
    want = torch.cat([x.split(sent)[group.rank] for x, sent in zip(held, rows, strict=True)])
    received = [sent[group.rank] for sent in rows]
    group.all_to_all(out := torch.empty_like(want), held[group.rank], received, rows[group.rank], async_op).wait()
    assert torch.equal(out, want)


@WAITS
@pytest.mark.parametrize("in_place", [False, True])
@on_ranks(4, backends=ALL)
def test_many_tensors_move_as_one_collective(group, in_place, async_op):
    kinds = [((8, 3), torch.float32), ((4,), torch.int16), ((0, 2), torch.float32), ((12,), torch.float64)]
    held = [each(group, shape, dtype=dtype) for shape, dtype in kinds]
    wholes = [tensors[group.rank].clone() for tensors in held]
    parts = [whole.tensor_split(4)[group.rank] for whole in wholes]
    parts = parts if in_place else [torch.empty_like(part) for part in parts]
    seen = []
    with observe(seen.append):
        group.reduce_scatter_many(parts, wholes, "sum", async_op).wait()
        group.all_gather_many(wholes, parts, async_op).wait()
    assert_close(wholes, [reduced(tensors, "sum") for tensors in held])
    assert seen == [("reduce_scatter", group, 200), ("all_gather", group, 200)]


@on_ranks(4, backends=ALL)
def test_handles_may_be_waited_for_in_any_order(group):
    tensors = [torch.full((count,), float(group.rank + count)) for count in (3, 3, 50_000, 7)]
    works = [group.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in works[:: 1 if group.rank % 2 else -1]:
        work.wait()
    assert [tensor.unique().tolist() for tensor in tensors] == [[6 + 4 * len(tensor)] for tensor in tensors]


@on_ranks(4, backends=ALL)
def test_two_members_talk_without_the_others(group):
    if group.rank == 3:
        group.send(seeded(5), 1)
    elif group.rank == 1:
        group.recv(out := torch.empty(5), 3)
        assert torch.equal(out, seeded(5))


@on_ranks(4, backends=ALL)
def test_subgroups_follow_the_order_of_their_ranks(group):
    some = group.subgroup([3, 0, 2])
    assert some is group.subgroup((3, 0, 2)) is pickle.loads(pickle.dumps(some)) is copy.deepcopy(some)
    if group.rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            some.barrier()
        return
    some.all_gather(out := torch.empty(3), torch.tensor([float(group.rank)]))
    assert out.tolist() == [3, 0, 2]
    assert some.exchange({"rank": group.rank}) == [{"rank": 3}, {"rank": 0}, {"rank": 2}]


@on_ranks(2, backends=("gloo",))
def test_exchange_takes_large_values_and_runs_beside_training_on_a_channel(group):
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(group.channel("beside").exchange, "é\n" * (1_200_000 * group.rank))
        for step in range(20):
            assert group.exchange([step, group.rank]) == [[step, 0], [step, 1]]
        assert [len(text) for text in beside.result()] == [0, 2_400_000]


@on_ranks(4, backends=("mpi",))
def test_mpi_cuts_messages_that_are_too_long_for_its_counts(group, monkeypatch):
    monkeypatch.setattr("shardmesh.collectives.backends.mpi.MAX_MESSAGE_BYTES", 10)
    group.all_gather(out := torch.empty(4, 7), each(group, 7)[group.rank])
    assert torch.equal(out, torch.stack(each(group, 7)))


@on_ranks(5, backends=("gloo",))
def test_a_large_broadcast_is_passed_on_by_the_other_ranks(group):
    group.broadcast(x := seeded(30_001, seed=group.rank), root=3)
    assert torch.equal(x, seeded(30_001, seed=3))


@on_ranks(4, backends=ALL)
def test_a_group_of_one_copies(group):
    alone, x, seen = group.subgroup([group.rank]), seeded(3, 2), []
    with observe(seen.append):
        for call in (alone.all_gather, alone.reduce_scatter, alone.all_to_all, alone.scatter, alone.gather):
            call(out := torch.empty(3, 2), x)
            assert torch.equal(out, x)
        alone.all_reduce(out, "avg")
        alone.barrier()
    assert torch.equal(out, x)
    assert not seen


@on_ranks(4, backends=("gloo", "mpi"))
def test_barrier_holds_everyone_until_the_last_arrives(group, tmp_path):
    for turn in range(group.size):
        if group.rank == turn:
            (tmp_path / str(turn)).touch()
        group.barrier()
        assert (tmp_path / str(turn)).exists()


@on_ranks(2)
def test_bad_arguments_raise_before_anything_is_sent(group):
    x, partial = torch.zeros(4, 2), functools.partial
    for call, message in [
        (partial(group.all_reduce, x.t()), "contiguous"),
        (partial(group.all_reduce, x, "mean"), "one of 'sum'"),
        (partial(group.all_reduce, x.long(), "avg"), "not defined for torch.int64"),
        (partial(group.all_reduce, x.cfloat().conj()), "conjugated"),
        (partial(group.all_reduce, [1.0]), "not a list"),
        (partial(group.all_gather, torch.zeros(7, 2), x), r"1/2 of its elements"),
        (partial(group.all_gather, torch.zeros(8, 2).double(), x), "one dtype"),
        (partial(group.all_gather, torch.zeros(8, 2), x, [4, 3]), "add up to 7"),
        (partial(group.reduce_scatter, x, x, sizes=[4]), "each of 2 ranks"),
        (partial(group.all_to_all, x, x), "in place"),
        (partial(group.all_to_all, torch.zeros(3), torch.zeros(3)), "cut evenly"),
        (partial(group.broadcast, x, 2), "root=2"),
        (partial(group.send, x, group.rank), "itself"),
        (partial(group.subgroup, [0, 0]), "distinct"),
        (partial(group.all_gather_many, [x], []), "as many outputs"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    group.all_reduce(one := torch.ones(1))
    assert one.item() == 2


@on_ranks(4, backends=ALL)
def test_sends_and_receives_in_one_call_progress_together(group):
    after, before = (group.rank + 1) % 4, (group.rank - 1) % 4
    sends = [(seeded(1 << 18, seed=group.rank), after), (seeded(3, seed=group.rank), before), (seeded(2), after)]
    outs = [torch.empty(1 << 18), torch.empty(3), torch.empty(2)]
    for _ in range(2):
        group.send_recv(sends, list(zip(outs, (before, after, before), strict=True)))
        assert_close(outs, [seeded(1 << 18, seed=before), seeded(3, seed=after), seeded(2)])
        outs = [torch.zeros_like(out) for out in outs]


@on_ranks(4, backends=ALL)
def test_a_receive_can_be_polled(group):
    for _ in range(2):  # While the link connects, and afterwards.
        out, sent = torch.zeros(5), seeded(5)
        work = group.recv(out, 0, async_op=True) if group.rank == 1 else None
        assert work is None or not work.is_completed()
        group.barrier()
        work = group.send(sent, 1, async_op=True) if group.rank == 0 else work
        while work is not None and not work.is_completed():
            time.sleep(0.001)
        assert out.equal(sent) == (group.rank == 1)
