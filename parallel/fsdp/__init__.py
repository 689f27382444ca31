"""Fully sharded data parallelism.

`api` and `module` are what users call. A `unit` is the parameters of one `fully_shard` call: it gathers them
(`gather`) and reduces their gradients (`reduce`) when the `schedule` says so.
"""

from shardmesh.parallel.fsdp.api import fully_shard
from shardmesh.parallel.fsdp.module import FSDPModule, register_fsdp_forward_method
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "fully_shard",
    "register_fsdp_forward_method",
]
