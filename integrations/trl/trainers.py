"""TRL's trainers over ours. Each runs TRL's one-process program, on whole batches."""

from __future__ import annotations

import copy
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest import mock

import torch
import trl
from accelerate import DistributedType, PartialState
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.integrations.sharding import is_blank, plan_in, whole
from shardmesh.integrations.transformers import Trainer, models
from shardmesh.integrations.trl.rollouts import rolled_out
from shardmesh.integrations.trl.scores import give_scores
from shardmesh.parallel import PlanError


class _OnMesh:
    """It comes before TRL's class, which in turn comes before our `Trainer`."""

    _host: ClassVar[type]
    _refused: ClassVar[dict[str, str]] = {"activation_offloading": "give parallel_options offload_inputs"}
    _sharding: tuple[Any, Any, Any] | None
    model: nn.Module

    def __init__(
        self,
        *args: Any,
        mesh: DeviceMesh | None = None,
        parallel_options: Mapping[str, Any] | None = None,
        pretrained: models.Name | bool | None = None,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(self._host).bind(*args, **kwargs).arguments
        if plan_in(given["model"]):
            raise PlanError(f"{type(self).__name__} shards the model itself, after TRL has changed it")
        for name, why in self._refused.items():
            if getattr(given.get("args"), name, None):
                raise PlanError(f"this {type(self).__name__} cannot honour {name}: {why}")
        is_named = isinstance(given["model"], str) and pretrained is None
        self._sharding = mesh, parallel_options, is_named or pretrained
        # TRL would load the model and its reference whole.
        with mock.patch.object(sys.modules[self._host.__module__], "create_model_from_path", _on_meta):
            super().__init__(**self._adjusted(given, mesh))
        for model in self._models():
            give_scores(model, getattr(self, "temperature", 1.0), getattr(self, "_entropy_bonus_enabled", False))

    def _adjusted(self, given: dict[str, Any], mesh: DeviceMesh | None) -> dict[str, Any]:
        return given

    def _models(self) -> list[nn.Module]:
        return [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]

    def _shard(self: Any, loader: Any) -> None:
        super()._shard(loader)  # type: ignore[misc]
        for reference in (model for model in self._models()[1:] if not plan_in(model)):
            source = models.source_of(reference, is_blank(reference))
            models.shard(reference.requires_grad_(False).eval(), self.mesh, self._example(loader), self._options)
            if source is not None:
                models.fill(reference, source, self.mesh.device)


def _on_meta(name: str, **options: Any) -> nn.Module:
    if options.get("quantization_config") is not None:
        raise PlanError("this trainer cannot honour quantization_config; give it the quantised model itself")
    return models.on_meta(name, **{key: x for key, x in options.items() if key != "device_map"})


class SFTTrainer(_OnMesh, trl.SFTTrainer, Trainer):
    """TRL's `SFTTrainer` on a mesh. It also takes the `mesh`, `parallel_options` and `pretrained` of our `Trainer`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM
        >>> from trl import SFTConfig
        >>> from shardmesh.integrations.trl import SFTTrainer
        >>> tokenizer = GPT2Tokenizer({x: at for at, x in enumerate(["<|endoftext|>", *"12345+="])}, merges=[])
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> data = Dataset.from_dict({"text": ["1+1=2", "1+2=3", "2+2=4", "2+3=5"]})
        >>> args = SFTConfig("run", use_cpu=True, bf16=False, per_device_train_batch_size=1, num_train_epochs=1)
        >>> model = LlamaForCausalLM(config)
        >>> trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, mesh=mesh)
        >>> trainer.train()
        {'train_runtime': ...}
        >>> print(trainer.state.global_step)  # 4 texts, and 1 for each of 2 ranks in a step.
        2
    """

    _host = trl.SFTTrainer


class DPOTrainer(_OnMesh, trl.DPOTrainer, Trainer):
    """TRL's `DPOTrainer` on a mesh. It also takes the `mesh`, `parallel_options` and `pretrained` of our `Trainer`.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM
        >>> from trl import DPOConfig
        >>> from shardmesh.integrations.trl import DPOTrainer
        >>> tokenizer = GPT2Tokenizer({x: at for at, x in enumerate(["<|endoftext|>", *"12345+="])}, merges=[])
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> checkpoint.export_pretrained(LlamaForCausalLM(config), "base")  # In place of a download.
        >>> data = Dataset.from_dict({"prompt": ["1+1=", "2+2="], "chosen": ["2", "4"], "rejected": ["3", "5"]})
        >>> args = DPOConfig("run", use_cpu=True, bf16=False, per_device_train_batch_size=1, max_steps=1)
        >>> trainer = DPOTrainer("base", args=args, train_dataset=data, processing_class=tokenizer, mesh=mesh)
        >>> result = trainer.train()
        {'train_runtime': ...}
        >>> print(f"{result.training_loss:.3f}")  # log 2, since the model starts as its reference.
        0.693
    """

    _host = trl.DPOTrainer
    _refused = _OnMesh._refused | {"precompute_ref_log_probs": "it would run before the model is sharded"}

    def _prepare_inputs(self, inputs: Any) -> Any:
        """The reference runs first, since a pipeline's schedule has room for only one model."""
        inputs, self.precompute_ref_logps = super()._prepare_inputs(inputs), True
        chosen, rejected = whole(self.compute_ref_log_probs(self.ref_model or self.model, inputs))
        return {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}


class GRPOTrainer(_OnMesh, trl.GRPOTrainer, Trainer):
    """TRL's `GRPOTrainer` on a mesh. It also takes the `mesh`, `parallel_options` and `pretrained` of our `Trainer`.

    Each data-parallel rank samples its part of the completions. `trainer.args` has the sizes of whole batches.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM
        >>> from trl import GRPOConfig
        >>> from shardmesh.integrations.trl import GRPOTrainer
        >>> def brevity(completions, **others):
        ...     return [-float(len(text)) for text in completions]
        >>> tokenizer = GPT2Tokenizer({x: at for at, x in enumerate(["<|endoftext|>", *"12345+="])}, merges=[])
        >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> data = Dataset.from_dict({"prompt": ["1+1=", "2+2="]})
        >>> sizes = {"per_device_train_batch_size": 2, "num_generations": 4, "max_completion_length": 3}
        >>> args = GRPOConfig("run", use_cpu=True, bf16=False, max_steps=1, **sizes)
        >>> model = LlamaForCausalLM(config)
        >>> trainer = GRPOTrainer(model, brevity, args, train_dataset=data, processing_class=tokenizer, mesh=mesh)
        >>> trainer.train()
        {'train_runtime': ...}
        >>> print(trainer.args.generation_batch_size)  # Each rank has sampled 2 of these completions.
        4
    """

    _host = trl.GRPOTrainer
    _refused = _OnMesh._refused | {
        "use_vllm": "rollouts come from the sharded model itself",
        "use_transformers_continuous_batching": "rollouts come from generate",
        "cast_lm_head_to_fp32": "the output layer computes in the dtype of the others",
    }

    def _adjusted(self, given: dict[str, Any], mesh: DeviceMesh | None) -> dict[str, Any]:
        """TRL takes a device's batch for the whole one in many places, so here it is."""
        args = copy.copy(given.get("args") or trl.GRPOConfig("tmp_trainer"))
        shares = args.world_size if mesh is None else models.shares_of(mesh)
        if shares != args.world_size and args.steps_per_generation != args.gradient_accumulation_steps:
            warnings.warn("on this mesh generation_batch_size follows from steps_per_generation", stacklevel=3)
        args.per_device_train_batch_size *= shares
        args.per_device_eval_batch_size *= shares
        args.generation_batch_size = args.per_device_train_batch_size * args.steps_per_generation
        if args.generation_batch_size % args.num_generations:
            raise PlanError(
                f"{shares} data-parallel ranks sample {args.generation_batch_size} completions at a time, which "
                f"num_generations={args.num_generations} does not divide"
            )
        self._has_whole_sizes = True
        return given | {"args": args}

    def _example(self: Any, loader: Any) -> Mapping[str, Any]:
        ids = torch.arange(1, 17).view(2, 8) % self.model.config.get_text_config().vocab_size
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        with _without_other_processes():
            return whole(super()._generate_and_score_completions(inputs))

    def _generate_single_turn(self, prompt_ids: list[Any], images: Any, num_generations: int) -> Any:
        generate = super()._generate_single_turn

        def own(rows: list[int]) -> list[Any]:
            return generate([prompt_ids[at] for at in rows], images and [images[at] for at in rows], num_generations)[0]

        return rolled_out(self.model, len(prompt_ids), own), None, None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        scores = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return scores if torch.is_grad_enabled() else whole(scores)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """The first rank's, in case a reward is noisy."""
        self.mesh.group().broadcast(rewards := super()._calculate_rewards(*args, **kwargs).contiguous())
        return rewards


@contextmanager
def _without_other_processes() -> Iterator[None]:
    """For TRL's direct calls of accelerate's `gather`, which would repeat the whole batch for each rank."""
    state = PartialState()
    before, state.distributed_type = state.distributed_type, DistributedType.NO
    try:
        yield
    finally:
        state.distributed_type = before
