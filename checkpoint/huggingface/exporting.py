"""`export_pretrained`: a sharded model, as a folder that `from_pretrained` opens."""

import contextlib
import copy
import functools
import json
import logging
import re
import secrets
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardmesh.checkpoint.errors import CheckpointError, explained, listing
from shardmesh.checkpoint.format.datafile import Piece, Staging, encode_header, widest_first
from shardmesh.checkpoint.format.dtypes import CODES
from shardmesh.checkpoint.format.index import digest
from shardmesh.checkpoint.huggingface.arrangement import Arrangement
from shardmesh.checkpoint.huggingface.files import MAP_NAME, SINGLE_NAME
from shardmesh.checkpoint.huggingface.gathering import Gathering
from shardmesh.checkpoint.huggingface.key_mapping import as_saved, changed_on_load, plain_class
from shardmesh.checkpoint.huggingface.tracing import Traced
from shardmesh.checkpoint.io.storage import Location, Write, open_folder
from shardmesh.checkpoint.ranks import AnyGroup, CheckpointRanks
from shardmesh.checkpoint.saving.committing import discard
from shardmesh.checkpoint.state.adapters import is_adapted
from shardmesh.checkpoint.state.generation_config import GENERATION_NAME, generation_config_of
from shardmesh.checkpoint.state.names import unwrapped
from shardmesh.checkpoint.state.shards import Local, check_tensor, is_held, settled
from shardmesh.checkpoint.state.transformers_models import declared_ties, is_transformers
from shardmesh.checkpoint.state_dict import get_model_state_dict
from shardmesh.dtensor import DTensor

logger = logging.getLogger("shardmesh.checkpoint")

_WEIGHTS_NAME = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# An export's drafts, and the lock that it holds while it is under way.
_DRAFT_NAME = re.compile(r"\.export-([0-9a-f]{16})-.*")


