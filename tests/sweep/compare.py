"""One model type on real ranks, beside one device."""

import copy
import gc
import json
import warnings

import torch

from shardmesh.dtensor import DTensor
from shardmesh.parallel import auto_plan, forward_backward, parallelize, parallelize_module, plan_of
from tests.harness import on_mesh
from tests.sweep.models import batch, build

WRONG = "differs from one device"


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def require_close(what, got, want, slack):
    if not (error := (_whole(got) - want).norm()) <= 2e-3 * want.norm() + slack:
        raise AssertionError(f"{what} {WRONG} by {error:.3g}, of {want.norm():.3g}")


@on_mesh()
def compare(mesh, case, stack, report, schedule=None, ep=None):
    """Two batches of other sizes than the example's. The second does not divide evenly."""
    warnings.simplefilter("ignore")
    gc.collect()  # The ranks collect rarely by themselves, and would keep every type's models.
    reference = build(case)
    model, sizes = copy.deepcopy(reference), ((2, 8), (4, 12), (3, 11))
    example, *batches = (
        {name: x.to(mesh.device) for name, x in batch(case, reference, *size, seed).items()}
        for seed, size in enumerate(sizes)
    )
    if stack == "parallelize":
        parallelize(model, mesh, kwargs=example, schedule=schedule, ep=ep)
    else:
        parallelize_module(model, mesh["tp"], auto_plan(model, mesh["tp"], kwargs=example, sequence_parallel=True))
    for each in batches:
        (wanted := reference(**each).loss).backward()
        if stack == "parallelize":
            loss = forward_backward(model, each)
        else:
            (loss := model(**each).loss).backward()
        require_close("the loss", loss, wanted.detach(), 1e-5)
    gradients = {name: x.grad for name, x in reference.named_parameters() if x.grad is not None}
    # A gradient that should be zero holds the rounding of the others.
    slack = 1e-5 * torch.stack([x.norm() for x in gradients.values()]).max()
    for name, parameter in model.named_parameters():
        got, want = (torch.zeros_like(parameter) if x is None else x for x in (parameter.grad, gradients.get(name)))
        require_close(f"the gradient of {name}", got, _whole(want), slack)
    if mesh.get_rank() == 0 and stack == "parallelize":
        plan = plan_of(model)
        report.write_text(json.dumps({"blocks": plan.blocks, "slow": plan.slow}))
