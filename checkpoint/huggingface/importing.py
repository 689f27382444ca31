"""`load_pretrained`: a Hugging Face folder, straight into a sharded model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.format.boxes import Box, shape_of, slices, within
from shardmesh.checkpoint.format.datafile import Stored, open_foreign_file
from shardmesh.checkpoint.format.dtypes import convertible
from shardmesh.checkpoint.format.index import digest
from shardmesh.checkpoint.huggingface.arrangement import Arrangement
from shardmesh.checkpoint.huggingface.files import stored_tensors
from shardmesh.checkpoint.huggingface.key_mapping import as_loaded
from shardmesh.checkpoint.huggingface.tracing import Traced
from shardmesh.checkpoint.io.storage import Location, open_file, open_folder
from shardmesh.checkpoint.loading.reading import Read
from shardmesh.checkpoint.loading.stages import Ties, fill
from shardmesh.checkpoint.ranks import AnyGroup, CheckpointRanks
from shardmesh.checkpoint.state.buffers import restore_buffers
from shardmesh.checkpoint.state.generation_config import adopt_generation_config, read_generation_config
from shardmesh.checkpoint.state.materializing import default_device, materialize
from shardmesh.checkpoint.state.names import plain_keys, plain_name, unwrapped
from shardmesh.checkpoint.state.shards import Local, check_target, is_held
from shardmesh.checkpoint.state.transformers_models import declared_ties, is_ignorable, is_transformers
from shardmesh.checkpoint.torch_private import IncompatibleKeys
from shardmesh.dtensor import DTensor


def load_pretrained(
    model: nn.Module,
    path: Location,
    *,
    strict: bool = True,
    device: torch.device | str | None = None,
    process_group: AnyGroup | None = None,
    no_dist: bool = False,
) -> IncompatibleKeys:
    """Fill a model from a Hugging Face folder of safetensors. Every rank calls this, and reads only its own part.

    The model may be sharded in any way, and may be on the meta device. It keeps its dtypes and its tied weights.
    A transformers model takes the folder's `generation_config.json`.

    Args:
        model: The model to fill. Its keys may have a base model's prefix that the files lack, or the reverse.
        path: A folder or fsspec URL, or one `.safetensors` file.
        strict: If false, allow keys that only the model or only the files have. Those of the model keep their
            values, or if they were on meta are initialized by their modules. Another model's files still raise.
        device: Where tensors on meta are made; by default the device of the model's mesh.
        process_group: The ranks that load together; by default the whole job.
        no_dist: Load in this process alone.

    Returns:
        The `missing_keys` and `unexpected_keys`, as `load_state_dict` does.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> checkpoint.export_pretrained(LlamaForCausalLM(config), "base")  # In place of a download.
        >>> with torch.device("meta"):
        ...     model = LlamaForCausalLM(config)
        >>> fully_shard(model, mesh=mesh)
        >>> checkpoint.load_pretrained(model, "base")
        >>> print(model.lm_head.weight.device, model.lm_head.weight.to_local().shape)
        cpu torch.Size([25, 64])
    """
    ranks, load = CheckpointRanks.of(process_group, no_dist), _PretrainedLoad(unwrapped(model), path, strict)
    if len(set(ranks.stage(load.match))) > 1:
        raise CheckpointError(f"the ranks see different tensors in {path}; all must load the same model")
    ranks.stage(lambda: load.allocate(default_device(model) if device is None else torch.device(device)))
    ranks.stage(load.read)
    return load.found


class _PretrainedLoad:
    """One rank's side of it. Each public method is a stage."""

    def __init__(self, model: nn.Module, path: Location, strict: bool) -> None:
        self._model, self._path, self._strict = model, path, strict
        self._generation: Any = None

    def _state(self) -> dict[str, Any]:
        return {plain_name(self._model, key): value for key, value in self._model.state_dict(keep_vars=True).items()}

    def match(self) -> str:
        model = self._model
        if str(self._path).endswith(".safetensors"):
            self._folder, name = open_file(self._path)
            stored = open_foreign_file(self._folder, name)
        else:
            self._folder = open_folder(self._path)
            stored = stored_tensors(self._folder)
            self._generation = read_generation_config(self._folder, model)
        state = {key: value for key, value in self._state().items() if isinstance(value, torch.Tensor)}
        unsaved = {plain_name(model, key) for key, _ in model.named_buffers(remove_duplicate=False)} - set(state)
        traced = {name: Traced(Arrangement.of(name, each.shape), each.dtype) for name, each in stored.items()}
        sources, unplaced = as_loaded(model, traced, {*state, *unsaved})
        self._stored = stored
        self._sources = {key: source.arrangement for key, source in sources.items() if key in state}
        self._follow_ties(state)
        self._absent = [key for key in state if key not in self._sources]
        self.found = IncompatibleKeys(
            [key for key in self._absent if not is_ignorable(model, key, "missing")],
            [name for name in unplaced if not is_ignorable(model, name, "unexpected")],
        )
        if problems := list(self._problems(state)):
            raise CheckpointError(f"the model does not fit {self._path}: {'; '.join(problems[:6])}")
        return digest(repr(sorted(stored.items())).encode())

    def _follow_ties(self, state: dict[str, torch.Tensor]) -> None:
        """Files hold a tied weight under only one of its names."""
        by_tensor = {state[key]: source for key, source in self._sources.items()}
        self._sources |= {k: by_tensor[t] for k, t in state.items() if k not in self._sources and t in by_tensor}
        # `to_empty` unties plain parameters, which the model's configuration still says are one.
        self._untied = []
        for key, first in declared_ties(self._model).items():
            if key in state and key not in self._sources and first in self._sources:
                self._sources[key] = self._sources[first]
                if not isinstance(state[key], DTensor) and not isinstance(state[first], DTensor):
                    self._untied.append((key, first))

    def _are_related(self, state: dict[str, torch.Tensor]) -> bool:
        """Whether the files are this model's at all. Any two models may share the name of a head, or of a buffer."""
        if not self.found.unexpected_keys:
            return bool(self._sources)
        body = self._model.base_model if is_transformers(self._model) else self._model
        assert isinstance(body, nn.Module)
        weights = set(body.parameters())
        # A head that is tied to the body's embedding is still just a head.
        get_head = getattr(self._model, "get_output_embeddings", lambda: None)
        weights -= set(head.parameters()) if (head := get_head()) is not None else set()
        return any(state[key] in weights for key in self._sources) if weights else bool(self._sources)

    def _problems(self, state: dict[str, torch.Tensor]) -> Iterator[str]:
        related = self._are_related(state)
        advice = "; pass strict=False if that is meant" * related
        if self.found.missing_keys and (self._strict or not related):
            yield f"the files lack {listing(self.found.missing_keys)}{advice * (not self.found.unexpected_keys)}"
        if self.found.unexpected_keys and (self._strict or not related):
            yield f"the model has no {listing(self.found.unexpected_keys)}{advice}"
        for key, source in self._sources.items():
            tensor, stored = state[key], [self._stored[part.name] for part in source.parts]
            file = stored[0].file if stored else "the files"
            if source.shape != tensor.shape:
                yield f"{key!r} has shape {tuple(tensor.shape)} here, and {source.shape} in {file}"
            for dtype in {each.dtype for each in stored}:
                if not convertible(dtype, tensor.dtype):
                    yield f"{key!r} has dtype {tensor.dtype} here, and {dtype} in {file}"

    def allocate(self, device: torch.device) -> None:
        own = plain_keys(self._model, self._model.state_dict(keep_vars=True))
        places = {key: name.rpartition(".") for key, name in own.items()}
        for pair in self._untied:
            place, earlier = ((self._model.get_submodule(places[key][0]), places[key][2]) for key in pair)
            setattr(*place, getattr(*earlier))
        materialize(self._model, device, {own[key] for key in self._absent})

    def read(self) -> None:
        state = self._state()
        reads: list[Read] = []
        targets = {key: state[key] for key in self._sources if is_held(state[key])}
        for key, tensor in targets.items():
            check_target(key, tensor)
        ties = Ties(targets.values())
        for key, tensor in targets.items():
            source = self._sources[key]
            local = ties.target(key, repr(source.parts[:1]), Local.of(tensor))
            for box, view in local.boxes() if local else ():
                reads += _reads(source, self._stored, box, view)
        fill(self._folder, reads, ties, targets.values())
        # Nothing is copied, but the load's hooks run: FSDP drops what it had gathered of the old weights.
        self._model.load_state_dict(self._model.state_dict(), strict=False)
        restore_buffers(self._model)
        if self._generation is not None:
            adopt_generation_config(self._model, self._generation)


def _reads(source: Arrangement, stored: dict[str, Stored], box: Box, view: torch.Tensor) -> Iterator[Read]:
    """The reads that put `box` of a tensor in `view`, and touch no other element of the files."""
    if source.has_gaps:
        with torch.inference_mode():
            view.zero_()
    for part in source.inside(box):
        for piece, dense in part.dense(stored[part.name].shape):
            target = view[slices(within(piece.box, box))].view([factor.size for factor in piece.walk])
            target = target.permute(dense.order).view(shape_of(dense.box))
            yield Read(part.name, stored[part.name]._replace(shape=dense.shape), dense.box, target)
