"""The `shardmesh` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Each is imported only when it is used: `run` starts its ranks before it spends a second on importing torch.
_COMMANDS = {
    "run": ("shardmesh.launch.run.launcher", "start a job and supervise its ranks; takes torchrun's flags"),
    "plan": ("shardmesh.launch.plan", "find the best layouts of a model on so many GPUs, with no GPU"),
    "measure": ("shardmesh.launch.measure", "time this GPU and its network, for plans and estimates"),
    "checkpoint": ("shardmesh.checkpoint.tools.cli", "inspect, verify and convert checkpoints"),
    "doctor": ("shardmesh.launch.doctor", "check torch, CUDA, CuPy, NCCL and MPI on this machine"),
    "merge-traces": ("shardmesh.launch.traces", "join the ranks' profiler traces into one, for Perfetto"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="shardmesh",
        usage="shardmesh COMMAND [arguments]",
        description="commands:\n" + "\n".join(f"  {name:14}{text}" for name, (_, text) in _COMMANDS.items()),
        epilog="`shardmesh COMMAND --help` describes one.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, help=argparse.SUPPRESS)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    return importlib.import_module(_COMMANDS[command][0]).main(argv[1:])
