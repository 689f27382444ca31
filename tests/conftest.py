import functools
import gc
import os

# Asking whether there is a GPU must not start CUDA, which does not survive a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# On a GPU, transformers would download kernels for the models that the tests compare with.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

import pytest
import torch

from shardmesh import collectives
from tests.harness import economy, pool


def _pool_key(item):
    size = getattr(getattr(item, "function", None), "pool_size", None)
    return (item.callspec.params["backend"], size) if size else None


def pytest_configure(config):
    economy.configure()
    config.addinivalue_line("markers", "forks: the test forks ranks of its own")
    config.addinivalue_line("markers", "long: too slow for every change, so it is left to `make test-long`")


def pytest_collection_modifyitems(items):
    """MPI and NCCL pools are slow to start, so the tests of each one run together.

    Compiled autograd reads every entry of our caches, so its tests run while those are empty.
    """
    items.sort(key=lambda item: "compiled_autograd" not in item.name)
    items.sort(key=lambda item: key if (key := _pool_key(item)) and key[0] != "gloo" else ("", 0))


def pytest_collection_finish(session):
    """Fork now, while this process has imported all the tests and run none."""
    forks = sum(bool(_pool_key(item) or item.get_closest_marker("forks")) for item in session.items)
    if forks and not session.config.option.collectonly:
        # In a build for an accelerator, a backward pass starts threads that a fork would lose.
        if forks > 500 and torch.accelerator.current_accelerator() is None:
            economy.warm_up_the_compiler()
        gc.freeze()
        pool.fork_server()


def pytest_runtest_setup(item):
    item.runtest = functools.partial(economy.with_room, item.runtest)


def pytest_sessionfinish():
    pool.close_pools()


@pytest.fixture(autouse=True)
def _leave_the_job():
    """A test may start a dry job, or a job of one rank, in this process."""
    before = collectives.is_initialized()
    yield
    if not before:
        collectives.shutdown()
