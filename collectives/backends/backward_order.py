"""Keeping a backward pass in one thread, so that all ranks send its collectives in one order.

Autograd would share a pass between the calling thread and one for the GPU. Its order would then depend on timing, and
two ranks could pair one branch's collective with another's of the same shape, which the watchdog cannot see.
"""

import warnings

import torch

from shardmesh.collectives.torch_private import in_backward


def keep_to_one_thread() -> None:
    """For a thread that communicates with autograd's multithreading on: the setting belongs to each thread."""
    if in_backward():
        warnings.warn(
            "this backward pass communicates with autograd's multithreading on, so ranks may pair different "
            "collectives and get wrong gradients. Run it under torch.autograd.set_multithreading_enabled(False)",
            RuntimeWarning,
            stacklevel=1,
        )
    else:
        torch.autograd.set_multithreading_enabled(False)
