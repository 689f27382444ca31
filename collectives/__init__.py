"""Groups of ranks and their collectives, on NCCL, MPI, gloo, or with the wire removed."""

from shardmesh.collectives import functional
from shardmesh.collectives.backends.base import CommunicationError, Work
from shardmesh.collectives.backends.network import Network
from shardmesh.collectives.group import Group
from shardmesh.collectives.job.devices import local_device
from shardmesh.collectives.observe import Record, observe
from shardmesh.collectives.startup import init, is_initialized, shutdown, world

__all__ = [
    "CommunicationError",
    "Group",
    "Network",
    "Record",
    "Work",
    "functional",
    "init",
    "is_initialized",
    "local_device",
    "observe",
    "shutdown",
    "world",
]