def export_pretrained(
    model: nn.Module,
    path: Location,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int = 5_000_000_000,
    save_original_format: bool | None = None,
    process_group: AnyGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Write a model, however it is sharded, as a Hugging Face folder. Every rank must call this.

    The first rank gathers and writes a few megabytes at a time. A transformers model gets its
    `config.json` and `generation_config.json`. An earlier export in the folder is replaced; other files stay.

    Args:
        model: The model to write.
        path: A folder or fsspec URL.
        dtype: Convert floating-point tensors to this; by default each keeps its own.
        max_shard_size: The most bytes in one file, unless a single tensor has more.
        save_original_format: Write the names and shapes that `save_pretrained` does, such as one tensor for each
            expert. If false, write those of the model's state dict. By default it is true only if `ep=` has split
            the experts, or if `from_pretrained` would not open the model's own names.
        process_group: The ranks that export together; by default the whole job.
        no_dist: Export from this process alone.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> model = fully_shard(LlamaForCausalLM(config), mesh=mesh)
        >>> checkpoint.export_pretrained(model, "export", dtype=torch.bfloat16)
        >>> opened = LlamaForCausalLM.from_pretrained("export")
        >>> print(opened.dtype, opened.lm_head.weight.shape)
        torch.bfloat16 torch.Size([50, 64])
    """
    ranks = CheckpointRanks.of(process_group, no_dist)
    export = _Export(unwrapped(model), path, dtype, ranks)
    if len(set(ranks.stage(lambda: export.plan(max_shard_size, save_original_format)))) > 1:
        raise CheckpointError("the ranks' models have different keys, shapes or dtypes; all must export the same model")
    ranks.stage(export.settle)
    with contextlib.closing(export):
        ranks.on_first(export.begin)
        for name in export.files:
            ranks.stage(functools.partial(export.write, name))
        ranks.settle()
        ranks.on_first(export.commit)


def _lock_name(export_id: str) -> str:
    return f".export-{export_id}-lock"


class _Export:
    """One rank's side of it. Each public method is a stage."""

    def __init__(self, model: nn.Module, path: Location, dtype: torch.dtype | None, ranks: CheckpointRanks) -> None:
        self._model, self._path, self._dtype, self._ranks = model, path, dtype, ranks
        self._id, self._staging = secrets.token_hex(8), Staging()
        self.drafts: dict[str, str] = {}
        self._cleanup = contextlib.ExitStack()

    def plan(self, limit: int, original: bool | None) -> str:
        self._ranks.require_real_ranks()
        if is_adapted(self._model):
            raise CheckpointError(
                "this model has peft's adapters; call shardmesh.integrations.peft.export_adapter for those, or export "
                "what merge_and_unload() returns"
            )
        if self._dtype is not None and not (self._dtype in CODES and self._dtype.is_floating_point):
            raise CheckpointError(f"dtype must be a floating-point dtype such as torch.bfloat16, not {self._dtype!r}")
        if not isinstance(limit, int) or limit < 1:
            raise CheckpointError(f"max_shard_size is a number of bytes, such as 5_000_000_000, not {limit!r}")
        self.folder, self._state = open_folder(self._path), self._tensors()
        self._saved = self._to_save(original)
        groups: list[list[Piece]] = [[]]
        used = 0
        for key, tensor in self._saved.items():
            piece = Piece(key, self._dtype_of(tensor), tuple(tensor.shape), tuple)
            if groups[-1] and used + piece.nbytes > limit:
                groups.append([])
                used = 0
            groups[-1].append(piece)
            used += piece.nbytes
        names = [f"model-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
        self.files = dict(zip(names if len(groups) > 1 else [SINGLE_NAME], map(widest_first, groups), strict=True))
        self._headers = {name: encode_header(pieces, CODES, {"format": "pt"}) for name, pieces in self.files.items()}
        return digest(b"".join(self._headers.values()))

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = get_model_state_dict(self._model)
        members = set(self._ranks.group.ranks) if self._ranks.group else None
        for key, tensor in state.items():
            if not isinstance(tensor, torch.Tensor):
                raise CheckpointError(f"{key!r} is a {type(tensor).__name__}, and safetensors holds only tensors")
            check_tensor(key, tensor)
            holders = tensor.device_mesh.group().ranks if isinstance(tensor, DTensor) else ()
            if len(holders) > 1 and not (members and members.issuperset(holders)):
                raise CheckpointError(f"{key!r} is sharded over ranks {listing(holders)}, which must all export it")
            if self._ranks.rank == 0 and not is_held(tensor):
                raise CheckpointError(f"{key!r} is on a mesh without the first rank, which writes the files")
        for key, first in declared_ties(self._model).items():
            if key in state and first in state and Local.of(state[key]).identity() == Local.of(state[first]).identity():
                del state[key]
        return state

    def _dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def _to_save(self, original: bool | None) -> dict[str, Traced]:
        """The files' tensors, in a form that `from_pretrained` is known to turn back into the model's."""
        own = {key: Traced(Arrangement.of(key, tensor.shape), tensor.dtype) for key, tensor in self._state.items()}
        if not is_transformers(self._model):
            return own
        obstacle, problem = None, self._problem_of_own_names(own)
        if original is None:
            original = problem is not None or any("_parallel_experts" in vars(x) for x in self._model.modules())
        if original:
            try:
                saved = as_saved(self._model, own)
                if not (changed := changed_on_load(self._model, saved, own)):
                    return saved
                obstacle = f"from_pretrained would not get {listing(changed)} back from the original format"
            except CheckpointError as error:
                obstacle = str(error)
        if problem and obstacle is None:
            raise CheckpointError(f"under the model's own names, {problem}; pass save_original_format=True")
        if problem:
            raise CheckpointError(
                f"{obstacle}, and under the model's own names {problem}; gather the model with get_model_state_dict "
                "and full_state_dict=True, and pass that to its own save_pretrained"
            )
        if obstacle and self._ranks.rank == 0:
            logger.warning("%s gets the model's own names and shapes: %s", self.folder, obstacle)
        return own

    def _problem_of_own_names(self, own: dict[str, Traced]) -> str | None:
        try:
            changed = changed_on_load(self._model, own, own)
        except CheckpointError as error:
            return str(error)
        return f"from_pretrained would convert {listing(changed)} again" if changed else None

    def settle(self) -> None:
        """All-reduces any tensor that is a pending sum."""
        self._gathering = Gathering({key: settled(tensor) for key, tensor in self._state.items()}, self._ranks)

    @contextlib.contextmanager
    def _draft(self, name: str) -> Iterator[Write]:
        self.drafts[name] = f".export-{self._id}-{name}.draft"
        with explained(f"write {self.folder.path(name)}"), self.folder.create(self.drafts[name]) as write:
            yield write

    def begin(self) -> None:
        with explained(f"make the folder {self.folder}"):
            self.folder.make()
            self._earlier = self.folder.files()
            self._cleanup.callback(lambda: discard(self.folder, [*self.drafts.values(), _lock_name(self._id)]))
            self._cleanup.enter_context(self.folder.hold(_lock_name(self._id)))
        for name, text in self._texts():
            with self._draft(name) as write:
                write(text.encode())

    def _texts(self) -> Iterator[tuple[str, str]]:
        pieces = {piece.name: (piece, name) for name, pieces in self.files.items() for piece in pieces}
        if is_transformers(self._model):
            config: Any = copy.deepcopy(self._model.config)
            config.architectures = [plain_class(self._model).__name__]
            dtypes = map(self._dtype_of, self._state.values())
            _set_dtype(config, next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32))
            yield "config.json", config.to_json_string()
            if (generation := generation_config_of(self._model)) is not None:
                yield GENERATION_NAME, generation.to_json_string()
        if len(self.files) > 1:
            size = sum(piece.nbytes for piece, _ in pieces.values())
            places = {key: name for key, (_, name) in sorted(pieces.items())}
            yield MAP_NAME, json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2) + "\n"

    def write(self, name: str) -> None:
        """Gathers the file's tensors on the first rank. If writing fails, this rank still takes part in the rest."""
        tensors = self._gathering.stream((self._saved[p.name].arrangement, p.dtype) for p in self.files[name])
        try:
            if self._ranks.rank == 0:
                with self._draft(name) as write:
                    write(self._headers[name])
                    for tensor in tensors:
                        for data in self._staging.stream(tensor):
                            write(data)
        finally:
            for _ in tensors:
                pass

    def commit(self) -> None:
        """The file that a reader starts from comes last, so no reader ever sees a mixture of two exports."""
        entry = MAP_NAME if len(self.files) > 1 else SINGLE_NAME
        with explained(f"finish the export in {self.folder}"):
            if lost := [name for name, draft in self.drafts.items() if not self.folder.has(draft)]:
                raise CheckpointError(
                    f"the drafts of {listing(lost)} were removed from {self.folder}; only one job at a time may "
                    "export to a folder"
                )
            # Both entries by name, since a listing may lack one, and a reader would start from it.
            old = {SINGLE_NAME, MAP_NAME, *filter(_WEIGHTS_NAME.fullmatch, self.folder.files())} - set(self.drafts)
            if entry == MAP_NAME:
                self.folder.remove(MAP_NAME)
            for name in sorted(self.drafts, key=lambda name: name == entry):
                self.folder.rename(self.drafts[name], name)
                del self.drafts[name]
            for name in (*old, *filter(self._is_abandoned, self._earlier)):
                self.folder.remove(name)
        self.close()

    def _is_abandoned(self, name: str) -> bool:
        found = _DRAFT_NAME.fullmatch(name)
        return found is not None and not self.folder.is_held(_lock_name(found[1]))

    def close(self) -> None:
        """Give up the lock, and remove the drafts that are left."""
        self._cleanup.close()


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in getattr(config, "sub_configs", ()):
        if (inner := getattr(config, name, None)) is not None:
            _set_dtype(inner, dtype)
