import warnings

import pytest
import torch
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, GatherWarning, Partial, Replicate, Shard
from shardmesh.dtensor.debug import DebugMode
from tests.dtensor.oracle import assert_matches_one_device, layouts, place, whole
from tests.harness import on_mesh, seeded


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_mesh(tp=4)
def test_a_low_precision_reduction_is_rounded_once(mesh, dtype):
    big = 60_000.0  # Two of these overflow float16, and one swallows the small terms in bfloat16.
    x = torch.tensor([big, big, 3, 1, -big, -big, 2, 1], dtype=dtype)
    dots = lambda x: x.dot(torch.ones_like(x)), lambda x: torch.vdot(torch.ones(8, dtype=x.dtype), x)
    for reduce in (torch.sum, torch.mean, torch.nansum, lambda x: x.cumsum(0)[-1], *dots):
        assert torch.equal(whole(reduce(place(x, mesh, Shard(0)))), reduce(x.float()).to(dtype))
    x = (seeded(1001, 3) * 40 + 300).to(dtype)
    for reduce in (
        torch.var,
        torch.std,
        torch.linalg.vector_norm,
        lambda x: x.logsumexp(0),
        lambda x: torch._foreach_norm([x])[0],
    ):
        assert_close(
            whole(reduce(place(x, mesh, Shard(0)))), reduce(x.double()).to(dtype), rtol=torch.finfo(dtype).eps, atol=0
        )
    terms = torch.tensor([2048.0, 1, 1, -2048], dtype=dtype)
    assert DTensor.from_local(terms[mesh.get_rank()], mesh, [Partial()]).item() == 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@on_mesh(tp=4)
def test_integers_and_booleans(mesh, dtype):
    def program(x):
        reductions = [x.sum(0), x.prod(0), x.amax(0), x.amin(), x.any(0), x.all(), x.cumsum(0), x.count_nonzero(0)]
        return [*reductions, x.sum(0, dtype=dtype), x.sum(0, dtype=dtype).float(), x[torch.tensor([4, 0])], x * x]

    for placement in (Shard(0), Partial()):
        assert_matches_one_device(
            program, place(seeded(5, 3, dtype=dtype) * (dtype == torch.bool or 9), mesh, placement)
        )


@on_mesh(tp=4)
def test_complex_numbers_and_lazy_conjugates(mesh):
    def program(x):
        written = x.clone()
        written.conj()[1:3].mul_(2j)
        lazy = x.conj()
        return [
            lazy + 1,
            x.mH @ x,
            lazy[1:4].imag,
            lazy.T.reshape(-1),
            x.mean(0),
            x.var(0),
            x.norm(),
            x.prod(0),
            written,
        ]

    for placements in layouts(mesh, 2):
        x = place(seeded(5, 3, dtype=torch.complex128), mesh, *placements)
        assert_matches_one_device(program, x)
        assert torch.equal(x.conj().full_tensor(), x.full_tensor().conj())
        assert torch.equal(x.conj().redistribute(mesh, [Replicate()]).to_local(), x.full_tensor().conj())


@torch.library.custom_op("shardmesh_tests::correlate", mutates_args=())
def correlate(x: torch.Tensor) -> torch.Tensor:
    spectrum = torch.fft.fft(x)
    return torch.fft.ifft(spectrum * spectrum.conj()).real + spectrum.conj().imag


@on_mesh(tp=4)
def test_a_kernel_that_conjugates_inside(mesh):
    z, x = seeded(2, 3, 5, dtype=torch.complex128), seeded(5, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        for placement in (Shard(0), Replicate(), Partial()):
            assert_matches_one_device(torch.linalg.pinv, place(z, mesh, placement))
            assert_matches_one_device(correlate, place(x, mesh, placement), gradients=False)
    with DebugMode():
        watched = torch.linalg.pinv(z), correlate(x)
    assert_close(watched, (torch.linalg.pinv(z), correlate(x)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@on_mesh(tp=4)
def test_float8_is_cast_moved_and_summed(mesh, dtype):
    x = seeded(5, 6)
    small = place(x, mesh, Shard(0)).to(dtype).T.redistribute(mesh, [Shard(0)])
    assert torch.equal(small.float().full_tensor(), x.to(dtype).T.float())
    assert torch.equal(place(x, mesh, Partial()).to(dtype).full_tensor().float(), x.to(dtype).float())
    assert DTensor.from_local(torch.ones(2).to(dtype), mesh, [Partial()]).full_tensor().float().tolist() == [4, 4]
