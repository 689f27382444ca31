"""Reads a call through transformers' attention registry, where soft-capping and sinks are plain arguments.

A model brings its own function for "eager", which may do anything. So it is tried on a few positions, and is replaced
only if it gives what its arguments say.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardmesh.dtensor.nested import mapped
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.example import seeded_generators
from shardmesh.parallel.context.call import Attention
from shardmesh.parallel.errors import PlanError

_SDPA = "transformers.integrations.sdpa_attention"
_MOST_VERDICTS = 4096
_verdicts: dict[Any, bool] = {}


def require_readable(model: nn.Module) -> None:
    """The other kernels are told of documents and padding in ways of their own."""
    for name, module in model.named_modules():
        kind = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if isinstance(kind, str) and ("flash" in kind or "flex" in kind):
            raise PlanError(
                f"{name or type(model).__name__} uses the attention {kind!r}. With the axis cp, load it with "
                'attn_implementation="sdpa", or "eager" if it has no other: both then run fused, with no dense mask'
            )


def as_call(function: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Attention | None:
    """None if the function must run itself."""
    given = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | kwargs
    shows_weights = given.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", 0)
    if len(args) not in (3, 4) or shows_weights or given.get("position_bias") is not None:
        return None
    query, key, value, mask = (given.pop(name, None) for name in ("query", "key", "value", "attention_mask"))
    call = Attention(query, key, value, mask, given.pop("dropout", 0.0), False, given.get("scaling"))
    if not isinstance(mask, Tensor | None) or call.fault():
        return None
    if getattr(function, "__module__", None) == _SDPA:
        is_causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        is_causal = bool(is_causal) and mask is None and query.shape[2] > 1
        return replace(call, is_causal=is_causal) if given.get("softcap") is None else None
    dropout = call.dropout if module.training else 0.0
    call = replace(call, dropout=dropout, softcap=given.get("softcap"), sinks=given.get("s_aux"))
    return call if (mask is None or mask.is_floating_point()) and _is_usual(function, module, call, given) else None


def _is_usual(function: Callable[..., Any], module: nn.Module, call: Attention, options: dict[str, Any]) -> bool:
    facts = (*options.items(), *vars(module).items(), *getattr(getattr(module, "config", None), "__dict__", {}).items())
    settings = tuple(
        [(name, x if type(x) in (int, float, bool, str) else x is None) for name, x in facts if name[0] != "_"]
    )
    sizes = call.query.shape[1] // call.key.shape[1], call.query.shape[3], call.value.shape[3], call.mask is None
    key = function, type(module), settings, sizes
    if key not in _verdicts:
        if len(_verdicts) > _MOST_VERDICTS:
            _verdicts.clear()
        try:
            with private.without_modes(), seeded_generators(), torch.no_grad():
                torch.default_generator.manual_seed(0)
                _verdicts[key] = all(_gives_the_formula(function, module, call, options, keys) for keys in (12, 14))
        except Exception:  # The function is the model's, and may refuse what it is given here in any way.
            _verdicts[key] = False
    return _verdicts[key]


def _gives_the_formula(
    function: Callable[..., Any], module: nn.Module, call: Attention, options: dict[str, Any], keys: int
) -> bool:
    """On scores from small to huge. Of the module's and the call's other tensors, it may read only the sinks."""
    heads = 2 * call.query.shape[1] // call.key.shape[1]
    sizes = (heads, 12, call.query.shape[3]), (2, keys, call.key.shape[3]), (2, keys, call.value.shape[3])
    query, key, value = (torch.randn(2, *size, dtype=torch.float64) for size in sizes)
    trial = call.with_inputs(query * torch.logspace(-1, 4, 12)[:, None], key, value)
    trial = replace(trial, mask=None if call.mask is None else torch.randn(2, 1, 12, keys, dtype=torch.float64))
    trial = replace(trial, sinks=None if call.sinks is None else torch.randn(heads, dtype=torch.float64))

    def stand_in(x: Any) -> Any:
        return trial.sinks if x is call.sinks else object()

    twin = object.__new__(getattr(module, "_fsdp_plain_class", type(module)))
    held = vars(module) | module._modules | module._buffers | module._parameters
    state = {name: stand_in(x) if isinstance(x, Tensor | nn.Module) else x for name, x in held.items()}
    vars(twin).update(state, _modules={}, _buffers={}, _parameters={})
    with _WithoutPositions():
        out, _ = function(twin, *trial.inputs, trial.mask, dropout=0.0, **mapped(stand_in, options))
    return torch.allclose(out.transpose(1, 2), trial.by_formula(), rtol=1e-4, atol=1e-4)


class _WithoutPositions(TorchFunctionMode):
    """A function that makes a window or picks keys would do so only on longer rows than it is tried on."""

    _REFUSED = frozenset({"arange", "tril", "triu", "tril_", "triu_", "topk", "sort", "argsort"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in self._REFUSED:
            raise NotImplementedError
        return func(*args, **(kwargs or {}))
