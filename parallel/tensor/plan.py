"""Applying a plan: which module gets which style, and which regions run on plain tensors."""

from __future__ import annotations

import copy
import difflib
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.mesh import resolve_mesh
from shardmesh.dtensor.parameters.places import find_ties, retie
from shardmesh.dtensor.parameters.replacement import adopting_replacements
from shardmesh.parallel.ddp import accept_split_models
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.forward import is_styled
from shardmesh.parallel.tensor.safeguards.audit import start_audit
from shardmesh.parallel.tensor.safeguards.hooks import Membership, RegionSwitch, adopting_hooks
from shardmesh.parallel.tensor.sequence import SequenceParallel
from shardmesh.parallel.tensor.styles import ColwiseParallel, ParallelStyle, RowwiseParallel

M = TypeVar("M", bound=nn.Module)

accept_split_models()


class _Target(NamedTuple):
    path: tuple[str, ...]
    module: nn.Module
    style: ParallelStyle


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> M:
    """Apply tensor and sequence parallelism to a module, in place.

    Args:
        module: The module to change, which is also returned. Tied weights stay tied and frozen ones frozen.
        device_mesh: A mesh of one axis; by default that of the enclosing `with mesh:`.
        parallelize_plan: One style for the module itself, or styles by submodule name. Each dotted part of a name
            may hold shell wildcards, as in `"layers.*.attention.[qkv]"`, and `""` is the module itself.
        src_data_rank: The rank of the mesh whose weights are distributed, or None for each rank to keep its share
            of its own copy.

    Raises:
        PlanError: A name matches no submodule, or a style does not fit. The module is then unchanged.

    Example:
        >>> mlp = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> x = torch.randn(2, 4)
        >>> on_one_device = mlp(x)
        >>> parallelize_module(mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        >>> print(torch.allclose(mlp(x), on_one_device, atol=1e-6))
        True
    """
    mesh = resolve_mesh(device_mesh)
    if parallelize_plan is None:
        warnings.warn("parallelize_module does nothing without a plan; auto_plan can make one", stacklevel=2)
        return module
    if isinstance(parallelize_plan, ParallelStyle):
        parallelize_plan = {"": parallelize_plan}
    if not isinstance(parallelize_plan, Mapping):
        raise TypeError(f"a plan is a ParallelStyle or a dict of them by module name, not {parallelize_plan!r}")
    targets = _targets(module, parallelize_plan)
    for path, submodule, style in targets:
        style.src_data_rank = src_data_rank
        try:
            style._check(submodule, mesh)
        except PlanError as error:
            raise PlanError(f"{'.'.join(path) or type(module).__name__}: {error}") from None
    with adopting_hooks(module):
        return _apply_all(module, targets, mesh)


def _apply_all(root: M, targets: list[_Target], mesh: DeviceMesh) -> M:
    on_dtensors = _uneven_regions(targets, mesh)
    switched = _switchable_regions(root, targets, mesh, on_dtensors)
    tied, result = find_ties(root, buffers=False), root
    with adopting_replacements(root):
        for path, module, style in targets:
            applied = (_returning_dtensors(style) if path in on_dtensors else style)._apply(module, mesh)
            if not path and applied is not None:
                result = applied  # type: ignore[assignment]
        retie(tied)
    for module, switch, other in switched:
        vars(module)["_parallel_forward"] = partial(switch.choose, vars(module)["_parallel_forward"], other)
        vars(module)["_parallel_layer"].gives_shards = False
    _avoid_fused_kernels(root)
    start_audit(root, mesh)
    return result


def _returning_dtensors(style: Any) -> Any:
    if isinstance(style, ColwiseParallel | SequenceParallel):
        style = copy.copy(style)
        style.use_local_output = False
    return style


def _switchable_regions(
    root: nn.Module, targets: list[_Target], mesh: DeviceMesh, on_dtensors: set[tuple[str, ...]]
) -> list[tuple[nn.Module, RegionSwitch, Callable[..., Any]]]:
    """For each layer that makes a value of one of `auto_plan`'s plain regions, its switch and its other forward.

    A region that the user has edited counts as written by hand.
    """
    regions: dict[tuple[str, Membership], dict[str, _Target]] = {}
    for target in targets:
        path, member = ".".join(target.path), target.style._membership
        if member is not None and f".{path}".endswith(f".{member.name}") and target.path not in on_dtensors:
            regions.setdefault((path.removesuffix(member.name), member._replace(name="")), {})[member.name] = target
    found = []
    modules = dict(root.named_modules(remove_duplicate=False)) if regions else {}
    for (prefix, region), layers in regions.items():
        if layers.keys() == set(region.layers):
            switch = RegionSwitch(modules[prefix + name] for name in region.modules if prefix + name in modules)
            for _, module, style in layers.values():
                found.append((module, switch, _returning_dtensors(style)._forward(module, mesh)))
    return found


