"""Training jobs that `estimate` can describe, and that one GPU can run as one of their ranks on a modelled network."""

import gc
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.llama import fill
from benchmarks.peers import chosen_by_lot, receiving_noise, with_a_last_stage
from benchmarks.workload import LLAMA_8B
from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.parallel import (
    DeviceProfile,
    MixedPrecisionPolicy,
    capture,
    device_profile,
    forward_backward,
    parallelize,
)
from shardmesh.parallel.hardware.shipped import profile_for

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def _sizes(*sizes: int, **others: Any) -> dict[str, Any]:
    return dict(zip(LLAMA_8B, sizes, strict=True)) | others


# The type and the sizes of public models: vocabulary, width, feed-forward width, heads and key-value heads.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3 8B": ("llama", LLAMA_8B),
    "Llama 3 70B": ("llama", _sizes(128256, 8192, 28672, 64, 8)),
    "Llama 3.2 1B": ("llama", _sizes(128256, 2048, 8192, 32, 8, tie_word_embeddings=True)),
    "Qwen2.5 7B": ("qwen2", _sizes(152064, 3584, 18944, 28, 4)),
    "Qwen3 14B": ("qwen3", _sizes(151936, 5120, 17408, 40, 8, head_dim=128)),
    "Phi-4": ("phi3", _sizes(100352, 5120, 17920, 40, 10)),
    "Mistral Nemo": ("mistral", _sizes(131072, 5120, 14336, 32, 8, head_dim=128, sliding_window=None)),
    "Mixtral 8x7B": ("mixtral", _sizes(32000, 4096, 14336, 32, 8, num_local_experts=8, num_experts_per_tok=2)),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        _sizes(151936, 2048, 6144, 32, 4, head_dim=128, moe_intermediate_size=768, num_experts=128),
    ),
    "GPT-2 large": ("gpt2", {"hidden_size": 1280, "num_attention_heads": 20}),
    "tiny": ("llama", _sizes(256, 64, 128, 8, 8)),
}


def model_of(name: str, layers: int) -> nn.Module:
    kind, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@dataclass(frozen=True)
class Job:
    """Weights are float32, compute is bfloat16, and a step ends with a fused AdamW. `options` are for `parallelize`."""

    model: str
    layers: int
    mesh: dict[str, int]
    rows: int
    tokens: int
    options: dict[str, Any] = field(default_factory=dict)
    rank: int = 0
    is_captured: bool = False

    def __str__(self) -> str:
        settings = self.mesh | self.options
        words = [name if value is True else f"{name}={value}" for name, value in settings.items()]
        words += ["captured"] * self.is_captured
        return f"{self.model} ({self.layers} layers), {self.rows} x {self.tokens:,}, {' '.join(words)}"

    def setup(self, mesh: DeviceMesh, before_memory: Callable[[], object] = lambda: None) -> tuple[nn.Module, Any]:
        model: Any = model_of(self.model, self.layers)
        example = torch.zeros(2, 16, dtype=torch.long)
        parallelize(model, mesh, args=(example,), mp_policy=BF16, **self.options)
        before_memory()
        fill(model, mesh.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True, capturable=self.is_captured)
        # Words from the first rank's part of the table, since a dry job has no others.
        tokens = torch.randint(model.config.vocab_size // 8, (self.rows, self.tokens), device=mesh.device)

        def train(tokens: Tensor) -> Tensor:
            loss = forward_backward(model, {"input_ids": tokens, "labels": tokens})
            optimizer.step()
            optimizer.zero_grad()
            return loss

        run = capture(train, warmup=2) if self.is_captured else train
        return model, lambda: run(tokens)


_turn: Any = nullcontext()


def _take_turns(lock: Any) -> None:
    global _turn
    _turn = lock


@contextmanager
def _alone() -> Iterator[None]:
    """The process before may take a moment to give its memory back."""
    with _turn:
        deadline = time.monotonic() + 5
        while (memory := torch.cuda.mem_get_info())[0] < 0.9 * memory[1] and time.monotonic() < deadline:
            time.sleep(0.1)
        yield


def measure(job: Job, repeats: int) -> dict[str, Any]:
    """The median step's seconds and the peak bytes, or None if the job does not fit."""
    collectives.init("dry", rank=job.rank, world_size=math.prod(job.mesh.values()), network=collectives.Network())
    mesh = init_device_mesh("cuda", tuple(job.mesh.values()), mesh_dim_names=tuple(job.mesh))
    with ExitStack() as stack:
        try:
            return _measure(job.setup(mesh, lambda: stack.enter_context(_alone()))[1], job, repeats)
        except torch.OutOfMemoryError:
            return {"step": None, "peak": None}
        finally:
            gc.collect()
            torch.cuda.empty_cache()


def _measure(step: Callable[[], Tensor], job: Job, repeats: int) -> dict[str, Any]:
    def timed() -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    with receiving_noise(), with_a_last_stage(), chosen_by_lot(torch.device("cuda")):
        for _ in range(2 if job.is_captured else 1):
            timed()
        torch.cuda.reset_peak_memory_stats()
        times = [timed() for _ in range(repeats + (job.is_captured or repeats > 2))][-repeats:]
        row = {"step": statistics.median(times), "steps": times, "peak": torch.cuda.max_memory_allocated()}
        row |= {"reserved": torch.cuda.max_memory_reserved(), "machine": torch.cuda.get_device_name()}
        return row


def profile_of_this_gpu() -> DeviceProfile:
    return (torch.cuda.is_available() and profile_for(torch.cuda.get_device_name())) or device_profile("H100")


def measure_all(jobs: Iterable[Job], repeats: int) -> Iterator[dict[str, Any]]:
    """Each in a process of its own. One has the GPU, while the next few build their models."""
    context = multiprocessing.get_context("spawn")
    lock = context.Lock()

    def in_a_process(job: Job) -> dict[str, Any]:
        with ProcessPoolExecutor(1, context, _take_turns, (lock,)) as process:
            return process.submit(measure, job, repeats).result()

    with ThreadPoolExecutor(4) as threads:
        yield from threads.map(in_a_process, jobs)
