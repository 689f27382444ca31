"""Fully sharded training that resumes from its checkpoints, on however many ranks there are: `elastic.py FOLDER`."""

import os
import select
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardmesh import collectives
from shardmesh.checkpoint import Checkpointer
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import fully_shard

STEPS, PAUSE_AT = 12, 7


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def train_step(model, optimizer, step, rank=0, size=1):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def pause(folder):
    """Wait until the test has done something to the job, and tell it of each signal without replacing a handler."""
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    print("paused", os.getpid())
    while not (folder / "go on").exists():
        if select.select([signals], [], [], 0.05)[0]:
            print(os.getpid(), "got", signal.Signals(os.read(signals, 1)[0]).name)


def main(folder):
    world, model = collectives.init(), make_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (world.size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with Checkpointer(folder / "saved", {"model": model, "optimizer": optimizer}, every=3, asynchronous=False) as saver:
        first = saver.resume()
        for step in range(first, STEPS):
            if step == PAUSE_AT:
                pause(folder)
            dist.all_reduce(loss := train_step(model, optimizer, step, world.rank, world.size), dist.ReduceOp.AVG)
            print("step", step, "ranks", world.size, "loss", loss.item())
            saver.step(step + 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