def _avoid_fused_kernels(root: nn.Module) -> None:
    """In inference, torch's own encoder hands its layers' weights to one kernel, which would bypass the styles."""
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder) and any(map(is_styled, module.modules())):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer) and any(map(is_styled, module.modules())):
            module.activation_relu_or_gelu = 0  # Read only to choose that kernel.


def _targets(root: nn.Module, plan: Mapping[str, ParallelStyle]) -> list[_Target]:
    """Each module that a key matches, with its style. A module with several names gets a style once."""
    targets: list[_Target] = []
    seen: set[tuple[int, int]] = set()
    splitters: dict[int, tuple[str, ParallelStyle]] = {}
    for key, style in plan.items():
        if not isinstance(key, str) or not isinstance(style, ParallelStyle):
            raise TypeError(
                "a plan maps module names to styles such as ColwiseParallel() of shardmesh.parallel, "
                f"not {key!r} to {style!r} of {type(style).__module__}"
            )
        for path, module in matches(root, key):
            if (id(module), id(style)) in seen:
                continue
            seen.add((id(module), id(style)))
            if style._replaces_forward:
                first_key, first = splitters.setdefault(id(module), (key, style))
                if first is not style and repr(first) == repr(style):
                    continue
                if first is not style:
                    raise PlanError(f"plan keys {first_key!r} and {key!r} give {'.'.join(path)} two styles; keep one")
            targets.append(_Target(path, module, style))
    return targets


def matches(root: nn.Module, key: str) -> list[tuple[tuple[str, ...], nn.Module]]:
    """The modules that a key with wildcards names, each with its path. There is at least one."""
    found: list[tuple[tuple[str, ...], nn.Module]] = [((), root)]
    for pattern in key.split(".") if key else ():
        found = [
            ((*path, name), child)
            for path, module in found
            for name, child in _children(module, pattern)
            if child is not None
        ]
    if not found:
        names = [name for name, _ in root.named_modules() if name]
        close = difflib.get_close_matches(key, names, n=1, cutoff=0.4)
        advice = f"did you mean {close[0]!r}?" if close else f"its submodules start with {names[:5]}"
        raise PlanError(f"plan key {key!r} matches no submodule of {type(root).__name__}; {advice}")
    return found


def _children(module: nn.Module, pattern: str) -> list[tuple[str, nn.Module | None]]:
    table = module._modules
    if pattern in table:  # No scan, so that a plan with a key for every layer takes linear time.
        return [(pattern, table[pattern])]
    return [(name, child) for name, child in table.items() if fnmatchcase(name, pattern)]


def _uneven_regions(targets: list[_Target], mesh: DeviceMesh) -> set[tuple[str, ...]]:
    """The column-parallel layers that must return DTensors because another in their region has to.

    A plain shard beside a DTensor would be taken for a replica. A plan does not show the data flow, so a region is
    taken to be the column-parallel layers in the smallest module that also holds a row-parallel one.
    """
    columns: dict[tuple[str, ...], bool] = {}
    rows: list[tuple[str, ...]] = []
    for path, module, style in targets:
        if isinstance(style, RowwiseParallel) and not isinstance(module, nn.Embedding):
            rows.append(path)
        elif isinstance(style, ColwiseParallel) and style.use_local_output and style._keeps_features_split:
            columns[path] = style._is_uneven(module, mesh)
    regions: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for depth in reversed(range(max(map(len, columns), default=0))):
        # Rows that an inner module has paired with columns close no region further out.
        rows = [path for path in rows if path[: depth + 1] not in regions]
        closed = {path[:depth] for path in rows if len(path) > depth}
        placed = {path for members in regions.values() for path in members}
        for path in columns:
            if path not in placed and len(path) > depth and (path[:depth] in closed or depth == 0):
                regions.setdefault(path[:depth], []).append(path)
    return {path for members in regions.values() if any(columns[path] for path in members) for path in members}
