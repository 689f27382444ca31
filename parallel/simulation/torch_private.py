"""Every private torch name that a simulation needs, and the replacement of torch's kernels while it runs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload as Op

# An op's name, a dispatch key, and the function to run there. None skips the key.
Override = tuple[str, str, Callable[..., Any] | None]


def returns_any(op: Op) -> bool:
    return bool(op._schema.returns)


def returns_new(op: Op) -> bool:
    """Whether `op` returns anything but its own arguments."""
    return any(result.alias_info is None for result in op._schema.returns)


def run_own_kernel(op: Op, args: Any, kwargs: Any) -> Any:
    """Run an op's CPU kernel, so that an active mode sees the ops that it calls and not the op itself."""
    return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def below_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU))


@contextmanager
def replaced_kernels(kernels: Iterable[Override]) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, key, kernel in kernels:
                library.impl(name, kernel or torch.library.fallthrough_kernel, key)
        yield


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata
