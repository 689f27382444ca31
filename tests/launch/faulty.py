"""A loop of all-reduces in which the last rank goes wrong, until it is restarted: `faulty.py BACKEND FAULT`."""

# ruff: noqa: E402
import os
import signal
import subprocess
import sys
import time
from types import ModuleType

# A quarter of torch's import is for meta tensors, and there are none here.
sys.modules.setdefault("torch._meta_registrations", ModuleType("left out"))

import torch
import torch.distributed as dist

from shardmesh import collectives


def say(line):
    """One write: under torchrun and mpiexec, the pieces that an unbuffered `print` writes mix with other ranks'."""
    os.write(1, f"{line}\n".encode())


backend, fault = sys.argv[1:3]
if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
    fault = "none"
world = collectives.init()
device = collectives.local_device("cuda" if backend == "nccl" else "cpu")
assert world.backend_name(device.type) == backend
if fault != "none" and "SHARDMESH_STORE" in os.environ:
    # A grandchild that has left the rank's session.
    subprocess.Popen(["sleep", "600"], start_new_session=True)

for step in range(6):
    x = torch.ones(3, 2, device=device)
    if step == 3 and world.rank == world.size - 1:
        say(f"fault at {time.time()}")
        if fault == "raise":
            raise ValueError("the loss is not a number")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "sleep":
            time.sleep(600)
        if fault == "exit":
            sys.exit(0)
        if fault == "size":
            x = torch.ones(5, 7, device=device)
    dist.all_reduce(x)
    total = x[0, 0].item()
dist.barrier()
say(f"rank {dist.get_rank()} of {total}")
