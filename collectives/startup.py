"""Joining and leaving the job."""

import atexit
import contextlib
import copyreg
import dataclasses
import functools
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from shardmesh.collectives.backends.network import Network
from shardmesh.collectives.group import Group, group_of
from shardmesh.collectives.job.environment import (
    RankInfo,
    find_rank_info,
    find_timeout,
    is_started_by_srun,
    shared_gpu_variables,
)
from shardmesh.collectives.job.job import Job
from shardmesh.collectives.job.mpi_world import start_mpi, start_mpi_together
from shardmesh.collectives.job.store import is_supervised, open_store
from shardmesh.collectives.names import parse_name
from shardmesh.collectives.process_group import install_default, remove_default
from shardmesh.collectives.watchdog.watchdog import Watchdog

BACKENDS = ("nccl", "mpi", "gloo", "dry")

_world: Group | None = None
_watchdog: Watchdog | None = None
_while_joined = contextlib.ExitStack()


def init(
    backend: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float | timedelta | None = None,
    network: Network | None = None,
) -> Group:
    """Join the job, and return the group of all its ranks. Making a mesh calls this if the script has not.

    Args:
        backend: What moves CPU tensors: "gloo" or "mpi". By default MPI if the ranks form an MPI world, else gloo.
            CUDA tensors always go through NCCL, so "nccl" means the default. "dry" makes this process one rank of
            a job of any size, with the wire removed; "fake" is PyTorch's name for it.
        rank: This process's rank. By default the launcher's word; with no launcher, 0.
        world_size: The number of ranks. By default the launcher's word; with no launcher, 1.
        timeout: How long a rank may wait for another, in seconds. By default `SHARDMESH_TIMEOUT`, or else 600.
        network: For "dry": each collective and send then takes the time that it would on these links.

    Example:
        >>> world = collectives.init()
        >>> x = torch.ones(1)
        >>> world.all_reduce(x)
        >>> print(world.rank, world.size, x)
        0 2 tensor([2.])
    """
    global _world
    backend = "dry" if backend == "fake" else backend
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")
    if network is not None and not (backend == "dry" and isinstance(network, Network)):
        raise ValueError(f"network takes a Network, and only with the back end 'dry'; got {network!r} with {backend!r}")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if _world is not None and not _is_running_as(_world._job, backend, rank, world_size, network):
        job = _world._job
        if _watchdog is not None:
            raise RuntimeError(
                f"this process is already rank {job.rank} of {job.size} on {job.host_backend}, and cannot become "
                f"init({backend=}, {rank=}, {world_size=}); call init before making any mesh"
            )
        shutdown()
    if _world is None:
        _world = _join(backend, rank, world_size, seconds or find_timeout(), network)
        _while_joined.enter_context(torch.autograd.set_multithreading_enabled(False))  # See `backward_order`.
    elif seconds is not None:
        _world._job.timeout = seconds
    if not dist.is_initialized():
        install_default(_world)
    return _world


def world() -> Group:
    """The group of all ranks. Joins the job if this process has not.

    Example:
        >>> world = collectives.world()
        >>> if world.rank == 0:
        ...     print(f"training on {world.size} ranks")
        training on 2 ranks
    """
    return _world or init()


def is_initialized() -> bool:
    """Whether this process has joined a job.

    Example, in one process:
        >>> print(collectives.is_initialized())
        False
        >>> mesh = init_device_mesh("cpu", (1,))  # With no launcher, a job of one rank.
        >>> print(collectives.is_initialized())
        True
    """
    return _world is not None


def shutdown() -> None:
    """Forget a dry job or a job of one rank, so that another can start. Any other job ends when its processes exit.

    Example, in one process:
        >>> for size in (8, 512):
        ...     print(collectives.init("dry", world_size=size).size)
        ...     collectives.shutdown()
        8
        512
        >>> print(collectives.is_initialized())
        False
    """
    global _world
    if _watchdog is not None:
        raise RuntimeError("a job of several ranks ends when its processes exit; there is no need to shut it down")
    remove_default()
    _world = None
    group_named.cache_clear()
    _while_joined.close()


def _leave() -> None:
    if _watchdog is not None:
        _watchdog.leave()


