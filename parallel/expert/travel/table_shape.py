"""The table of counts that ranks exchange before their tokens.

It has a line for each rank. After a head, the line has an entry for each slice: its rows, whether any of its choices is
out of range, and how many of the rows each of that rank's experts takes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

# A table has room for so many, since ranks must agree on its size before they know each other's tokens.
MOST_SLICES = 16
ROWS, IS_INVALID, COUNTS = range(3)


class Shape(NamedTuple):
    """Of a table for `experts` experts, of which a rank has at `most` so many."""

    ranks: int
    experts: int
    most: int
    head: int

    @property
    def line(self) -> int:
        return self.head + MOST_SLICES * (COUNTS + self.most)

    def entries(self, table: Any) -> Any:
        """By rank and slice, of a tensor or an array."""
        return table[:, self.head :].reshape(self.ranks, MOST_SLICES, COUNTS + self.most)
