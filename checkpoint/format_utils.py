"""Between a checkpoint and a file of `torch.save`, in one process that has the memory for all of it."""

import os
from typing import Any

import torch

from shardmesh.checkpoint.api import load, save

__all__ = ["dcp_to_torch_save", "torch_save_to_dcp"]


def dcp_to_torch_save(dcp_checkpoint_dir: str | os.PathLike[str], torch_save_path: str | os.PathLike[str]) -> None:
    """Write all that a checkpoint holds to one file. Of what differed by rank, it takes the first rank's.

    Example, in one process:
        >>> from shardmesh.checkpoint.format_utils import dcp_to_torch_save
        >>> checkpoint.save({"weight": torch.ones(2), "step": 100}, checkpoint_id="run")
        >>> dcp_to_torch_save("run", "run.pt")
        >>> print(torch.load("run.pt"))
        {'weight': tensor([1., 1.]), 'step': 100}
    """
    state: dict[str, Any] = {}
    load(state, checkpoint_id=dcp_checkpoint_dir, no_dist=True, from_rank=0)
    torch.save(state, torch_save_path)


def torch_save_to_dcp(torch_save_path: str | os.PathLike[str], dcp_checkpoint_dir: str | os.PathLike[str]) -> None:
    """Make a checkpoint of a file of tensors and plain values. No code that the file names is run.

    Example, in one process:
        >>> from shardmesh.checkpoint.format_utils import torch_save_to_dcp
        >>> torch.save({"weight": torch.ones(2)}, "old.pt")
        >>> torch_save_to_dcp("old.pt", "run")
        >>> state = {"weight": torch.zeros(2)}
        >>> checkpoint.load(state, checkpoint_id="run")
        >>> print(state)
        {'weight': tensor([1., 1.])}
    """
    save(torch.load(torch_save_path, "cpu", weights_only=True), checkpoint_id=dcp_checkpoint_dir, no_dist=True)
