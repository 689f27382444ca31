"""Makes the ranks' copies of a tensor equal."""

import torch
from torch import Tensor

from shardmesh.collectives import Group


def broadcast_into(tensor: Tensor, group: Group, device: torch.device, root: int = 0) -> None:
    """Overwrite a tensor, of any device and strides, with the root's. One broadcast, on `device`."""
    group.broadcast(sent := tensor.detach().to(device).contiguous(), root)
    tensor.detach().copy_(sent)
