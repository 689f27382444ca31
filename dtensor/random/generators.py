"""Keeps the ranks' random generators in step, so that replicas cannot drift apart."""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values, lines_checked
from shardmesh.dtensor.call_site import call_site
from shardmesh.dtensor.mesh import DeviceMesh, resolve_mesh
from shardmesh.dtensor.torch_private import in_backward, untraced

_ADVICE = (
    "a random op on a DTensor needs the same generator state on all the mesh's ranks: call manual_seed(seed, mesh) "
    "or torch.manual_seed with one seed everywhere, and make the same draws on every rank"
)


def manual_seed(seed: int, device_mesh: DeviceMesh) -> None:
    """Seed torch's generators, as `torch.manual_seed` does, after checking that the mesh's ranks give one seed.

    Example:
        >>> manual_seed(7, mesh)
        >>> by_rows = rand(4, 4, device_mesh=mesh, placements=[Shard(0)])
        >>> manual_seed(7, mesh)
        >>> by_columns = rand(4, 4, device_mesh=mesh, placements=[Shard(1)])
        >>> print(torch.equal(by_rows, by_columns))  # The layout does not change what is drawn.
        True
    """
    seeds = resolve_mesh(device_mesh).group().exchange(int(seed))
    if len(set(seeds)) > 1:
        raise ValueError(f"manual_seed needs the same seed on all the ranks of {device_mesh}; they gave {seeds}")
    torch.manual_seed(seed)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def fingerprint_of(generator: torch.Generator) -> int:
    """Equal for generators that will draw the same numbers."""
    with untraced():
        return xxhash.xxh3_64_intdigest(generator.get_state().numpy().data) >> 1


def check_in_step(mesh: DeviceMesh, like: Tensor, generator: torch.Generator | None) -> None:
    """Call before a draw. The first from each line asks the other ranks; later ones leave it to the watchdog."""
    if mesh.size() == 1 or not has_values(like):
        return
    generator = generator or default_generator(like.device)
    fingerprint = fingerprint_of(generator)
    key = (call_site(), "draw", mesh)
    if key in lines_checked or in_backward():
        mesh.group().agree("the state of the random generator", fingerprint, _ADVICE)
        return
    seeds, fingerprints = zip(*mesh.group().exchange([generator.initial_seed(), fingerprint]), strict=True)
    if len(set(seeds)) == len(seeds) and min(seeds) >= 2**32:
        # Torch seeds itself from the system, with long seeds. Nobody chose these, so any one of them is right.
        generator.manual_seed(seeds[0])
    elif len(set(fingerprints)) > 1:
        raise RuntimeError(f"the ranks' generators differ at {key[0]} (their seeds are {list(seeds)}); {_ADVICE}")
    lines_checked.add(key)
