"""Train a small Llama on a text file, with FSDP over tensor and sequence parallelism, in a pipeline if you like.

    shardmesh run --standalone --nproc-per-node 4 examples/train.py --tp 2 --steps 60 --checkpoints run
    shardmesh run --standalone --nproc-per-node 4 examples/train.py --pp 2 --microbatches 4 --steps 90 --checkpoints run

The second command resumes the first on another mesh. Without dropout, the losses are those of one device.
"""

import argparse
import contextlib
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from corpus import batch_at, byte_tokens, read_text
from llama import Llama
from torch import Tensor

from shardmesh import collectives
from shardmesh.checkpoint import Checkpointer
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.parallel import Meter, MixedPrecisionPolicy, forward_backward, parallelize


def build_model(args: argparse.Namespace, mesh: DeviceMesh, example: Tensor) -> Llama:
    """Shard the model before it has any memory, so that no rank ever holds all of it."""
    with torch.device("meta"):
        model = Llama(256, args.width, args.layers, args.heads, args.dropout)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if args.bf16 else None
    parallelize(model, mesh, args=(example,), mp_policy=policy, compile=args.compile)
    model.to_empty(device=mesh.device)
    torch.manual_seed(args.seed)
    model.initialize()
    return model


def next_token_loss(model: Llama, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten())


def train_step(model: Llama, optimizer: torch.optim.Optimizer, batch: tuple[Tensor, Tensor], parts: int) -> float:
    """Every rank passes the whole batch, and gets the loss on all of it."""
    loss = forward_backward(model, batch, microbatches=parts, loss_fn=next_token_loss)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(args: argparse.Namespace, tokens: Tensor, mesh: DeviceMesh) -> None:
    def say(line: str) -> None:
        if mesh.get_rank() == 0:
            print(line, flush=True)

    model = build_model(args, mesh, batch_at(tokens, 0, 2, args.length)[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    weights = sum(parameter.numel() for parameter in model.parameters())
    layout = f"{f'{args.pp} stages x ' if args.pp > 1 else ''}FSDP {mesh['dp'].size()} x TP {args.tp}"
    say(f"{weights:,} weights, {len(tokens):,} bytes of text, {layout} on {args.device}")
    state = {"model": model, "optimizer": optimizer}
    with (
        Checkpointer(args.checkpoints, state, every=args.save_every)
        if args.checkpoints
        else contextlib.nullcontext() as saver
    ):
        done = saver.resume() if saver else 0
        if done:
            say(f"resumed from step {done} in {args.checkpoints}")
        if done >= args.steps:
            say(f"nothing to do: give more than --steps {done} to go on")
            return
        meter = Meter(model)
        for step in range(done + 1, args.steps + 1):
            loss = train_step(model, optimizer, batch_at(tokens, step, args.batch, args.length), args.microbatches)
            if step % args.print_every == 0 or step in (done + 1, args.steps):
                say(f"step {step:>{len(str(args.steps))}}/{args.steps}  loss {loss:.4f}  {meter.read()}")
            if args.log and mesh.get_rank() == 0:
                with args.log.open("a") as log:
                    print(json.dumps({"step": step, "loss": loss}), file=log)
            if saver:
                saver.save(step) if step == args.steps else saver.step(step)
    if args.checkpoints:
        say(f"saved step {args.steps} in {args.checkpoints}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to train on (default: Python's language reference)")
    parser.add_argument("--encoding", help="of that file (default: UTF-8, or what its byte-order mark says)")
    parser.add_argument("--checkpoints", type=Path, help="the folder to save in, and to resume from")
    parser.add_argument("--log", type=Path, help="a file to append each step's loss to, as lines of JSON")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--compile", action="store_true", help="compile each block")
    for name, kind, default, meaning in (
        ("tp", positive, 1, "ranks that split each layer; FSDP takes the rest"),
        ("pp", positive, 1, "stages of a pipeline"),
        ("microbatches", positive, 1, "parts of a step's batch; a pipeline needs several to be fast"),
        ("steps", positive, 100, "the step to stop at"),
        ("save-every", positive, 50, "steps between checkpoints"),
        ("print-every", positive, 10, "steps between lines of progress"),
        ("batch", positive, 8, "sequences in a step, over all ranks"),
        ("length", positive, 64, "bytes in a sequence"),
        ("width", positive, 64, "the model's width"),
        ("layers", positive, 2, "its blocks"),
        ("heads", positive, 4, "its attention heads"),
        ("dropout", float, 0.0, "its dropout rate"),
        ("lr", float, 3e-3, "AdamW's learning rate"),
        ("seed", int, 0, "for the weights and dropout"),
    ):
        parser.add_argument(f"--{name}", type=kind, default=default, help=f"{meaning} (default: {default})")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        tokens = byte_tokens(read_text(args.text, args.encoding))
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    if len(tokens) <= args.length:
        parser.error(f"the text has {len(tokens)} bytes, and --length {args.length} needs more than that")
    ranks = collectives.world().size
    for whole, size, part, count in (
        ("the number of ranks", ranks, "--tp", args.tp),
        ("the number of ranks", ranks, "--pp times --tp", args.pp * args.tp),
        ("--width", args.width, "twice --heads", 2 * args.heads),
    ):
        if size % count:
            parser.error(f"{whole} ({size}) must be a multiple of {part} ({count})")
    shape = args.pp, ranks // (args.pp * args.tp), args.tp
    train(args, tokens, init_device_mesh(args.device, shape, mesh_dim_names=("pp", "dp", "tp")))


if __name__ == "__main__":
    main()
