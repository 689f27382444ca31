"""Lightning's `Trainer` and `Fabric` on a mesh, beside one device on the same global batches."""

import copy
import os
import random
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from shardmesh import checkpoint, collectives
from shardmesh.integrations.lightning import FabricStrategy, TrainerStrategy
from shardmesh.integrations.sharding import whole
from shardmesh.parallel import plan_of
from tests.harness import long, on_mesh
from tests.integrations.support import assert_same_weights, collate, one_process, samples, shares_of
from tests.parallel.context.support import causal, tokens
from tests.parallel.training.support import regrouped

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def even_rows(count):
    """With equally many targets in each, the mean of the ranks' losses is the whole batch's."""
    return [{"input_ids": ids, "labels": ids} for ids in tokens(count, 8)["input_ids"].tolist()]


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.example_input_array, self.losses = causal("llama"), collate(samples(2)), []

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=len(batch["labels"]))
        self.log("rows", float(len(batch["labels"])), sync_dist=True, reduce_fx="sum", batch_size=1)

    def on_validation_end(self):
        self.losses.append({key: x.item() for key, x in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fitted(mesh, strategy, data, rows, resumed=None, kind=Tuned, **options):
    torch.set_default_device(None)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, **QUIET}
    settings |= {"enable_checkpointing": "callbacks" in options} | options
    trainer = lightning.Trainer(accelerator=mesh.device_type, devices=1, strategy=strategy, **settings)
    # A step takes all of the data, since a distributed sampler shuffles it.
    trainer.fit(module := kind(), *[DataLoader(data, rows, collate_fn=collate)] * 2, ckpt_path=resumed)
    return module


@pytest.mark.parametrize(
    ("first", "second", "is_local"),
    [
        ({"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}, True),
        long({"pp": 2, "dp": 2}, {"dp": 4}, False),
        long({"dp": 2, "cp": 2}, {"dp_replicate": 2, "dp": 2}, True),
    ],
    ids=str,
)
@on_mesh(dp=4)
def test_a_trainer_fits_and_resumes_on_another_mesh(mesh, first, second, is_local, tmp_path):
    def on(axes, **options):
        over = regrouped(mesh, **axes)
        rows = 4 // shares_of(over) if is_local else 4
        return fitted(mesh, TrainerStrategy(over, local_batches=is_local), data, rows, **options)

    data = even_rows(8) if is_local else samples(8)
    with one_process():
        reference = fitted(mesh, "auto", data, 4)
    module = on(first, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", monitor="loss", save_top_k=2)])
    assert_close(module.losses, reference.losses, rtol=1e-4, atol=0)
    assert_same_weights(module, reference)
    assert plan_of(module.model).blocks and not plan_of(module.model).slow
    collectives.world().barrier()
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=2.ckpt"]
    assert_same_weights(resumed := on(second, resumed=tmp_path / "epoch=1.ckpt"), reference)
    assert resumed.trainer.global_step == 3 and len(resumed.losses) == 1
    checkpoint.load({"model": (alone := Tuned())}, checkpoint_id=tmp_path / "epoch=2.ckpt", no_dist=True)
    assert_same_weights(alone, reference)


class Averaged(Tuned):
    def on_save_checkpoint(self, state):
        weights = self.state_dict()
        state["halves"] = {name: x / 2 for name, x in weights.items()}
        state["unnamed"] = [weights["model.lm_head.weight"] * 3]

    def on_load_checkpoint(self, state):
        self.found = copy.deepcopy(whole({key: state[key] for key in ("halves", "unnamed", "state_dict")}))
        assert all(x.placements == state["state_dict"][name].placements for name, x in state["halves"].items())


@on_mesh(dp=2)
def test_sharded_tensors_that_a_hook_saves_come_back_on_another_mesh(mesh, tmp_path):
    first = fitted(mesh, TrainerStrategy(mesh), even_rows(4), 2, kind=Averaged, max_epochs=1)
    first.trainer.save_checkpoint(tmp_path / "a")
    strategy, weights = TrainerStrategy(regrouped(mesh, tp=2)), dict(whole(first.state_dict()))
    found = fitted(mesh, strategy, even_rows(4), 2, tmp_path / "a", Averaged, max_epochs=1).found
    assert_close(found["halves"], {name: x / 2 for name, x in weights.items()})
    assert_close(found["unnamed"], [weights["model.lm_head.weight"] * 3], check_device=False)
    first.on_save_checkpoint = lambda state: state.update(inside=SimpleNamespace(x=first.model.lm_head.weight))
    with pytest.raises(checkpoint.CheckpointError, match="inside an object"):
        first.trainer.save_checkpoint(tmp_path / "b")


@pytest.mark.parametrize("is_blank", [False, True])
@on_mesh(dp=2, tp=2)
def test_a_job_with_no_seed_draws_alike_for_one_batch(mesh, is_blank):
    strategy = FabricStrategy(mesh, kwargs=(batch := collate(samples(2))))
    fabric = lightning.Fabric(accelerator=mesh.device_type, devices=1, strategy=strategy)
    lightning.seed_everything(mesh.get_rank())
    with torch.device("meta" if is_blank else "cpu"):
        model = GPT2LMHeadModel(GPT2Config(vocab_size=200, n_embd=16, n_head=2, n_layer=1))
    fabric.launch()
    fabric.backward(fabric.setup(model)(**batch).loss)
    draws = collectives.world().exchange([random.random(), torch.rand(()).item()])
    assert draws[0] == draws[1] and draws[2] == draws[3] and draws[0][1] != draws[2][1]
    weights = collectives.world().exchange([x.full_tensor().sum().item() for x in model.parameters()])
    assert all(each == weights[0] for each in weights)


@on_mesh(dp=2)
def test_a_trainer_reduces_once_a_step_and_computes_in_bfloat16(mesh):
    records = []
    with collectives.observe(records.append):
        module = fitted(mesh, TrainerStrategy(), even_rows(8), 2, max_epochs=1, precision="bf16-mixed")
    assert sum(record.kind == "reduce_scatter" for record in records) == 3
    assert plan_of(module.model)._policies[0].param_dtype == torch.bfloat16


@pytest.mark.parametrize(
    "axes", [{"dp": 2, "tp": 2}, long({"pp": 2, "dp": 2}), long({"dp_replicate": 2, "dp": 2})], ids=str
)
@on_mesh(dp=4)
def test_fabric_accumulates_saves_and_loads(mesh, axes, tmp_path):
    def set_up(axes, empty_init=False):
        strategy = FabricStrategy(regrouped(mesh, **axes), kwargs=collate(samples(2)))
        (fabric := lightning.Fabric(accelerator=mesh.device_type, devices=1, strategy=strategy)).launch()
        with fabric.init_module(empty_init):
            model = causal("llama")
        return fabric, *fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))

    def step(fabric, model, optimizer):
        loader = DataLoader(data, 4 // shares_of(fabric.strategy.mesh), collate_fn=collate)
        for at, batch in enumerate(fabric.setup_dataloaders(loader)):
            with fabric.no_backward_sync(model, at == 0), collectives.observe((records := []).append):
                fabric.backward(model(**batch).loss / 2)
            of_weights = [record.kind for record in records if record.group is fabric.strategy.mesh["dp"].group()]
            assert ("reduce_scatter" in of_weights) == (at == 1)
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step(), optimizer.zero_grad()
        return norm

    torch.set_default_device(None)
    data, reference, norms = even_rows(8), causal("llama"), []
    optimizer = torch.optim.AdamW(reference.parameters(), 0.01, eps=1e-4)
    for _ in range(2):
        reference(**collate(data)).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5))
        optimizer.step(), optimizer.zero_grad()

    fabric, model, optimizer = set_up(axes)
    assert_close(step(fabric, model, optimizer), norms[0], check_device=False)
    assert (
        fabric.all_reduce(torch.tensor(1.0), reduce_op="sum")
        == len(fabric.all_gather(1))
        == shares_of(fabric.strategy.mesh)
    )
    fabric.save(tmp_path / "a", {"model": model.state_dict(), "optimizer": optimizer, "step": 1, "note": "first"})
    fabric, model, optimizer = set_up({"dp": 4}, empty_init=True)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    assert fabric.load(tmp_path / "a", state) == {"note": "first"}
    assert_close((state["step"], step(fabric, model, optimizer)), (1, norms[1]), rtol=1e-4, atol=0, check_device=False)
    assert_same_weights(model, reference)
