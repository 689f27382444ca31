"""Which device belongs to this rank."""

import os

import torch

from shardmesh.collectives.job.environment import find_rank_info


def local_device(device_type: str) -> torch.device:
    """This rank's device of the given type. For "cuda", `LOCAL_RANK` picks it, and it becomes the current one.

    Example:
        >>> device = collectives.local_device("cuda" if torch.cuda.is_available() else "cpu")
        >>> layer = nn.Linear(4, 4, device=device)
        >>> print(layer.weight.device == device)
        True
    """
    if device_type in ("cpu", "meta"):
        return torch.device(device_type)
    if device_type != "cuda":
        raise ValueError(f"the device type must be 'cpu' or 'cuda', with no index, not {device_type!r}")
    count = torch.cuda.device_count()
    if count == 0:
        raise RuntimeError("this process sees no CUDA device; use 'cpu', or run `shardmesh doctor` to see why")
    index = _choose_gpu(count)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _choose_gpu(count: int) -> int:
    place = find_rank_info()
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if current != 0 or place.local_rank is None:
        # The script has made its own choice, or there is nothing better to go by.
        return current or place.rank % count
    sharing = os.environ.get("SHARDMESH_SHARE_GPU") == "1" or "NCCL_HOSTID" in os.environ
    # `srun --gpus-per-task=1` and the like show each rank only its own card.
    bound = count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ and "LOCAL_RANK" not in os.environ
    if place.local_rank >= count and not (sharing or bound):
        raise RuntimeError(
            f"local rank {place.local_rank} has no GPU of its own: this node shows {count}. Start at most {count} "
            "ranks on each node, or, for testing, share cards with `shardmesh run --share-gpu`"
        )
    return place.local_rank % count
