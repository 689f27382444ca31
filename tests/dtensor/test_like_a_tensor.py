"""What torch offers around ops behaves on a DTensor as on a plain tensor."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.collectives import observe
from shardmesh.dtensor import DTensor, LayoutError, Partial, Replicate, Shard, local_map
from tests.dtensor.oracle import assert_matches_one_device, collectives, layouts, place, whole
from tests.harness import on_mesh, seeded


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * 3 * x**2 * scale, (grad * x**3).sum(0)


def hooked(x, scale):
    y = x * scale
    y.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
    return y.sum(0).sin()


def plain_written_between_uses(x, scale):
    scale = scale * 2
    first = x + scale
    return first * (x * scale.add_(1))


def plain_written_with_sharded(x, scale):
    total = scale * 2
    total += x.sum(0)
    return total * x


def under_autocast(x, scale):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x.round(), scale.round().expand(2, -1)).detach()


PROGRAMS = [
    Cube.apply,
    hooked,
    plain_written_between_uses,
    plain_written_with_sharded,
    under_autocast,
    lambda x, scale: checkpoint(lambda x: F.dropout(x.softmax(0) * scale), x, use_reentrant=False),
    lambda x, scale: x[x.detach() > 0].sum() * scale,
    lambda x, scale: x @ scale + scale @ x.T,
    lambda x, scale: torch.einsum("ij,j,kj->ik", x, scale, x),
    lambda x, scale: x.clone().t_().unsqueeze_(0) * scale[:, None],
    lambda x, scale: x.masked_scatter(x.detach() > 0, scale.repeat(5)),
]


@pytest.mark.parametrize("program", PROGRAMS)
@on_mesh(tp=4, backends=["gloo"])
def test_autograd_works_in_every_layout_beside_a_plain_tensor(mesh, program):
    for placements in layouts(mesh, 2):
        dtype = torch.float32 if program is under_autocast else torch.float64
        x, scale = place(seeded(5, 3, dtype=dtype), mesh, *placements), seeded(3, seed=1, dtype=dtype)
        assert_matches_one_device(program, x, scale, second_order=True)


@on_mesh(tp=2)
def test_a_plain_tensors_hooks_and_grad_see_a_plain_summed_gradient(mesh):
    x, weight, seen = place(seeded(4, 3), mesh, Shard(0)), nn.Parameter(seeded(3)), []
    weight.register_hook(lambda grad: seen.append(type(grad)))
    for _ in range(2):
        doubled = weight * 2
        doubled.retain_grad()
        (x * weight + x * doubled).sum().backward()
    assert seen == [torch.Tensor] * 2
    assert type(doubled.grad) is type(weight.grad) is torch.Tensor
    assert_close((doubled.grad, weight.grad), (seeded(4, 3).sum(0), 6 * seeded(4, 3).sum(0)))
    pickle.dumps(weight)


@on_mesh(tp=2)
def test_retain_grad_and_accumulation(mesh):
    x = place(seeded(5, 3).requires_grad_(), mesh, Shard(0))
    y = x.sum(0)
    y.retain_grad()
    for _ in range(2):
        y.square().sum().backward(retain_graph=True)
    assert_close(whole((y.grad, x.grad)), (4 * seeded(5, 3).sum(0), 4 * seeded(5, 3).sum(0).expand(5, 3)))


@on_mesh(tp=2)
def test_a_plain_shard_is_not_taken_for_a_replica(mesh):
    x = place(seeded(4, 3), mesh, Shard(1))
    for plain in (
        seeded(4, 3, seed=mesh.get_rank()),
        torch.arange(3).roll(mesh.get_rank()),
        torch.tensor(1.0 * mesh.get_rank()),
    ):
        with pytest.raises(LayoutError, match=r"test_like_a_tensor.py:\d+ mixes a DTensor with a plain tensor"):
            x * plain
    assert_close(whole(x * (seeded(4, 3) * (1 + 1e-7 * mesh.get_rank()))), seeded(4, 3).square())


@on_mesh(tp=2)
def test_changing_a_saved_tensor_is_an_error(mesh):
    x = place(seeded(4, 3).requires_grad_(), mesh, Shard(0))
    y = x.exp()
    y[1:3].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = x.exp().redistribute(mesh, [Replicate()]).exp()
    y.full_tensor().zero_()
    y.sum().backward()
    assert_close(whole(x.grad), (seeded(4, 3).exp() + seeded(4, 3)).exp())


@on_mesh(tp=4)
def test_inference_mode(mesh):
    weight, x = nn.Parameter(place(seeded(6, 3), mesh, Shard(0))), seeded(2, 5, 3)
    with torch.inference_mode():
        got = F.rms_norm(F.linear(x, weight), [6])[:, 1:].reshape(2, -1).softmax(-1)
        row = weight[2]
        got[0] = 1
    want = F.rms_norm(F.linear(x, seeded(6, 3)), [6])[:, 1:].reshape(2, -1).softmax(-1)
    want[0] = 1
    assert got.is_inference()
    assert_close(whole((got, row)), (want, seeded(6, 3)[2]))


@on_mesh(tp=4)
def test_copies_and_pickles(mesh):
    weight = nn.Parameter(place(seeded(5, 3), mesh, Shard(0)))
    weight.grad, weight.note = torch.ones_like(weight), "kept"
    file = io.BytesIO()
    torch.save(weight, file)
    twins = [
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        torch.load(io.BytesIO(file.getvalue())),
    ]
    weight.data.zero_()
    for twin in twins:
        assert (isinstance(twin, nn.Parameter), twin.requires_grad, twin.note) == (True, True, "kept")
        assert twin.placements == (Shard(0),)
        assert torch.equal(twin.full_tensor(), seeded(5, 3))
    assert twins[0].grad.tolist() == [[1.0] * 3] * 5


@on_mesh(tp=2)
def test_data_can_be_replaced(mesh):
    weight = nn.Parameter(place(seeded(5, 3), mesh, Shard(0)))
    weight.data = place(seeded(4, 2, dtype=torch.float64), mesh, Shard(1))
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((4, 2), torch.float64, True)
    assert torch.equal((weight + 0).full_tensor(), seeded(4, 2, dtype=torch.float64))
    weight.data = seeded(4, 2, seed=1)
    assert (weight.placements, weight.dtype) == ((Shard(1),), torch.float32)
    assert torch.equal(weight.full_tensor(), seeded(4, 2, seed=1))
    with pytest.raises(TypeError, match="give it a DTensor"):
        weight.data = seeded(5, 2)


@on_mesh(tp=4)
def test_python_values_are_global(mesh):
    x = place(torch.arange(5.0), mesh, Shard(0))
    assert (x.sum().item(), int(x.max()), bool(x.sum() > 9), f"{x.mean():.1f}") == (10, 4, True, "2.0")
    assert [float(item) for item in x] == x.tolist() == x.cpu().numpy().tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(x, torch.arange(5.0))
    assert not torch.allclose(x, x.flip(0))
    with collectives():
        assert "placements=(Shard(dim=0),)" in repr(x)


@pytest.mark.filterwarnings("ignore::shardmesh.dtensor.GatherWarning")
@on_mesh(tp=4)
def test_shapes_that_depend_on_the_data(mesh):
    for seed in range(3):
        x = place(seeded(5, 3, seed=seed).round(), mesh, Shard(seed % 2))
        for function in (
            torch.nonzero,
            lambda x: x.unique(return_counts=True),
            lambda x: x[x > 0],
            lambda x: x[x[:, 0] > 0],
        ):
            assert_matches_one_device(function, x, gradients=False)


@on_mesh(tp=4)
def test_out_in_any_layout(mesh):
    x = seeded(5, 3)
    calls = [lambda x, out: torch.add(x, 2, out=out), lambda x, out: torch.cumsum(x, 0, out=out)]
    for call in [*calls, lambda x, out: torch.mm(x, x.T @ x, out=out)]:
        outs = [place(torch.ones(5, 3), mesh, *placements) for placements in layouts(mesh, 2)]
        for out in [*outs, torch.empty(0), place(torch.empty(0), mesh, Replicate())]:
            assert call(place(x, mesh, Shard(0)), out) is out
            assert_close(whole(out), call(x, None))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_mesh(tp=4)
def test_kron_fills_an_out_that_its_view_has_to_move(mesh, mode):
    a, b = seeded(5, 2), seeded(2, 3, seed=1)
    with mode():
        outs = [place(torch.ones(10, 6), mesh, *placements) for placements in layouts(mesh, 2)]
        outs += [place(torch.ones(10, 6).double(), mesh, Shard(0)), place(torch.empty(0), mesh, Shard(0))]
        for out in [*outs, torch.empty(0)]:
            dtype = out.dtype
            assert torch.kron(place(a, mesh, Shard(0)), place(b, mesh, Shard(1)), out=out) is out
            assert_close(whole(out), torch.kron(a, b).to(dtype))


@on_mesh(tp=4)
def test_a_batched_matmul_fills_its_out_and_is_not_autocast(mesh):
    a = seeded(5, 4, 6)
    for b in (seeded(6, seed=1), seeded(6, 3, seed=1), seeded(5, 6, 3, seed=1)):
        want = a @ b
        for placements in layouts(mesh, want.ndim):
            out = place(torch.ones_like(want), mesh, *placements)
            with torch.autocast(mesh.device_type, torch.bfloat16):
                assert torch.matmul(place(a, mesh, Shard(0)), place(b, mesh, Replicate()), out=out) is out
            assert_close(out.full_tensor(), want)


@on_mesh(tp=2, backends=["gloo"])
def test_matrix_rank_fills_its_out(mesh):
    x, tolerance = torch.stack([torch.eye(3), torch.ones(3, 3)]), torch.tensor(0.1)
    for given in ({}, {"atol": 0.1}, {"rtol": tolerance}, {"tol": 0.1}, {"tol": tolerance}):
        for out in (place(torch.zeros(2).long(), mesh, Shard(0)), torch.zeros(0).long()):
            assert torch.linalg.matrix_rank(place(x, mesh, Shard(0)), **given, out=out) is out
            assert whole(out).tolist() == [3, 1]


@on_mesh(tp=4)
def test_unsafe_splits_share_their_bases_values(mesh):
    def write_a_part(split, x):
        split(x := x.clone())[1].add_(1)
        return x

    def write_the_base(split, x):
        parts = split(x := x.clone())
        x.mul_(2)
        return parts

    for split in (lambda x: x.unsafe_chunk(2, 1), lambda x: x.unsafe_split_with_sizes([2, 3])):
        for placements in layouts(mesh, 2):
            x = place(seeded(5, 8), mesh, *placements)
            for program in (write_a_part, write_the_base):
                assert_matches_one_device(partial(program, split), x, gradients=False)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@on_mesh(tp=4)
def test_a_recurrent_cell_which_writes_to_such_splits(mesh, kind):
    torch.manual_seed(0)
    cell = kind(3, 5).to(mesh.device_type)

    def step(x, *weights):
        return torch.func.functional_call(cell, dict(zip(cell.state_dict(), weights, strict=True)), x)

    for of_input, of_weights in ((Shard(0), Replicate()), (Replicate(), Shard(0))):
        weights = [place(weight, mesh, of_weights) for weight in cell.parameters()]
        assert_matches_one_device(step, place(seeded(6, 3), mesh, of_input), *weights)


BAD_CALLS = [
    lambda new: torch.add(new(4, 3), 1.5, out=new(4, 3).long()),
    lambda new: torch.mm(new(4, 3), new(3, 2), out=new(4, 2).double()),
    lambda new: torch.sort(new(4, 3), out=(new(4, 3), new(4, 3))),
    lambda new: torch.sin(new(4, 3).requires_grad_(), out=new(4, 3)),
    lambda new: torch.sin(new(4, 3), out=new(1, 3).expand(4, 3)),
    lambda new: torch.kron(new(3, 2), new(2, 2), out=new(6, 4).long()),
    lambda new: torch.kron(new(3, 2).requires_grad_(), new(2, 2), out=new(6, 4)),
    lambda new: torch.matmul(new(2, 4, 3), new(3, 2), out=new(2, 4, 2).double()),
    lambda new: new(8) + new(7),
    lambda new: new(1, 3).add_(new(4, 3)),
    lambda new: new(4, 3).long().mul_(0.5),
    lambda new: new(4, 3) @ new(4, 3),
    lambda new: new(4).bfloat16().dot(new(4)),
    lambda new: new(4, 3).sum(2),
    lambda new: new(4, 3).T.view(12),
    lambda new: new(4, 3)[4],
    lambda new: new(4, 3)[torch.tensor([0, 4])],
    lambda new: torch.cat([new(4, 3), new(4, 2)]),
    lambda new: new(0, 3).amax(0),
]


@on_mesh(tp=2, backends=["gloo"])
def test_a_bad_call_raises_what_torch_raises(mesh):
    for index, call in enumerate(BAD_CALLS):
        errors = []
        for new in (seeded, lambda *shape: place(seeded(*shape), mesh, Shard(0))):
            with pytest.raises((RuntimeError, IndexError)) as raised:
                call(new)
            errors.append((index, raised.type, str(raised.value)))
        assert errors[0] == errors[1]


@on_mesh(tp=2, backends=["gloo"])
def test_an_out_of_the_wrong_shape_is_resized_with_torchs_warning(mesh):
    out = place(torch.zeros(2, 2), mesh, Shard(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.neg(place(seeded(5, 3), mesh, Shard(0)), out=out)
    assert any("was resized" in str(warning.message) for warning in caught)
    assert torch.equal(out.full_tensor(), -seeded(5, 3))


@on_mesh(tp=2, backends=["gloo"])
def test_ops_on_storage_are_refused(mesh):
    x = place(seeded(4, 3), mesh, Shard(0))
    for call in (lambda: x.resize_(2), lambda: x.as_strided((2,), (1,), 1), lambda: x.to_sparse()):
        with pytest.raises(NotImplementedError, match=r"storage|sparse"):
            call()
    with pytest.raises(TypeError, match="distribute_tensor"):
        DTensor(seeded(2))
    with pytest.raises(LayoutError, match="to_dense"):
        place(seeded(4).to_sparse(), mesh, Shard(0))


@on_mesh(tp=2)
def test_a_jiterator_kernel_takes_only_local_tensors(mesh):
    kernel = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")
    x = place(seeded(4, 3), mesh, Shard(0))
    with pytest.raises(NotImplementedError, match="local_map"):
        kernel(x)
    if x.is_cuda:
        assert_close(local_map(kernel, out_placements=[Shard(0)])(x).full_tensor(), 2 * seeded(4, 3))


@on_mesh(tp=4)
def test_a_number_or_a_curve_meets_a_pending_sum_once(mesh):
    changes = [lambda x: x + 3, lambda x: 7 - x, lambda x: 2 / x, torch.abs, lambda x: x * x, lambda x: x.long()]
    changes += [lambda x: x.clone().add_(3), lambda x: x.clone().relu_(), lambda x: x.clone().fill_(2), torch.ones_like]
    changes += [
        lambda x: torch._foreach_add([x], 1),
        lambda x: F.pad(x, (1, 1), value=1),
        lambda x: x.div(1, rounding_mode="floor"),
    ]
    for change in changes:
        assert_matches_one_device(change, place(seeded(5, 3) * 4, mesh, Partial()), gradients=False)


@pytest.mark.parametrize(("length", "minlength"), [(4001, 0), (3, 12)])
@on_mesh(dp=4)
def test_bincount_sends_counts_and_not_its_input(mesh, length, minlength):
    x = torch.arange(length).square() % 7
    split, records = place(x, mesh, Shard(0)), []
    with observe(records.append):
        counts = split.bincount(minlength=minlength).full_tensor()
    assert_close(counts, x.bincount(minlength=minlength))
    assert max(record.nbytes for record in records) <= counts.nbytes
    with pytest.raises(RuntimeError, match="non-negative"):
        (split - 1).bincount()
