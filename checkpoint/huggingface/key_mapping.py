"""Which tensors of a Hugging Face folder go where in a model.

transformers is imported only for a model that is already one of its own.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.format.boxes import Box, Shape, whole
from shardmesh.checkpoint.format.datafile import Stored
from shardmesh.checkpoint.state.transformers_models import is_transformers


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


def _key_for(name: str, prefix: str, keys: Collection[str]) -> str | None:
    """The key that a name means: itself, or with the base model's prefix added or taken away."""
    return next((key for key in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if key in keys), None)


def _base_prefix(model: nn.Module, names: Collection[str], keys: Collection[str]) -> str:
    if is_transformers(model):
        return str(model.base_model_prefix)
    # Any other model does not say what its base is called, so it is the one prefix that explains the most names.
    tops = {name.partition(".")[0] for name in (*names, *keys) if "." in name}
    scores = collections.Counter({top: sum(bool(_key_for(name, top, keys)) for name in names) for top in ("", *tops)})
    (best, score), *others = scores.most_common(2)
    return "" if others and others[0][1] == score else best


def find_sources(
    model: nn.Module, tensors: dict[str, Stored], keys: Collection[str]
) -> tuple[dict[str, Source], list[str]]:
    """The source of each of the model's keys that has one, and the stored names that have no place."""
    rename = _renamer(model)
    renamed = {name: rename(name) for name in sorted(tensors, key=_numbers_in_order)}
    prefix = _base_prefix(model, [new for new, _, _ in renamed.values()], keys)
    sources: dict[str, Source] = {}
    recipes: dict[str, tuple[Any, dict[str, dict[str, Stored]]]] = {}
    unplaced = []
    for name, (new, converter, pattern) in renamed.items():
        key = _key_for(new, prefix, keys)
        if key is None:
            key, converter = _key_for(name, prefix, keys), None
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
