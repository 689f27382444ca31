"""Sizes, times, meshes and tables, as estimates and plans print them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def describe(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in mesh.items())


def scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = sum(count >= base**power for power in range(1, len(units)))
    return f"{count / base**power:.{2 if power else 0}f} {units[power]}".rstrip()


def as_bytes(count: float) -> str:
    return scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def as_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f} ms"


def as_table(rows: Sequence[Sequence[str]], of_words: int = 1) -> str:
    """The first `of_words` columns are set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fillers = [str.ljust] * of_words + [str.rjust] * (len(widths) - of_words)
    lines = (
        "  ".join(fill(cell, width) for fill, cell, width in zip(fillers, row, widths, strict=True)) for row in rows
    )
    return "\n".join(map(str.rstrip, lines))
