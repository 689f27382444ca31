"""The names that this package needs from torch and that torch does not promise to keep."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

# Deadlines are the watchdog's business: it can say who is at fault, and a library's own timeout cannot.
FOREVER = timedelta(days=20)

copy_each = torch._foreach_copy_
dispatch_modes = torch._C._len_torch_dispatch_stack
default_store = distributed_c10d._get_default_store


def connect_gloo(store: dist.Store, rank: int, size: int, loopback: bool) -> Any:
    """A gloo context that `torch.distributed` does not know of, so that only its members take part in making it."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=interface.split(",")[0])]
    else:
        options._devices = [gloo.create_device(hostname="127.0.0.1") if loopback else gloo.create_default_device()]
    options._timeout, options._threads = FOREVER, 1
    return gloo(store, rank, size, options)
