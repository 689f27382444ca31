"""Draws when each action of a schedule runs: a row for each rank, and time from left to right."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

# By kind, stage and micro-batch: the start and the end.
Times = Mapping[Any, tuple[float, float]]
_COLOURS = {"F": "tab:blue", "B": "tab:orange", "W": "tab:green"}


def as_text(times: Times, ranks: int) -> str:
    """A rank's later stages are marked by primes, and a dot is a wait."""
    labels = {action: action[0] + str(action[2]) + "'" * (action[1] // ranks) for action in times}
    width, length = max(map(len, labels.values())) + 1, round(max(end for _, end in times.values()))
    rows = [["."] * length for _ in range(ranks)]
    for action, (start, end) in times.items():
        rows[action[1] % ranks][round(start) : round(end)] = [labels[action], *"-" * round(end - start - 1)]
    lines = (
        f"rank {rank:<{len(str(ranks))}}  " + "".join(cell.ljust(width) for cell in row)
        for rank, row in enumerate(rows)
    )
    return "\n".join(line.rstrip() for line in lines)


def save_picture(times: Times, ranks: int, title: str, path: str | os.PathLike[str]) -> None:
    """A rank's later stages are darker."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    length, chunks = max(end for _, end in times.values()), max(stage for _, stage, _ in times) // ranks + 1
    figure = Figure(figsize=(min(2 + length / 4, 100), min(1.4 + ranks / 2.5, 100)), layout="constrained")
    plot = figure.add_subplot(title=title, xlabel="time", ylabel="rank", yticks=range(ranks), xlim=(0, length))
    for (kind, stage, microbatch), (start, end) in times.items():
        shade = 0.3 + 0.6 * (stage // ranks + 1) / chunks
        plot.barh(stage % ranks, end - start, 0.9, start, color=_COLOURS[kind], alpha=shade, edgecolor="white")
        plot.text((start + end) / 2, stage % ranks, str(microbatch), ha="center", va="center", fontsize=8)
    plot.invert_yaxis()
    names, kinds = {"F": "forward", "B": "backward", "W": "weights' gradients"}, {kind for kind, _, _ in times}
    patches = [Patch(color=_COLOURS[kind], label=name) for kind, name in names.items() if kind in kinds]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    figure.savefig(path)
