"""The settings of Muon's parameter groups, and the rule that says which parameters are matrices."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from shardmesh.dtensor import DTensor

# A 3-D weight with a shorter side is taken for a convolution's kernel.
_SHORTEST_STACKED_SIDE = 8


def take_adamw_names(group: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """In a group that is all AdamW's, `lr`, `eps` and `weight_decay` mean what they do to AdamW, as `betas` does."""
    if "betas" in group:
        group.setdefault("adamw_betas", group.pop("betas"))
    if group.get("use_muon") is not False:
        return
    if "eps" in group:
        group.setdefault("adamw_eps", group["eps"])
    # Schedulers and logs then see the values that are used.
    for name in ("lr", "weight_decay"):
        choices = group.get(f"adamw_{name}"), group.get(name), defaults[f"adamw_{name}"], defaults[name]
        group[name], group[f"adamw_{name}"] = next(each for each in choices if each is not None), None


def adamw_lr_of(group: Mapping[str, Any]) -> Any:
    """Schedulers only know `lr`, so AdamW's rate follows that in proportion."""
    if group["adamw_lr"] is None:
        return group["lr"]
    return group["adamw_lr"] * (group["lr"] / group["reference_lr"])


def check_settings(settings: Mapping[str, Any]) -> None:
    for name in ("lr", "weight_decay", "momentum", "eps", "adamw_lr", "adamw_eps", "adamw_weight_decay"):
        value = settings[name]
        if value is None and name in ("adamw_lr", "adamw_weight_decay"):
            continue
        is_tensor = name.endswith("lr") and isinstance(value, Tensor) and value.numel() == 1
        if not ((is_tensor or isinstance(value, Real)) and float(value) >= 0):
            kinds = "a number, or a tensor of one element," if name.endswith("lr") else "a number"
            raise ValueError(f"Muon's {name} must be {kinds} that is 0 or more, not {value!r}")
    if settings["adamw_lr"] is not None and not settings["lr"]:
        raise ValueError("Muon's adamw_lr follows lr in proportion, so lr cannot start at 0; warm up with a scheduler")
    if not _are_numbers(betas := settings["adamw_betas"], 2) or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Muon's adamw_betas must be two numbers from 0 to below 1, not {betas!r}")
    if not _are_numbers(settings["ns_coefficients"], 3):
        raise ValueError(f"Muon's ns_coefficients must be three numbers, not {settings['ns_coefficients']!r}")
    if type(steps := settings["ns_steps"]) is not int or not 0 <= steps < 100:
        raise ValueError(f"Muon's ns_steps must be a whole number from 0 to 99, not {steps!r}")
    choices = {"adjust_lr_fn": (None, "original", "match_rms_adamw"), "use_muon": (None, True, False)}
    for name, allowed in (choices | {"flatten": (True, False)}).items():
        if not any(type(settings[name]) is type(each) and settings[name] == each for each in allowed):
            raise ValueError(f"Muon's {name} must be one of {allowed}, not {settings[name]!r}")


def _are_numbers(values: Any, count: int) -> bool:
    return isinstance(values, tuple | list) and len(values) == count and all(isinstance(x, Real) for x in values)


def names_of(group: Mapping[str, Any]) -> list[str]:
    return group.get("param_names") or [""] * len(group["params"])


def check_parameters(group: Mapping[str, Any]) -> None:
    for parameter, name in zip(group["params"], names_of(group), strict=True):
        fault = None
        if isinstance(parameter, DTensor) and parameter._layout.is_pending:
            fault = f"is placed as {parameter.placements}; redistribute it so that no reduction is pending"
        elif not is_for_muon(parameter, name, group):
            continue
        elif parameter.is_complex():
            fault = "is complex, which Muon cannot orthogonalise; put it in a group with use_muon=False"
        elif parameter.ndim < 2:
            fault = "is no matrix, but its group has use_muon=True; leave that out, and it gets AdamW"
        elif parameter.ndim > 3 and not group["flatten"]:
            fault = "is no matrix or stack of them; give its group flatten=True, or leave out use_muon=True"
        if fault:
            raise ValueError(f"{repr(name) if name else 'a parameter'} of shape {tuple(parameter.shape)} {fault}")


def is_for_muon(parameter: Tensor, name: str, group: Mapping[str, Any]) -> bool:
    """It rests on the global shape and the name, so it is the same on every mesh."""
    if group["use_muon"] is not None:
        return group["use_muon"]
    shape = parameter.shape
    if len(shape) < 2 or name.endswith("bias"):
        return False
    if len(shape) == 2 or group["flatten"]:
        return True
    return len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= _SHORTEST_STACKED_SIDE
