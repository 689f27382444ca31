"""What a Hugging Face folder holds, and which of its tensors go where in a model.

transformers is imported only for a model that is already one of its own.
"""

import collections
import contextlib
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from shardmesh.checkpoint.boxes import Box, Shape, whole
from shardmesh.checkpoint.datafile import Stored, open_foreign_file
from shardmesh.checkpoint.errors import CheckpointError, DamagedCheckpointError, explained, listing
from shardmesh.checkpoint.index import INDEX_NAME, MAX_INDEX_BYTES
from shardmesh.checkpoint.storage import Folder

SINGLE_NAME = "model.safetensors"
MAP_NAME = "model.safetensors.index.json"

# Buffers that older releases of transformers saved, and that models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def stored_tensors(folder: Folder) -> dict[str, Stored]:
    """Every tensor of the model in a folder, from the headers alone."""
    with explained(f"list {folder}"):
        sizes = folder.files()
    # transformers, too, prefers the single file where a folder has both.
    if SINGLE_NAME in sizes:
        return open_foreign_file(folder, SINGLE_NAME)
    maps = [MAP_NAME] if MAP_NAME in sizes else [name for name in sizes if name.endswith(".safetensors.index.json")]
    if len(maps) == 1:
        places = _weight_map(folder, maps[0], sizes[maps[0]])
        files = {name: open_foreign_file(folder, name) for name in dict.fromkeys(places.values())}
        for key, name in places.items():
            if key not in files[name]:
                raise DamagedCheckpointError(f"{folder.path(name)} lacks {key!r}, which {maps[0]} says that it has")
        return {key: files[name][key] for key, name in places.items()}
    names = sorted(name for name in sizes if name.endswith(".safetensors") and not name.startswith("."))
    if len(names) == 1 and INDEX_NAME not in sizes and not re.search(r"-of-\d+\.", names[0]):
        return open_foreign_file(folder, names[0])
    raise CheckpointError(f"{folder} has neither {SINGLE_NAME} nor {MAP_NAME}: {_instead(sizes, names)}")


def _instead(sizes: Collection[str], names: list[str]) -> str:
    if INDEX_NAME in sizes:
        return "it is a shardmesh checkpoint; use load"
    if names:
        return f"it has {listing(names)} and nothing that says which belong together"
    if any(name.endswith((".bin", ".pt", ".pth")) for name in sizes):
        return "its weights are pickles, which are never opened here; convert them to safetensors"
    return "it is empty or does not exist. For a model on the Hub, pass huggingface_hub.snapshot_download(name)"


def _weight_map(folder: Folder, name: str, size: int) -> dict[str, str]:
    with explained(f"read {folder.path(name)}"):
        try:
            places = json.loads(folder.read(name, 0, min(size, MAX_INDEX_BYTES)))["weight_map"]
            files = set(places.values())
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(f"{folder.path(name)} is not JSON with a weight_map: {error!r}") from error
    for file in files:
        if not isinstance(file, str) or {"", ".."} & set(file.replace("\\", "/").split("/")) or "\0" in file:
            raise DamagedCheckpointError(f"{folder.path(name)} names {file!r}, which is not a file inside the folder")
    return places


class Source(NamedTuple):
    """Where one of a model's tensors comes from: stored tensors, each with its name and the box that it fills."""

    shape: Shape
    parts: list[tuple[str, Stored, Box]]

    @staticmethod
    def of(name: str, stored: Stored) -> "Source":
        return Source(stored.shape, [(name, stored, whole(stored.shape))])

    def unsqueezed(self, dim: int) -> "Source":
        def widen(sides: tuple[Any, ...], one: Any) -> tuple[Any, ...]:
            return (*sides[:dim], one, *sides[dim:])

        parts = [(name, at._replace(shape=widen(at.shape, 1)), widen(box, range(1))) for name, at, box in self.parts]
        return Source(widen(self.shape, 1), parts)


def _joined(sources: Sequence[Source], dim: int) -> Source:
    first = sources[0].shape
    dim, parts, start = dim % len(first), [], 0
    for source in sources:
        if (*source.shape[:dim], *source.shape[dim + 1 :]) != (*first[:dim], *first[dim + 1 :]):
            raise CheckpointError(f"{source.parts[0][0]!r} does not have the shape of {sources[0].parts[0][0]!r}")
        for name, stored, box in source.parts:
            moved = range(start + box[dim].start, start + box[dim].stop)
            parts.append((name, stored, (*box[:dim], moved, *box[dim + 1 :])))
        start += source.shape[dim]
    return Source((*first[:dim], start, *first[dim + 1 :]), parts)


