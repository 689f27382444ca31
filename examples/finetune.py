"""Fine-tune a causal language model from Hugging Face on a text file, on any mesh.

    shardmesh run --standalone --nproc-per-node 4 examples/finetune.py --tp 2 --text notes.txt --out tuned

The model is built on meta, and each rank reads only its part of the weights. `from_pretrained` opens the result.
It needs the transformers package.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from corpus import batch_at, read_text
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from train import positive
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shardmesh import collectives
from shardmesh.checkpoint import export_pretrained, load_pretrained
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.parallel import Meter, forward_backward, parallelize, plan_of


def say(text: object) -> None:
    if collectives.world().rank == 0:
        print(text, flush=True)


def load_model(folder: str, mesh: DeviceMesh, example: Tensor, show_plan: bool) -> nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    parallelize(model, mesh, args=(example,), kwargs={"use_cache": False})
    if show_plan:
        say(plan_of(model))
    load_pretrained(model, folder)
    return model.train()


def next_token_loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs, use_cache=False).logits.flatten(0, 1), targets.flatten())


def train(model: nn.Module, tokens: Tensor, args: argparse.Namespace) -> None:
    optimizer, meter = torch.optim.AdamW(model.parameters(), lr=args.lr), Meter(model)
    for step in range(1, args.steps + 1):
        loss = forward_backward(model, batch_at(tokens, step, args.batch, args.length), loss_fn=next_token_loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step:>{len(str(args.steps))}}/{args.steps}  loss {loss.item():.4f}  {meter.read()}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to train on (default: Python's language reference)")
    parser.add_argument("--encoding", help="of that file (default: UTF-8, or what its byte-order mark says)")
    parser.add_argument("--out", type=Path, help="the folder to write the tuned model to")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--show-plan", action="store_true", help="print what is split how")
    for name, kind, default, meaning in (
        ("model", str, "distilbert/distilgpt2", "a name on the Hugging Face hub, or a folder"),
        ("tp", positive, 1, "ranks that split each layer; FSDP takes the rest"),
        ("steps", positive, 20, "steps to train for"),
        ("batch", positive, 4, "sequences in a step, over all ranks"),
        ("length", positive, 64, "tokens in a sequence"),
        ("lr", float, 1e-4, "AdamW's learning rate"),
        ("seed", int, 0, "for dropout"),
    ):
        parser.add_argument(f"--{name}", type=kind, default=default, help=f"{meaning} (default: {default})")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    ranks = collectives.world().size
    if ranks % args.tp:
        parser.error(f"--tp ({args.tp}) must divide the {ranks} ranks")
    try:
        text, folder = read_text(args.text, args.encoding), args.model
        if not Path(folder).is_dir():
            folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])
        tokenizer = AutoTokenizer.from_pretrained(folder)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= args.length:
        parser.error(f"the text has {len(tokens)} tokens, and --length {args.length} needs more than that")
    limit = getattr(AutoConfig.from_pretrained(folder), "max_position_embeddings", args.length)
    if args.length > limit:
        parser.error(f"--length {args.length} is more than the {limit} positions that the model has")
    mesh = init_device_mesh(args.device, (ranks // args.tp, args.tp), mesh_dim_names=("dp", "tp"))
    model = load_model(folder, mesh, batch_at(tokens, 0, 2, args.length)[0], args.show_plan)
    say(f"{args.model}, {len(tokens):,} tokens of text, FSDP {ranks // args.tp} x TP {args.tp} on {args.device}")
    torch.manual_seed(args.seed)
    train(model, tokens, args)
    if args.out:
        export_pretrained(model, args.out)
        if mesh.get_rank() == 0:
            tokenizer.save_pretrained(args.out)
        say(f"wrote {args.out}")


if __name__ == "__main__":
    main()
