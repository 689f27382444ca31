"""Builds the model that `shardmesh plan` is given the name of, on `meta`, and a batch for it."""

import inspect
import os
import pkgutil
import runpy
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardmesh.parallel.analysis.example import Example


class ModelError(Exception):
    pass


def model_named(name: str) -> tuple[nn.Module, Any]:
    """Also the batch that a factory gives with it, or None. What its code prints is no part of our output."""
    with redirect_stdout(sys.stderr):
        made = _from_a_factory(name) if ":" in name and not Path(name).exists() else _from_a_config(name)
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise ModelError(
            f"{name} must return a model with parameters, or (model, batch); it gave a {type(made).__name__}"
        )
    return model, batch


def _from_a_factory(name: str) -> Any:
    source, _, function = name.rpartition(":")
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).parent) if is_file else os.getcwd())
    try:
        factory = runpy.run_path(source)[function] if is_file else pkgutil.resolve_name(name)
    except (AttributeError, ImportError, KeyError, ValueError) as error:
        raise ModelError(
            f"cannot find the function {function!r} in {source}: {type(error).__name__}: {error}"
        ) from None
    if not callable(factory):
        raise ModelError(f"{name} is a {type(factory).__name__}, and no function")
    try:
        with torch.device("meta"):
            return factory()
    except Exception as error:  # It is the user's code.
        raise ModelError(f"{name}() raised {type(error).__name__}: {error}") from error


def _from_a_config(name: str) -> nn.Module:
    """Only the config is fetched, and no code that comes with it is run."""
    if name.endswith(".py"):
        raise ModelError(f"name the function that makes the model too, as in {name}:make_model")
    if not find_spec("transformers"):
        raise ModelError(f"{name} is taken for a model of Hugging Face, which needs: pip install transformers")
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = config.get_text_config().use_cache = False
    named = (getattr(transformers, kind, None) for kind in config.architectures or ())
    trains = next((kind for kind in named if kind and "labels" in inspect.signature(kind.forward).parameters), None)
    with torch.device("meta"):
        return (trains(config) if trains else transformers.AutoModelForCausalLM.from_config(config)).float()  # type: ignore[no-any-return]


def example_of(model: nn.Module, batch: Any, tokens: int | None) -> Example:
    """Without a batch, two rows of token ids."""
    if batch is not None and tokens is not None:
        raise ModelError("the factory gives a batch, whose rows have their length; leave out --tokens")
    if batch is not None:
        return Example.of_batch(batch)
    if (main := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ModelError(f"this model takes {main}, and not token ids; give a factory that returns (model, batch)")
    if tokens is None:
        raise ModelError("give --tokens, or a factory that returns (model, batch)")
    ids, names = torch.ones(2, tokens, dtype=torch.long), inspect.signature(model.forward).parameters
    if "input_ids" not in names:
        return Example((ids,), {})
    has_labels = "labels" in names and "Classification" not in type(model).__name__
    return Example((), {"input_ids": ids} | ({"labels": ids} if has_labels else {}))
