"""`TrainingArguments` on a mesh: those that cannot be honoured, and the sizes of whole batches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from shardmesh.parallel import MixedPrecisionPolicy, PlanError

_REFUSED = {
    "deepspeed": "the mesh shards the model",
    "fsdp": "the mesh shards the model",
    "parallelism_config": "give its axes to the mesh",
    "auto_find_batch_size": "one rank alone may run out of memory; see shardmesh.parallel.estimate",
    "use_liger_kernel": "its kernels take no sharded tensors; the loss is computed in slices anyway",
    "bf16_full_eval": "use bf16",
    "fp16_full_eval": "use fp16",
    "save_on_each_node": "all ranks write one checkpoint, to storage that they share",
    "enable_jit_checkpoint": "it would save from one rank alone",
    "torch_compile_mode": "blocks are compiled in the default mode",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")


def require_honoured(args: TrainingArguments, has_own_optimizer: bool) -> None:
    if found := list(_refusals(args, has_own_optimizer)):
        raise PlanError("this Trainer cannot honour " + "; nor ".join(f"{name}: {why}" for name, why in found))


def _refusals(args: Any, has_own_optimizer: bool) -> Iterator[tuple[str, str]]:
    yield from ((name, why) for name, why in _REFUSED.items() if getattr(args, name))
    if args.torch_compile and args.torch_compile_backend != "inductor":
        yield "torch_compile_backend", "blocks are compiled by inductor"
    if not has_own_optimizer and args.optim not in _OPTIMIZERS:
        yield f"optim={args.optim.value!r}", f"use one of {', '.join(_OPTIMIZERS)}, or optimizer_cls_and_kwargs"
    if args.train_sampling_strategy == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance'", "every share gets equally many rows"
    if not args.average_tokens_across_devices:
        yield "average_tokens_across_devices=False", "the loss is the whole batch's"
    if not args.dataloader_in_order:
        yield "dataloader_in_order=False", "all ranks must get the same batches"
    if "underflow_overflow" in args.debug:
        yield "debug='underflow_overflow'", "see shardmesh.parallel.verify"
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            yield f"accelerator_config's {name}", "batch sizes count the rows of each data-parallel rank"


def dtype_of(args: TrainingArguments) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def options_of(args: TrainingArguments) -> dict[str, Any]:
    """For `parallelize`."""
    dtype = dtype_of(args)
    return {"compile": args.torch_compile, "mp_policy": dtype and MixedPrecisionPolicy(dtype, torch.float32)}


def as_one_process(args: TrainingArguments, shares: int) -> TrainingArguments:
    """The same object, as a loop must see it that runs on whole batches. Who logs and who saves stays as it is."""
    plain: type = type(original(args))
    view = object.__new__(_view_class(plain, shares))
    view.__dict__ = args.__dict__
    return view


def original(args: TrainingArguments) -> TrainingArguments:
    """What `as_one_process` was given, or its equal."""
    plain = object.__new__(getattr(args, "_plain_class", type(args)))
    plain.__dict__ = args.__dict__
    return plain


@cache
def _view_class(plain: type[TrainingArguments], shares: int) -> type[TrainingArguments]:
    members = {
        "_plain_class": plain,
        "world_size": 1,
        "parallel_mode": ParallelMode.NOT_PARALLEL,
        "n_gpu": property(lambda self: min(self._n_gpu, 1)),
        "train_batch_size": property(lambda self: self.per_device_train_batch_size * shares),
        "eval_batch_size": property(lambda self: self.per_device_eval_batch_size * shares),
        "main_process_first": lambda self, *args, **kwargs: original(self).main_process_first(*args, **kwargs),
        "__reduce_ex__": lambda self, _: (plain.__new__, (plain,), self.__dict__),
    }
    return type(plain.__name__, (plain,), members)
