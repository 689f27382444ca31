"""A stock trainer in one process, beside ours on the same global batches."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState
from torch.testing import assert_close

from shardmesh.integrations.sharding import whole
from shardmesh.integrations.transformers import Trainer
from tests.parallel.context.support import WORDS

SETTINGS = {
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "warmup_steps": 1,
    "max_grad_norm": 0.5,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "dataloader_pin_memory": False,
    "report_to": [],
    "disable_tqdm": True,
}
_OF_A_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def samples(count):
    """Of different lengths, and with different numbers of targets."""
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(3, WORDS, (6 + at % 7,), generator=generator, device="cpu").tolist() for at in range(count)]
    return [{"input_ids": ids, "labels": [-100] * (at % 5) + ids[at % 5 :]} for at, ids in enumerate(rows)]


def collate(rows):
    def padded(key, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key], device="cpu") for row in rows], True, filler)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "labels": padded("labels", -100), "attention_mask": (ids != 0).long()}


def shares_of(mesh):
    return mesh.size() // torch.Size(mesh.size(x) for x in mesh.mesh_dim_names if x in ("pp", "cp", "tp")).numel()


def arguments(mesh, folder, rows=4, shares=None, kind=transformers.TrainingArguments, **settings):
    """`rows` are those of a whole batch."""
    torch.set_default_device(None)  # Samplers draw on the CPU.
    each = rows // (shares or shares_of(mesh))
    sizes = {"per_device_train_batch_size": each, "per_device_eval_batch_size": each}
    return kind(str(folder), use_cpu=mesh.device_type == "cpu", **SETTINGS | sizes | settings)


def ours(mesh, model, folder, settings=(), **given):
    given = {"data_collator": collate, "train_dataset": samples(19)} | given
    model = copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model
    return Trainer(model, arguments(mesh, folder, **dict(settings)), mesh=mesh, **given)


@contextmanager
def one_process():
    with mock.patch.dict(os.environ), mock.patch("torch.distributed.is_initialized", return_value=False):
        for name in _OF_A_JOB:
            os.environ.pop(name, None)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def stock(mesh, model, folder, settings=(), kind=transformers.Trainer, **given):
    """Each rank runs its own."""
    given = {"data_collator": collate, "train_dataset": samples(19)} | given
    with one_process():
        args = arguments(mesh, folder / f"stock-{mesh.get_rank()}", shares=1, **dict(settings))
        yield kind(copy.deepcopy(model), args=args, **given)


def trained_alone(*args, **kwargs):
    with stock(*args, **kwargs) as trainer:
        trainer.train()
    return trainer


def logs(trainer):
    """Without the times."""
    history = trainer.state.log_history
    return [{key: x for key, x in log.items() if not key.endswith(("time", "second"))} for log in history]


def assert_same_weights(model, reference):
    got, want = whole(model.state_dict()), reference.state_dict()
    assert_close(dict(got), dict(want), rtol=1e-3, atol=2e-4, check_device=False)


def assert_same_run(trainer, reference):
    assert_close(logs(trainer), logs(reference), rtol=1e-3, atol=1e-5)
    assert_same_weights(trainer.model, reference.model)
