"""The differentiable collectives: values and gradients against one process that holds every rank's tensor."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from shardmesh.collectives import functional as fn
from shardmesh.collectives import observe
from tests.harness import long, on_ranks, seeded

UNEVEN = [3, 0, 1, 2]
ROWS = [[(source + 2 * target) % 3 for target in range(4)] for source in range(4)]

# For each case: rank r's shape, the collective, and rank r's result given every rank's tensor.
CASES = {
    "all_reduce": (lambda r: (3, 2), lambda x, g: fn.all_reduce(x, g), lambda xs, r: sum(xs)),
    "avg": (lambda r: (), lambda x, g: fn.all_reduce(x, g, "avg"), lambda xs, r: sum(xs) / 4),
    "max": (lambda r: (5,), lambda x, g: fn.all_reduce(x, g, "max"), lambda xs, r: torch.stack(xs).amax(0)),
    "gather": (lambda r: (2, 3), lambda x, g: fn.all_gather(x, g), lambda xs, r: torch.cat(xs)),
    "gather_last": (lambda r: (2, 3), lambda x, g: fn.all_gather(x, g, -1), lambda xs, r: torch.cat(xs, 1)),
    "gather_after_one": (lambda r: (1, 2, 3), lambda x, g: fn.all_gather(x, g, 1), lambda xs, r: torch.cat(xs, 1)),
    "gather_strided": (lambda r: (2, 3), lambda x, g: fn.all_gather(x.t(), g), lambda xs, r: torch.cat(xs, 1).t()),
    "gather_uneven": (
        lambda r: (2, UNEVEN[r]),
        lambda x, g: fn.all_gather(x, g, 1, UNEVEN),
        lambda xs, r: torch.cat(xs, 1),
    ),
    "scatter": (lambda r: (3, 8), lambda x, g: fn.reduce_scatter(x, g, 1), lambda xs, r: sum(xs).chunk(4, 1)[r]),
    "scatter_uneven_avg": (
        lambda r: (6, 2),
        lambda x, g: fn.reduce_scatter(x, g, 0, UNEVEN, "avg"),
        lambda xs, r: sum(xs).split(UNEVEN)[r] / 4,
    ),
    "scatter_product": (
        lambda r: (4,),
        lambda x, g: fn.reduce_scatter(x, g, op="product"),
        lambda xs, r: torch.stack(xs).prod(0).chunk(4)[r],
    ),
    "all_to_all": (
        lambda r: (sum(ROWS[r]), 2),
        lambda x, g: fn.all_to_all(x, g, [sent[g.rank] for sent in ROWS], ROWS[g.rank]),
        lambda xs, r: torch.cat([x.split(sent)[r] for x, sent in zip(xs, ROWS, strict=True)]),
    ),
    "broadcast": (lambda r: (3,), lambda x, g: fn.broadcast(x, g, 2), lambda xs, r: xs[2] + 0 * sum(xs)),
}


def check(group, case, transform=lambda f: f):
    shape, collective, reference = CASES[case]
    held = [seeded(shape(rank), seed=rank).requires_grad_() for rank in range(4)]
    wanted = [reference(held, rank) for rank in range(4)]
    weights = [seeded(want.shape, seed=10 + rank) for rank, want in enumerate(wanted)]
    torch.autograd.backward(wanted, weights)
    x = held[group.rank].detach().requires_grad_()
    got = transform(collective)(x, group)
    assert got.is_contiguous()
    assert_close(got, wanted[group.rank])
    got.backward(weights[group.rank])
    assert_close(x.grad, held[group.rank].grad)


@pytest.mark.parametrize("case", CASES)
@on_ranks(4, backends=("gloo", "mpi", "nccl"))
def test_values_and_gradients(group, case):
    check(group, case)


@pytest.mark.parametrize(
    "with_a_default_device", [["gather_uneven", "scatter_uneven_avg"], long(list(CASES))], ids=["some", "all"]
)
@on_ranks(4)
def test_values_and_gradients_when_compiled(group, with_a_default_device):
    """Under one, the compiler also has to trace the Tensor methods that are written in Python."""
    torch.compiler.reset()
    for case in CASES:
        with torch.get_default_device() if case in with_a_default_device else contextlib.nullcontext():
            check(group, case, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


@on_ranks(4)
def test_results_can_be_changed_in_place(group):
    for case, (shape, collective, reference) in CASES.items():
        held = [seeded(shape(rank), seed=rank) for rank in range(4)]
        x = held[group.rank].clone().requires_grad_()
        assert_close(collective(x, group).add_(1), reference(held, group.rank) + 1)
        assert torch.equal(x, held[group.rank])
        if case != "max":  # Its gradient needs its result, as that of `amax` does.
            check(group, case, lambda f: lambda *args: f(*args).mul_(2) / 2)


@on_ranks(4)
def test_meta_tensors_get_the_shape_and_send_nothing(group):
    for shape, collective, reference in CASES.values():
        held, seen = [torch.empty(shape(rank), device="meta") for rank in range(4)], []
        with observe(seen.append):
            assert collective(held[group.rank], group).shape == reference(held, group.rank).shape
        assert not seen


@on_ranks(2)
def test_inductor_does_not_reuse_buffers_that_are_in_flight(group):
    def program(x):
        first, second = fn.all_gather(x * 2, group, 1), fn.all_reduce(x + 1, group)
        return fn.reduce_scatter(first, group, 1) * (second + x.cos()) + fn.all_reduce(x[0, :1] * 3, group)

    compiled, seen = torch.compile(program, fullgraph=True, dynamic=True), []
    for rows in (3, 5):
        x = seeded(rows, 4, seed=group.rank)
        with observe(seen.append):
            got = compiled(x)
        assert_close(got, program(x))
    assert sorted(record.kind for record in seen) == sorted(
        ["all_gather", "all_reduce", "all_reduce", "reduce_scatter"] * 2
    )


def gradients_of_racing_branches(group, device):
    """If a thread for the GPU took part, rank 0 would reduce `a`'s gradient first and rank 1 `b`'s, and mix the two."""
    a, b = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    first = fn.all_reduce(a, group) * (group.rank + 1)
    second = fn.all_reduce(b, group) * (group.rank + 1) * 10
    second_on_host = second.cpu()
    first_on_host = first.cpu()
    (first if group.rank else second_on_host).register_hook(lambda _: time.sleep(0.5))
    (first_on_host.sum() + second_on_host.sum()).backward()
    return a.grad.tolist(), b.grad.tolist()


@on_ranks(2)
def test_timing_does_not_reorder_the_collectives_of_a_backward_pass(group):
    device = torch.get_default_device()
    assert gradients_of_racing_branches(group, device) == ([3] * 3, [30] * 3)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(gradients_of_racing_branches, group, device).result() == ([3] * 3, [30] * 3)
    with torch.inference_mode(False):  # It turns multithreading on.
        assert gradients_of_racing_branches(group, device) == ([3] * 3, [30] * 3)


@on_ranks(2, backends=["nccl"])
def test_a_backward_pass_warns_if_it_communicates_with_multithreading_on(group):
    x = torch.ones(3, requires_grad=True)
    loss = fn.all_reduce(x, group).sum()
    with torch.autograd.set_multithreading_enabled(True), pytest.warns(RuntimeWarning, match="multithreading on"):
        loss.backward()
    assert x.grad.tolist() == [2] * 3
