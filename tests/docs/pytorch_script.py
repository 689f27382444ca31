"""A job written for PyTorch's own stack: tensor, sequence and fully sharded parallelism, with a checkpoint.

It trains on a mesh of 2 x 2 and saves, then resumes on one of 1 x 4. Run it in an empty folder:

    torchrun --nproc-per-node 4 pytorch_script.py
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH, MICROBATCHES = 32, 32, 8, 8, 8, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), FeedForward()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + checkpoint(self.mlp, self.norm2(x), use_reentrant=False)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def parallelize(model, mesh):
    ends = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    parallelize_module(model, mesh["tp"], ends)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for block in model.blocks:
        plan = {
            "norm[12]": SequenceParallel(),
            "attention": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
            "attention.[qkv]": ColwiseParallel(),
            "attention.out": RowwiseParallel(output_layouts=Shard(1)),
            "mlp": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
            "mlp.gate": ColwiseParallel(),
            "mlp.up": ColwiseParallel(),
            "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"], mp_policy=policy)
    return fully_shard(model, mesh=mesh["dp"], mp_policy=policy)


class Trainer(Stateful):
    def __init__(self, shape, seed):
        torch.manual_seed(seed)
        self.mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        self.model = parallelize(Transformer(), self.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, eps=1e-6)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.step = 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "schedule": self.schedule.state_dict(), "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        self.step = state["step"]

    def train(self, data, until):
        dp = self.mesh["dp"]
        sampler = DistributedSampler(data, num_replicas=dp.size(), rank=dp.get_local_rank())
        for step, batch in enumerate(DataLoader(data, BATCH // dp.size(), sampler=sampler)):
            if self.step <= step < until:
                loss, norm = self.update(batch)
                dist.all_reduce(loss, group=self.mesh.get_group("dp"))
                if dist.get_rank() == 0:
                    print(f"step {step} loss {loss.item() / dp.size():.7f} norm {norm.item():.7f}", flush=True)
        self.step = until

    def update(self, batch):
        total = torch.zeros(())
        for index, tokens in enumerate(batch.chunk(MICROBATCHES)):
            self.model.set_requires_gradient_sync(index == MICROBATCHES - 1)
            logits = self.model(tokens[:, :-1])
            with loss_parallel():
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) / MICROBATCHES
                loss.backward()
            total += loss.detach().full_tensor()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).full_tensor()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return total, norm


def main():
    dist.init_process_group("gloo")
    data = (torch.arange(6 * BATCH)[:, None] + 3 * torch.arange(LENGTH + 1)) % VOCABULARY

    trainer = Trainer((2, 2), seed=0)
    trainer.train(data, until=3)
    dcp.save({"trainer": trainer}, checkpoint_id="latest")

    trainer = Trainer((1, 4), seed=1)
    dcp.load({"trainer": trainer}, checkpoint_id="latest")
    trainer.train(data, until=6)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
