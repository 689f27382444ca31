"""One model type from a saved folder, through a step on real ranks, to a folder again, beside one device."""

import gc
import warnings

import pytest
import safetensors
import torch
import transformers

from shardmesh.checkpoint import export_pretrained, load_pretrained
from shardmesh.parallel import forward_backward, parallelize
from tests.harness import on_mesh
from tests.sweep.compare import WRONG, require_close
from tests.sweep.models import batch, build


def _shapes(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            found |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return found


def _require_same_files(got, want):
    got, want = _shapes(got), _shapes(want)
    if names := sorted(name for name in got | want if got.get(name) != want.get(name)):
        raise AssertionError(f"the export {WRONG} in the names or shapes of {names[:4]}")


def _require_same_step(folder, reference, before):
    """The change of each weight is compared, since the weight itself would hide a step that went wrong."""
    with torch.device("cpu"):
        opened, info = type(reference).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    if any(info.values()):
        raise AssertionError(f"what from_pretrained opens {WRONG}: {info}")
    got = opened.state_dict()
    changes = {name: x.double().cpu() - before[name] for name, x in reference.state_dict().items()}
    slack = 1e-5 * max(change.norm() for change in changes.values())
    for name, change in changes.items():
        rounding = torch.finfo(torch.float32).eps * before[name].norm()
        require_close(f"the step of {name}", got[name].double() - before[name], change, slack + rounding)


@on_mesh()
def round_trip(mesh, case, folder, schedule=None, ep=None):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    gc.collect()
    reference, is_first = build(case), mesh.get_rank() == 0
    if is_first:
        # transformers would wait for the other ranks.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: False)
            reference.save_pretrained(folder / "in")
    mesh.group().barrier()
    before = {name: x.to("cpu", torch.float64, copy=True) for name, x in reference.state_dict().items()}
    example, data = (
        {name: x.to(mesh.device) for name, x in batch(case, reference, *size, seed).items()}
        for seed, size in enumerate(((2, 8), (4, 12)))
    )
    with torch.device("meta"):
        model = build(case)
    parallelize(model, mesh, kwargs=example, schedule=schedule, ep=ep)
    load_pretrained(model, folder / "in")
    (wanted := reference(**data).loss).backward()
    require_close("the loss", forward_backward(model, data), wanted.detach(), 1e-5)
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    export_pretrained(model, folder / "out", save_original_format=True)
    if is_first:
        _require_same_files(folder / "out", folder / "in")
        _require_same_step(folder / "out", reference, before)
