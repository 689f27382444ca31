"""Putting a DTensor in a parameter's place, so that the module's users notice as little as they can."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardmesh.dtensor.autograd.plain_operands import release_gradient
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import arrange, move
from shardmesh.dtensor.parameters.inheritance import hooks_of, inherit, keep_through_conversions
from shardmesh.dtensor.pickling import require_own_part
from shardmesh.dtensor.tensor import DTensor, wrap


def adopt_replacement(module: nn.Module, replacement: DTensor, parameter: Tensor) -> None:
    """`replacement` has replaced one of the module's parameters. It gets that one's attributes and gradient hooks."""
    release_gradient(parameter)
    own = {name: dict(hooks) for name, hooks in hooks_of(replacement).items()}
    inherit(replacement, parameter)
    for name, hooks in own.items():
        getattr(replacement, name).update(hooks)
    keep_through_conversions(module)
    if not vars(module).get("_splits_loaded"):
        vars(module)["_splits_loaded"] = True
        module.register_load_state_dict_pre_hook(_split_loaded)


@contextmanager
def adopting_replacements(root: nn.Module) -> Iterator[None]:
    """`adopt_replacement` for each plain parameter that the code inside, perhaps a user's, replaces by a DTensor."""
    before = [(owner, dict(owner._parameters)) for owner in root.modules()]
    yield
    for owner, parameters in before:
        for name, parameter in parameters.items():
            replacement = owner._parameters.get(name)
            if isinstance(replacement, DTensor) and parameter is not None and not isinstance(parameter, DTensor):
                adopt_replacement(owner, replacement, parameter)


def _split_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A whole tensor in a state dict is cut to this rank's share, so that `assign=True` keeps the module split."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if isinstance(value, DTensor):
            require_own_part(prefix + name, value)
        elif isinstance(value, Tensor) and isinstance(parameter, DTensor) and value.shape == parameter.shape:
            state[prefix + name] = own_share(value.detach(), parameter._layout.with_dtype(value.dtype))


def own_share(whole: Tensor, layout: Layout) -> DTensor:
    """A copy of this rank's part of a whole tensor, on the mesh's device."""
    local = move(whole.resolve_conj().resolve_neg(), layout.replicated(), layout, borrow=True)
    return wrap(arrange(local if local.is_meta else local.to(layout.mesh.device), layout, copy=True), layout)
