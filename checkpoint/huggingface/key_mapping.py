"""Which tensors of a Hugging Face folder go where in a model, and back.

transformers is imported only for a model that is already one of its own. Its conversions run on traced tensors.
"""

import collections
import contextlib
import copy
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.huggingface.tracing import Traced
from shardmesh.checkpoint.state.transformers_models import is_transformers


def _numbers_in_order(name: str) -> list[str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name).split(".")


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


def _renamed(model: nn.Module, names: Collection[str]) -> dict[str, tuple[str, Any, str | None]]:
    """For each name in a file, the model's, with the converter and its pattern if it is more than a new name."""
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

    # Experts are stacked in this order, and some renamings depend on the names that came before.
    return {name: rename(name) for name in sorted(names, key=_numbers_in_order)}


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


def _traced(results: Mapping[str, Any]) -> dict[str, Traced]:
    tensors = {name: result[0] if isinstance(result, list) else result for name, result in results.items()}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Traced):
            raise NotImplementedError(f"{name!r} gets values that no stored tensor holds")
    return tensors


def _converted(model: nn.Module, key: str, converter: Any, first: str) -> dict[str, Traced]:
    """What a converter makes of the tensors that it was given: `key`, and any others that it splits off."""
    try:
        return _traced(converter.convert(key, model=model, config=model.config))
    except Exception as error:
        steps = " and ".join(type(operation).__name__ for operation in converter.operations)
        recipe = f"transformers makes {key!r} from {first!r} by {steps}"
        if not isinstance(error, NotImplementedError):
            raise CheckpointError(f"{recipe}, which fails on these tensors: {error}") from error
        raise CheckpointError(
            f"{recipe}, which cannot be streamed ({error}); open the model once with from_pretrained, save its state "
            "with shardmesh.checkpoint.save, and load that"
        ) from error


def as_loaded(
    model: nn.Module, tensors: Mapping[str, Traced], keys: Collection[str]
) -> tuple[dict[str, Traced], list[str]]:
    """What `from_pretrained` makes of a folder's tensors for each of the model's keys, and the names with no place."""
    renamed = _renamed(model, tensors)
    prefix = _base_prefix(model, [new for new, _, _ in renamed.values()], keys)
    made: list[tuple[str, str, Traced]] = []
    recipes: dict[str, tuple[Any, str]] = {}
    for name, (new, converter, pattern) in renamed.items():
        key = _key_for(new, prefix, keys)
        if key is None or converter is None:
            made.append((key or _key_for(name, prefix, keys) or name, name, tensors[name]))
            continue
        if key not in recipes:
            recipes[key] = copy.deepcopy(converter), name
        recipes[key][0].add_tensor(key, name, pattern, tensors[name])
    for key, (converter, name) in recipes.items():
        made += [(each, name, tensor) for each, tensor in _converted(model, key, converter, name).items()]
    placed: dict[str, Traced] = {}
    for key, name, tensor in made:
        if key in keys and placed.setdefault(key, tensor) is not tensor:
            raise CheckpointError(f"{name!r} and another of the folder's tensors are both the model's {key!r}")
    return placed, [key for key, _, _ in made if key not in keys]


def as_saved(model: nn.Module, state: Mapping[str, Traced]) -> dict[str, Traced]:
    """What `save_pretrained` makes of a model's state: the names and shapes of the model's first release."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    if revert is None or not is_transformers(model):
        return dict(state)
    try:
        with _as_plain_classes(model):
            return _traced(revert(model, dict(state)))
    except Exception as error:
        raise CheckpointError(f"transformers' conversions cannot be streamed in reverse ({error})") from error


def changed_on_load(model: nn.Module, saved: Mapping[str, Traced], state: Mapping[str, Traced]) -> list[str]:
    """The keys of `state` that `from_pretrained` would not get back, element for element, from the tensors `saved`."""
    loaded, _ = as_loaded(model, saved, state)
    return [key for key in state if key not in loaded or not loaded[key].arrangement.is_source(key, state[key].shape)]
