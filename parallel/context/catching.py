"""Hands the attention that a model calls to whoever knows how its positions are split.

While a handler is set, `F.scaled_dot_product_attention` and transformers' registry are replaced. A function mode would
miss the call inside `nn.MultiheadAttention`, and would slow every other op.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmesh.dtensor import dynamo
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.context import torch_private, transformers_attention
from shardmesh.parallel.context.call import Attention
from shardmesh.parallel.context.masks.watching import MakingMasksLazy
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.modes import OuterMode

# It gives the output, or None to leave the call to torch.
Handler = Callable[[Attention], Tensor | None]


class _Caught(threading.local):
    handler: Handler | None = None
    had_gradients = False
    again: Callable[[], AbstractContextManager[None]] = nullcontext


_caught = _Caught()
# For all threads, since a backward pass on a GPU recomputes on a thread of its own.
everywhere: list[Handler] = []


class _Replacements:
    users = 0
    undo = ExitStack()

    def __enter__(self) -> None:
        self.users += 1
        if self.users == 1:
            torch_private.list_torchs_functions()
            self.undo.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _attention))
            self.undo.enter_context(mock.patch.object(F, "multi_head_attention_forward", _multi_head_attention))
            self.undo.enter_context(torch_private.refusing_flex(_refuse_flex))
            self.undo.enter_context(torch_private.wrapping_checkpoints(_as_now))
            # In evaluation, torch's own layers would otherwise attend inside one fused op.
            self.undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            registry = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
            if registry is not None and hasattr(registry, "get_interface"):
                _Replacements.get_interface = staticmethod(registry.get_interface)  # type: ignore[attr-defined]
                self.undo.enter_context(mock.patch.object(registry, "get_interface", _get_interface))

    def __exit__(self, *error: object) -> None:
        self.users -= 1
        if not self.users:
            self.undo.close()


replacements = _Replacements()


def is_catching() -> bool:
    return _caught.handler is not None


@contextmanager
def catching(
    handler: Handler | None, watches: bool, again: Callable[[], AbstractContextManager[None]] | None = None
) -> Iterator[None]:
    """With `watches`, masks that are made inside are lazy. A checkpoint that begins inside recomputes in `again()`."""
    before = _caught.handler, _caught.had_gradients, _caught.again
    _caught.handler, _caught.had_gradients = handler, torch.is_grad_enabled()
    _caught.again = again or partial(catching, handler, watches)
    try:
        with replacements, private.without_function_modes(Watching), ExitStack() as stack:
            if watches:
                stack.enter_context(Watching())
            yield
    finally:
        _caught.handler, _caught.had_gradients, _caught.again = before


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    again = _caught.again

    def run(*args: Any, **kwargs: Any) -> Any:
        with again():
            return function(*args, **kwargs)

    return run


def may_be_recomputed_unseen() -> bool:
    """A checkpoint other than torch's first runs without gradients, and would recompute with no handler."""
    return _caught.had_gradients and not torch.is_grad_enabled()


class Watching(MakingMasksLazy):
    """It also sees the attention of code that imported torch's function by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_private.attention:
            return _attention(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def _ask(call: Attention) -> Tensor | None:
    handler = _caught.handler or next(reversed(everywhere), None)
    with private.without_function_modes(OuterMode):
        return None if handler is None else handler(call)


def _handled(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if has_no_heads := query.ndim == key.ndim == value.ndim == 3:
        call = call.with_inputs(query[:, None], key[:, None], value[:, None])
        call = replace(call, mask=attn_mask[:, None]) if attn_mask is not None and attn_mask.ndim == 3 else call
    if not enable_gqa and call.fault() is None and call.key.shape[1] not in (1, call.query.shape[1]):
        raise RuntimeError(f"a query with {query.shape[1]} heads and a key with {key.shape[1]} need enable_gqa=True")
    if (out := _ask(call)) is not None:
        return out[:, 0] if has_no_heads else out
    with private.without_function_modes(Watching):
        return torch_private.attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


_untraced = dynamo.disable(_handled)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    return (_untraced if torch.compiler.is_dynamo_compiling() else _handled)(*args, **kwargs)


_usual_multi_head = F.multi_head_attention_forward
_untraced_multi_head = dynamo.disable(lambda *args, **kwargs: _usual_multi_head(*args, **kwargs))


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Dynamo would take torch's for one op, and not see the attention in it."""
    return _untraced_multi_head(*args, **kwargs)


def _refuse_flex(*args: Any, **kwargs: Any) -> None:
    raise PlanError(
        "flex_attention cannot attend over split positions. Call scaled_dot_product_attention with the mask as a "
        "tensor, or shardmesh.parallel.context_attention with it as a function"
    )


def _get_interface(registry: Any, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
    """A function that a user has registered runs itself, and is caught if it calls torch's attention."""
    function = _Replacements.get_interface(registry, name, default)  # type: ignore[attr-defined]
    return partial(_through_registry, function) if function is default or name == "sdpa" else function


def _through_registry(*args: Any, **kwargs: Any) -> Any:
    return (_untraced_by_name if torch.compiler.is_dynamo_compiling() else _by_name)(*args, **kwargs)


def _leave_to_torch(call: Attention) -> None:
    return None


def _by_name(function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The weights are dropped whether or not the call is taken, so that it has the same results in a trace."""
    handler, _caught.handler = _caught.handler, _leave_to_torch  # The function may be given a trial.
    try:
        call = transformers_attention.as_call(function, module, args, kwargs) if handler or everywhere else None
    finally:
        _caught.handler = handler
    if call is None:
        return function(module, *args, **kwargs)
    out = _ask(call)
    return function(module, *args, **kwargs)[0] if out is None else out.transpose(1, 2).contiguous(), None


_untraced_by_name = dynamo.disable(_by_name)
