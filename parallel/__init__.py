"""One call that parallelizes a model, and the tensor, sequence and fully sharded parallelism behind it."""

from shardmesh.parallel.auto.planner import auto_plan
from shardmesh.parallel.context.by_hand import context_parallel, context_parallel_unshard
from shardmesh.parallel.context.sharded import context_attention
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.estimation.api import estimate
from shardmesh.parallel.expert.load import balance_experts, expert_load
from shardmesh.parallel.expert.style import ExpertParallel
from shardmesh.parallel.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from shardmesh.parallel.fsdp.mesh_dims import DataParallelMeshDims
from shardmesh.parallel.graphs import capture
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import device_profile
from shardmesh.parallel.loading.loader import DataLoader
from shardmesh.parallel.optim.muon import Muon
from shardmesh.parallel.pipeline.schedules import PipelineSchedule
from shardmesh.parallel.tensor.attention import MultiheadAttentionParallel
from shardmesh.parallel.tensor.loss import loss_parallel
from shardmesh.parallel.tensor.plan import parallelize_module
from shardmesh.parallel.tensor.prepare import PrepareModuleInput, PrepareModuleInputOutput, PrepareModuleOutput
from shardmesh.parallel.tensor.sequence import SequenceParallel
from shardmesh.parallel.tensor.styles import ColwiseParallel, ParallelStyle, RowwiseParallel
from shardmesh.parallel.tensor.weights import ParameterParallel
from shardmesh.parallel.training.accumulation import forward_backward
from shardmesh.parallel.training.gathering import gathered
from shardmesh.parallel.training.meter import Meter
from shardmesh.parallel.training.parallelizing import parallelize
from shardmesh.parallel.training.plan import plan_of
from shardmesh.parallel.verification.compare import verify

__all__ = [
    "CPUOffloadPolicy",
    "ColwiseParallel",
    "DataLoader",
    "DataParallelMeshDims",
    "DeviceProfile",
    "ExpertParallel",
    "FSDPModule",
    "Meter",
    "MixedPrecisionPolicy",
    "MultiheadAttentionParallel",
    "Muon",
    "OffloadPolicy",
    "ParallelStyle",
    "ParameterParallel",
    "PipelineSchedule",
    "PlanError",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "auto_plan",
    "balance_experts",
    "capture",
    "context_attention",
    "context_parallel",
    "context_parallel_unshard",
    "device_profile",
    "estimate",
    "expert_load",
    "forward_backward",
    "fully_shard",
    "gathered",
    "loss_parallel",
    "parallelize",
    "parallelize_module",
    "plan_of",
    "register_fsdp_forward_method",
    "verify",
]
