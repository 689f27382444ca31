"""The command line and the text that these examples share. Each goes on from the newest checkpoint in --out."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from shardmesh import collectives
from shardmesh.dtensor import init_device_mesh

sys.path.append(str(Path(__file__).parents[1]))
from corpus import read_text


def parse(description: str | None) -> argparse.Namespace:
    """It also has the `mesh`, the `tokenizer`, the text's `lines`, and each data-parallel rank's number of `rows`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a sample on each line; by default Python's language reference")
    parser.add_argument("--encoding", help="of --text, if that is not UTF-8")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="the rows of a micro-batch, over all ranks")
    for axis in ("pp", "cp", "tp"):
        parser.add_argument(f"--{axis}", type=int, default=1)
    job = parser.parse_args()
    ranks, others = collectives.world().size, job.pp * job.cp * job.tp
    if ranks % others or job.batch % (ranks // others):
        parser.error(f"pp * cp * tp must divide the {ranks} ranks, and what is left of those must divide --batch")
    shape, device = (job.pp, ranks // others, job.cp, job.tp), "cuda" if torch.cuda.is_available() else "cpu"
    job.mesh, job.rows = init_device_mesh(device, shape, mesh_dim_names=("pp", "dp", "cp", "tp")), job.batch // shape[1]
    job.lines = [line.strip() for line in read_text(job.text, job.encoding).splitlines() if len(line.split()) > 3]
    job.tokenizer = AutoTokenizer.from_pretrained(job.model)
    job.tokenizer.pad_token = job.tokenizer.pad_token or job.tokenizer.eos_token
    return job


def settings(job: argparse.Namespace) -> dict[str, object]:
    """For transformers' and TRL's arguments."""
    is_cpu = job.mesh.device_type == "cpu"
    steps = {"max_steps": job.steps, "save_steps": max(job.steps // 2, 1), "logging_steps": 1}
    sizes = {"per_device_train_batch_size": job.rows, "gradient_accumulation_steps": 2}
    return {"output_dir": str(job.out), "use_cpu": is_cpu, "bf16": not is_cpu, **steps, **sizes}


def has_checkpoint(job: argparse.Namespace) -> bool:
    return any(job.out.glob("checkpoint-*/trainer_state.json"))


def halves(line: str) -> tuple[str, str]:
    words = line.split()
    return " ".join(words[: len(words) // 2]), " " + " ".join(words[len(words) // 2 :])