def _converted(key: str, converter: Any, groups: dict[str, dict[str, Stored]]) -> Source:
    """A tensor that transformers builds from several: experts that are stacked, and projections that are fused."""
    stages = [
        [Source.of(name, groups[pattern][name]) for name in sorted(groups[pattern], key=_numbers_in_order)]
        for pattern in converter.source_patterns
        if pattern in groups
    ]
    for operation in converter.operations:
        kind = type(operation).__name__
        if kind == "MergeModulelist":
            stages = [[_joined([s.unsqueezed(operation.dim) for s in stage], operation.dim)] for stage in stages]
        elif kind == "Concatenate" and getattr(operation, "num_shards_attribute", None) is None:
            stages = [[_joined([source for stage in stages for source in stage], operation.dim)]]
        else:
            raise CheckpointError(
                f"transformers makes {key!r} from {stages[0][0].parts[0][0]!r} by {kind}, which cannot be streamed; "
                "open the model once with from_pretrained, save its state with shardmesh.checkpoint.save, and load that"
            )
    if [len(stage) for stage in stages] != [1]:
        raise CheckpointError(f"transformers' recipe for {key!r} does not give one tensor from this folder")
    return stages[0][0]


def _numbers_in_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def is_transformers(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def plain_class(module: nn.Module) -> type[nn.Module]:
    """A module's class before `fully_shard` mixed its own in."""
    return getattr(module, "_fsdp_plain_class", type(module))


@contextlib.contextmanager
def _as_plain_classes(model: nn.Module) -> Iterator[None]:
    """transformers looks a model's conversions up by the name of its class."""
    classes = {module: type(module) for module in model.modules() if is_transformers(module)}
    try:
        for module in classes:
            module.__class__ = plain_class(module)
        yield
    finally:
        for module, kind in classes.items():
            module.__class__ = kind


def _renamer(model: nn.Module) -> Callable[[str], tuple[str, Any, str | None]]:
    """From a name in a file to the model's, with the converter and its pattern if it is more than a new name."""
    transforms = []
    if is_transformers(model) and "transformers.conversion_mapping" in sys.modules:
        with _as_plain_classes(model):
            transforms = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
    converters = [transform for transform in transforms if hasattr(transform, "operations")]

    def rename(name: str) -> tuple[str, Any, str | None]:
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        for converter in converters:
            renamed, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return renamed, converter, pattern
        return name, None, None

    return rename


def _prefixer(model: nn.Module, names: Collection[str], keys: Collection[str]) -> Callable[[str], str | None]:
    """From a name to the key that it means: itself, or with the base model's prefix added or taken away."""

    def with_prefix(prefix: str) -> Callable[[str], str | None]:
        def find(name: str) -> str | None:
            return next(
                (key for key in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if key in keys), None
            )

        return find

    if is_transformers(model):
        return with_prefix(str(model.base_model_prefix))
    # Any other model does not say what its base is called, so it is the one prefix that explains the most names.
    tops = {name.partition(".")[0] for name in (*names, *keys) if "." in name}
    scores = collections.Counter({top: sum(map(bool, map(with_prefix(top), names))) for top in ("", *tops)})
    (best, score), *others = scores.most_common(2)
    return with_prefix("" if others and others[0][1] == score else best)


def find_sources(
    model: nn.Module, tensors: dict[str, Stored], keys: Collection[str]
) -> tuple[dict[str, Source], list[str]]:
    """The source of each of the model's keys that has one, and the stored names that have no place."""
    rename = _renamer(model)
    renamed = {name: rename(name) for name in sorted(tensors, key=_numbers_in_order)}
    place = _prefixer(model, [new for new, _, _ in renamed.values()], keys)
    sources: dict[str, Source] = {}
    recipes: dict[str, tuple[Any, dict[str, dict[str, Stored]]]] = {}
    unplaced = []
    for name, (new, converter, pattern) in renamed.items():
        key = place(new)
        if key is None:
            key, converter = place(name), None
        if key is None:
            unplaced.append(name)
        elif key in sources or (key in recipes and converter is None):
            raise CheckpointError(f"{name!r} and another of the folder's tensors are both the model's {key!r}")
        elif converter is None:
            sources[key] = Source.of(name, tensors[name])
        else:
            recipes.setdefault(key, (converter, {}))[1].setdefault(str(pattern), {})[name] = tensors[name]
    return sources | {key: _converted(key, *recipe) for key, recipe in recipes.items()}, unplaced


def converted_on_load(model: nn.Module, keys: Collection[str]) -> Iterator[str]:
    """The keys whose tensors `from_pretrained` would change or misplace, were they saved under these very names."""
    rename = _renamer(model)
    for key in keys:
        new, converter, _ = rename(key)
        if new in keys and (converter is not None or new != key):
            yield key


def declared_ties(model: nn.Module) -> dict[str, str]:
    """For each key that transformers ties to another, and so leaves out of its files, that other key."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {}) if is_transformers(model) else {}


def is_ignorable(model: nn.Module, name: str, side: str) -> bool:
    """Whether the model says that this name may be "missing" from a file, or "unexpected" in one."""
    patterns = [*(getattr(model, f"_keys_to_ignore_on_load_{side}", None) or ()), *_OBSOLETE * (side == "unexpected")]
    return any(re.search(pattern, name) for pattern in patterns)
