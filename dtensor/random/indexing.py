"""Which elements of a whole tensor the Philox kernel is to draw. It is apart so that planning needs no Triton."""

from typing import NamedTuple

MOST_LEVELS = 6


class Box(NamedTuple):
    """Elements at `start + sum(i * step)` of the whole tensor's memory, for each level's `(count, step)`."""

    start: int
    levels: tuple[tuple[int, int], ...]


class Launch(NamedTuple):
    """One launch of torch's kernel: the memory that it fills, its threads, and the generator's offset before it."""

    start: int
    stop: int
    threads: int
    offset: int
