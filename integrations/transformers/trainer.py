"""transformers' `Trainer`, running its one-process program on a parallelized model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shardmesh import checkpoint, collectives
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.integrations.sharding import is_blank, optimizers_following, plan_in, whole
from shardmesh.integrations.transformers import arguments, models, resuming
from shardmesh.integrations.transformers.accelerator import WholeBatches
from shardmesh.integrations.transformers.resuming import Generators, Position
from shardmesh.parallel import PlanError, forward_backward
from shardmesh.parallel.rows.axes import Axes


class Trainer(transformers.Trainer):
    """Trains on a mesh with the numbers that transformers' `Trainer` gives in one process. Every rank calls it alike.

    `per_device_*_batch_size` counts the rows of each data-parallel rank. Other arguments are transformers'.

    Args:
        model: Also the name or folder of a pretrained one, of which each rank then reads only its part.
        mesh: As for `parallelize`. By default `dp` over all ranks.
        parallel_options: Other arguments of `parallelize`, such as `ep` or `schedule`.
        pretrained: For a model on `meta`: the name or folder of its weights, True for its config's, or False for new.

    Raises:
        PlanError: For an argument that cannot be honoured.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
        >>> from shardmesh.integrations.transformers import Trainer
        >>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (8, 6))]
        >>> args = TrainingArguments("run", use_cpu=True, per_device_train_batch_size=2, num_train_epochs=1)
        >>> trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=rows, mesh=mesh)
        >>> trainer.train()
        {'train_runtime': ...}
        >>> print(trainer.state.global_step)  # 8 rows, and 2 for each of 2 ranks in a step.
        2
        >>> trainer.save_model("final")
    """

    # For a subclass whose own constructor calls this one without them: the mesh, its options and `pretrained`.
    _sharding: tuple[Any, Any, Any] | None = None
    _has_whole_sizes = False  # Whether such a one has multiplied the batch sizes already.

    def __init__(
        self,
        model: nn.Module | models.Name | None = None,
        args: transformers.TrainingArguments | None = None,
        *rest: Any,
        mesh: DeviceMesh | None = None,
        parallel_options: Mapping[str, Any] | None = None,
        pretrained: models.Name | bool | None = None,
        **others: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        mesh, parallel_options, pretrained = self._sharding or (mesh, parallel_options, pretrained)
        if isinstance(model, str | os.PathLike):
            model, pretrained = models.on_meta(model), True if pretrained is None else pretrained
        self._take_mesh(mesh, parallel_options, pretrained, model, args)
        self._stashed: list[Any] = []  # The running step's batches.
        self._position: Position | None = None  # Of the checkpoint that is being resumed.
        view = arguments.as_one_process(args, 1 if self._has_whole_sizes else self._shares)
        super().__init__(model, view, *rest, **others)
        arguments.require_honoured(args, bool(self.optimizer or self.optimizer_cls_and_kwargs))
        models.source_of(self.model, self._pretrained)

    def _take_mesh(self, mesh: Any, options: Any, pretrained: Any, model: Any, args: Any) -> None:
        arguments.require_honoured(args, has_own_optimizer=True)
        if plan := plan_in(model):
            if options or (mesh is not None and Axes.of(mesh).everyone != plan._program.axes.everyone):
                raise PlanError("the model is parallelized already, so leave out mesh and parallel_options")
            mesh = plan._program.axes.everyone
        elif mesh is None:
            mesh = init_device_mesh(args.device.type, (collectives.world().size,), mesh_dim_names=("dp",))
        seen, ranks = arguments.original(args).world_size, collectives.world().size
        if not seen == ranks == mesh.size():
            raise PlanError(
                f"the job has {ranks} ranks, the mesh {mesh.size()}, and accelerate sees {seen}; give a mesh of all "
                "ranks, and start them with `shardmesh run`, torchrun or `accelerate launch`"
            )
        if mesh.device_type != args.device.type:
            raise PlanError(f"the mesh is on {mesh.device_type}, but use_cpu={args.use_cpu} picks {args.device.type}")
        if (options or {}).get("local_batches") or (plan and plan._program.local_batches):
            raise PlanError("this Trainer cannot honour local_batches: it gives the model whole batches")
        self.mesh, self._shares, self._pretrained = mesh, models.shares_of(mesh), pretrained
        self._options = arguments.options_of(args) | dict(options or {})

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = WholeBatches
        self.gather_function = self.accelerator.gather_for_metrics

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there."""

    def _shard(self, loader: Any) -> None:
        """At the first use, after subclasses have had their way with the model."""
        was_blank = is_blank(self.model)
        if was_blank or not plan_in(self.model):
            with optimizers_following(filter(None, [self.optimizer]), self.model):
                if not plan_in(self.model):
                    models.shard(self.model, self.mesh, self._example(loader), self._options)
                if was_blank:
                    models.fill(self.model, models.source_of(self.model, self._pretrained), self.mesh.device)
        models.keep_names(self.model)

    def _example(self, loader: Any) -> Mapping[str, Any]:
        return {} if {"args", "kwargs"} & self._options.keys() else models.example_of(loader)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise PlanError("this Trainer has no hyperparameter_search; launch a job for each trial")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder, self._position = resume_from_checkpoint or None, None
        if folder is True:
            folder = CheckpointRanks.of(None, False).on_first(partial(resuming.newest_checkpoint, self.args.output_dir))
        if folder is not None:
            saved: dict[str, Any] = {"position": {}}
            checkpoint.load(saved, checkpoint_id=resuming.shards_in(folder))
            self._position = Position(**saved["position"])
        return super().train(folder and os.fspath(folder), *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._shard(dataloader)
        epochs, steps_an_epoch, *sizes, batches, steps = super().set_initial_training_values(args, dataloader)
        if self._position is not None and transformers.trainer_utils.has_length(dataloader):
            epochs, steps = self._position.lengths(args, self.get_total_train_batch_size(args), steps_an_epoch)
        self._batches_an_epoch = batches
        return epochs, steps_an_epoch, *sizes, batches, steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        if self._position is None:
            return start
        if self.args.ignore_data_skip:
            return self._position.epoch, 0
        steps = self._position.steps_into_epoch(self.get_total_train_batch_size(self.args))
        return self._position.epoch, steps * self.args.gradient_accumulation_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._stashed = []
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """A step's batches run together, with the last: they are the micro-batches of a pipeline."""
        model.train()
        self._stashed.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._stashed = self._stashed, []
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        factor = len(batches) if self._is_loss_a_part(num_items_in_batch) else 1

        def loss_of(_: nn.Module, batch: Any) -> tuple[Tensor, float]:
            with self.compute_loss_context_manager():
                return self.compute_loss(model, dict(batch), num_items_in_batch=num_items_in_batch) * factor, 1.0

        loss = forward_backward(model, *batches, loss_fn=loss_of, scaler=self.accelerator.scaler)
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return loss

    def _is_loss_a_part(self, items: Any) -> bool:
        """Whether a batch's loss is its part of the step's, and not its own mean."""
        if self.loss_is_scaled_for_ga is not None:
            return self.loss_is_scaled_for_ga
        return (self.model_accepts_loss_kwargs and items is not None) or self.compute_loss_func is not None

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[Any]:
        dtype = arguments.dtype_of(self.args)
        return torch.autocast(self.mesh.device_type, dtype, enabled=dtype is not None, cache_enabled=False)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._shard(dataloader)
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Logits stay sharded and lazy for `preprocess_logits_for_metrics`."""
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        return *convert_to_fp32((whole(loss), logits)), labels

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = os.fspath(output_dir or self.args.output_dir)
        if is_blank(self.model):
            raise PlanError("the model has no weights before train, evaluate or predict")
        models.export(self.model, folder)
        CheckpointRanks.of(None, False).on_first(partial(self._save_beside_model, folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_beside_model(self, folder: str) -> None:
        if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
            processor.save_pretrained(folder)
        torch.save(arguments.original(self.args), os.path.join(folder, TRAINING_ARGS_NAME))

    def _optimizer_state(self) -> dict[str, Any]:
        scaler = {} if self.accelerator.scaler is None else {"scaler": self.accelerator.scaler}
        return {"optimizer": self.optimizer.optimizer, "scheduler": self.lr_scheduler, **scaler}

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        epoch, share = divmod(self.state.epoch or 0, 1)
        rows = round(share * self._batches_an_epoch) * self._train_batch_size
        state = {
            "model": resuming.weights_of(self.model, self.optimizer),
            "position": Position(self.state.global_step, int(epoch), rows)._asdict(),
            "generators": Generators(self.mesh.device),
            "has_optimizer": not self.args.save_only_model,
            **({} if self.args.save_only_model else self._optimizer_state()),
        }
        folder = os.path.join(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        checkpoint.save(state, checkpoint_id=os.path.join(folder, resuming.SHARDS))
        super()._save_checkpoint(model, trial)
        collectives.world().barrier()  # The first rank ends the folder, and removes old ones.

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        saved, shards = {"has_optimizer": False}, resuming.shards_in(folder)
        checkpoint.load(saved, checkpoint_id=shards)
        if not saved["has_optimizer"]:
            warnings.warn(f"{folder} was saved with save_only_model, so the optimizer starts anew", stacklevel=2)
        state = self._optimizer_state() if saved["has_optimizer"] else {}
        checkpoint.load({"model": resuming.weights_of(self.model, self.optimizer), **state}, checkpoint_id=shards)

    def _load_rng_state(self, folder: str) -> None:
        state = {"generators": Generators(self.mesh.device)}
        checkpoint.load(state, checkpoint_id=resuming.shards_in(folder), from_rank=0)

    def _load_best_model(self) -> None:
        shards = resuming.shards_in(self.state.best_model_checkpoint)
        checkpoint.load({"model": resuming.weights_of(self.model, self.optimizer)}, checkpoint_id=shards)

    def _is_in_the_shards(self, *args: Any) -> None:
        """In place of the methods that write and read a file of one process."""

    _save_optimizer_and_scheduler = _save_rng_state = _save_scaler = _is_in_the_shards
    _load_from_checkpoint = _load_scaler = _is_in_the_shards