# Early, so that it runs after the handlers of the script and of packages that build on this one: they may communicate.
atexit.register(_leave)


@functools.cache
def group_named(name: str) -> Group:
    return group_of(world()._job, *parse_name(name))


copyreg.pickle(Group, lambda group: (group_named, (group.name,)))


def _is_running_as(job: Job, backend: str | None, rank: int | None, size: int | None, network: Network | None) -> bool:
    same_backend = backend in (None, job.host_backend) or (backend == "nccl" and not job.dry)
    same_network = backend != "dry" or network == job.network
    return same_backend and same_network and rank in (None, job.rank) and size in (None, job.size)


def _join(backend: str | None, rank: int | None, size: int | None, timeout: float, network: Network | None) -> Group:
    global _watchdog
    place = _choose_place(rank, size)
    ranks = tuple(range(place.size))
    if backend == "dry" or (backend is None and dist.is_initialized() and dist.get_backend() == "fake"):
        return group_of(Job(place, "dry", dist.HashStore(), timeout, network), ranks)
    if os.environ.get("SHARDMESH_SHARE_GPU") == "1":
        os.environ.update(shared_gpu_variables(place.rank))
    supervised = is_supervised(place)
    if backend == "mpi" and not place.mpi:
        place = dataclasses.replace(place, mpi=True)
        _require_mpi(place)
    if place.mpi and not supervised:
        place, store = _meet_as_mpi_world(place, backend, timeout)
    else:
        store = open_store(place, timeout)
    job = Job(place, "mpi" if place.mpi and backend != "gloo" else "gloo", store, timeout)
    everyone = group_of(job, ranks)
    if place.size > 1:
        elsewhere = supervised or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        _watchdog = Watchdog(job, supervised, hosts_store=place.rank == 0 and not elsewhere)
    if place.mpi and supervised:
        # MPI would wait for a missing rank for ever, and hold Python's lock meanwhile.
        everyone.exchange(None)
        _require_mpi(place)
    return everyone


def _meet_as_mpi_world(place: RankInfo, backend: str | None, timeout: float) -> tuple[RankInfo, dist.Store]:
    """Or without MPI, where nobody asked for it: a site may have `srun` set MPI's variables for every job."""
    plain = dataclasses.replace(place, mpi=False)
    has_address = bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))
    can_meet_without = has_address or place.size == 1 or dist.is_initialized()
    if can_meet_without and backend == "gloo":
        return plain, open_store(plain, timeout)
    if can_meet_without and backend != "mpi" and is_started_by_srun():
        store = open_store(plain, timeout)
        problem = start_mpi_together(place, store)
        if problem and place.rank == 0 and place.size > 1:
            advice = "Start the job with `srun --mpi=none` if that is what you want"
            warnings.warn(f"this job runs without MPI: {problem}. {advice}", stacklevel=1)
        return plain if problem else place, store
    _require_mpi(place, is_optional=backend != "mpi")
    return place, open_store(place, timeout)


def _choose_place(rank: int | None, size: int | None) -> RankInfo:
    place = find_rank_info()
    if dist.is_initialized():
        rank, size = dist.get_rank() if rank is None else rank, dist.get_world_size() if size is None else size
    rank, size = place.rank if rank is None else rank, place.size if size is None else size
    if not 0 <= rank < size:
        raise ValueError(f"rank={rank} does not fit world_size={size}: ranks go from 0 to world_size - 1")
    if (rank, size) == (place.rank, place.size):
        return place
    return RankInfo(rank, size, place.local_rank, os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1"))


def _require_mpi(place: RankInfo, is_optional: bool = False) -> None:
    if not (problem := start_mpi(place)):
        return
    advice = "Start the job with `shardmesh run --mpi`, or with the mpiexec of the library that mpi4py loads"
    if is_started_by_srun():
        advice = "For MPI, load the site's library and give srun the `--mpi` that it was built for"
        if is_optional:
            advice = f"To run without MPI, set MASTER_ADDR and MASTER_PORT to a free port on rank 0's host. {advice}"
    raise RuntimeError(
        f"this process was started as rank {place.rank} of {place.size}, but {problem}. {advice}; "
        "`shardmesh doctor` shows which ones are installed"
    )
