"""The decorators that turn a function of one rank into a test of all."""

import functools
import inspect
import math
import os
import pickle

import pytest
import torch

from tests.harness.pool import pool_of
from tests.harness.rank import Task, parameter_values

DEFAULT_BACKENDS = (os.environ.get("TEST_CPU_BACKEND", "gloo"), "nccl")


def long(*values):
    """A parameter or back end whose cases are left to `make test-long`."""
    return pytest.param(*values, marks=pytest.mark.long)


def on_mesh(*, backends=DEFAULT_BACKENDS, timeout=240, **axes):
    """Run `test(mesh, ...)` on every rank of a job that is exactly this mesh, once for each back end.

    On "nccl" the mesh is a CUDA one, and CUDA is torch's default device. Parametrized arguments are passed on, as is
    `tmp_path` (one folder for all ranks); `monkeypatch` and `backend` are made on each rank.
    """
    return functools.partial(_as_test, math.prod(axes.values()), axes, backends, timeout)


def on_ranks(size, *, backends=DEFAULT_BACKENDS, timeout=240):
    """Like `on_mesh`, but runs `test(group, ...)` with the world of `size` ranks."""
    return functools.partial(_as_test, size, None, backends, timeout)


def seeded(*shape, seed=0, dtype=torch.float32):
    """The same random tensor on every rank, on the default device. Leaves torch's generators alone."""
    generator = torch.Generator().manual_seed(seed)
    shape = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(shape, generator=generator, dtype=drawn, device="cpu")
    else:
        values = torch.randint(2 if dtype == torch.bool else 10, shape, generator=generator, device="cpu")
    return values.to(dtype).to(torch.get_default_device())


def _as_test(size, axes, backends, timeout, function):
    _, *wanted = inspect.signature(function).parameters.values()
    names = [p.name for p in wanted if p.default is p.empty and p.name not in ("backend", "monkeypatch")]

    @functools.wraps(function)
    def test(backend, **arguments):
        __tracebackhide__ = True
        packed = {name: _pack(test, value) for name, value in arguments.items()}
        task = Task(function.__module__, inspect.getfile(inspect.unwrap(function)), function.__name__, axes, packed)
        pool_of(backend, size).run(task, timeout)

    test.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("backend", *names)]
    )
    test.on_each_rank, test.pool_size = function, size
    no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    choices = [pytest.param(name, marks=no_gpu) if name == "nccl" else name for name in backends]
    return pytest.mark.parametrize("backend", choices)(test)


def _pack(test, value):
    """A pickle, or for a lambda and the like, its position among the test's parameters, where a rank can find it."""
    try:
        return pickle.dumps(value)
    except Exception:
        for position, candidate in enumerate(parameter_values(test)):
            if candidate is value:
                return position
        raise
