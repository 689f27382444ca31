"""Draws which ranks hold which part of a tensor."""

from __future__ import annotations

import html
import itertools
import sys
from typing import NamedTuple

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import DTensor

_MOST_RUNS, _MOST_OWNERS = 16, 8
# For terminals and for pictures.
_COLOURS = [(153, "#afd7ff"), (223, "#ffd7af"), (157, "#afffaf"), (218, "#ffafd7"), (183, "#d7afff"), (230, "#ffffd7")]


class _Grid(NamedTuple):
    """Cells of text under headings, and for each cell a number that is the same where the owners are."""

    title: str
    cells: list[list[str]]
    colours: list[list[int | None]]


def _span(runs: tuple[range, ...]) -> str:
    shown = [f"{run.start}:{run.stop}" for run in runs[:3]]
    return " ".join([*shown, *["..."] * (len(runs) > 3)]) or "none"


def _owners(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:_MOST_OWNERS])) + ", ..." * (len(ranks) > _MOST_OWNERS)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def _grid(layout: Layout) -> _Grid:
    mesh = layout.mesh
    held: dict[tuple[tuple[range, ...], ...], list[int]] = {}
    for coordinate in itertools.product(*map(range, mesh.shape)):
        held.setdefault(layout.ranges(coordinate), []).append(int(mesh._table[coordinate]))
    title = f"{layout} on {mesh}" + ("; each rank holds a term of a pending reduction" if layout.is_pending else "")
    runs = [sorted({run for part in held for run in part[dim]}, key=min) for dim in range(len(layout.shape))]
    if len(runs) not in (1, 2) or not all(0 < len(each) <= _MOST_RUNS for each in runs):
        cells = [["", *(f"dim {dim}" for dim in range(len(runs)))]]
        cells += [[_owners(ranks), *map(_span, part)] for part, ranks in held.items()]
        return _Grid(title, cells, [[None if row == 0 else row - 1] * len(cells[0]) for row in range(len(cells))])
    owner = {box: index for index, part in enumerate(held) for box in itertools.product(*part)}
    names = [_owners(ranks) for ranks in held.values()]
    rows = [(run,) for run in runs[0]] if len(runs) == 2 else [()]
    colours: list[list[int | None]] = [[None, *(owner[(*row, column)] for column in runs[-1])] for row in rows]
    cells = [
        [_span(row) if row else "", *(names[i or 0] for i in line[1:])] for row, line in zip(rows, colours, strict=True)
    ]
    return _Grid(title, [["", *(_span((run,)) for run in runs[-1])], *cells], [[None] * len(colours[0]), *colours])


def _text(grid: _Grid, coloured: bool) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*grid.cells, strict=True)]
    rule = "+".join(["", *("-" * width for width in widths), ""])
    lines = [grid.title, rule]
    for row, colours in zip(grid.cells, grid.colours, strict=True):
        cells = [text.center(width) for text, width in zip(row, widths, strict=True)]
        for index, colour in enumerate(colours):
            if coloured and colour is not None:
                cells[index] = f"\x1b[30;48;5;{_COLOURS[colour % len(_COLOURS)][0]}m{cells[index]}\x1b[0m"
        lines += ["|".join(["", *cells, ""]), rule]
    return "\n".join(lines)


def picture(layout: Layout) -> str:
    """The drawing as SVG."""
    grid, height = _grid(layout), 36
    widths = [9 * max(map(len, column)) + 24 for column in zip(*grid.cells, strict=True)]
    edges = list(itertools.accumulate(widths, initial=1))
    size = f'width="{max(edges[-1] + 1, 8 * len(grid.title))}" height="{height * (len(grid.cells) + 1) + 2}"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="13">']
    parts += ['<rect width="100%" height="100%" fill="white"/>', f'<text x="1" y="22">{html.escape(grid.title)}</text>']
    for row, (texts, colours) in enumerate(zip(grid.cells, grid.colours, strict=True), 1):
        for text, colour, (left, right) in zip(texts, colours, itertools.pairwise(edges), strict=True):
            if colour is not None:
                fill = f'fill="{_COLOURS[colour % len(_COLOURS)][1]}" stroke="#444"'
                parts.append(f'<rect x="{left}" y="{row * height}" width="{right - left}" height="{height}" {fill}/>')
            parts.append(f'<text x="{(left + right) // 2}" y="{row * height + 23}" text-anchor="middle">{text}</text>')
    return "\n".join([*parts, "</svg>"])


def visualize_sharding(dtensor: DTensor, header: str = "", use_rich: bool = False) -> None:
    """Draw a tensor's layout, on the mesh's first rank: as text, or in a notebook as a picture. Does not communicate.

    Args:
        dtensor: One or two dims are drawn as a grid; more are listed rank by rank.
        header: A line to print above.
        use_rich: Colour the text.

    Example:
        >>> visualize_sharding(zeros(4, 5, device_mesh=mesh, placements=[Shard(1)]))
        float32[4, 5]|S(1) on DeviceMesh((2,), 'cpu')
        +-----+--------+--------+
        |     |  0:3   |  3:5   |
        +-----+--------+--------+
        | 0:4 | rank 0 | rank 1 |
        +-----+--------+--------+
    """
    if not isinstance(dtensor, DTensor):
        raise TypeError(f"visualize_sharding draws a DTensor, not a {type(dtensor).__name__}")
    if any(dtensor.device_mesh._here()):
        return
    if header:
        print(header)
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display({"image/svg+xml": picture(dtensor._layout)}, raw=True)
    else:
        print(_text(_grid(dtensor._layout), use_rich))
