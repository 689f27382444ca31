"""Text to train on: reading it from a file, and cutting batches from it."""

import json
from pathlib import Path

import torch
from torch import Tensor


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text with plain newlines, or with no file the Python language reference that comes with Python.

    Without `encoding`, the file is UTF-8, or says by a byte-order mark which Unicode form it is.
    """
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    if not encoding:
        with path.open("rb") as file:
            marked = json.detect_encoding(file.read(4))  # Its other answers are guesses, which binary files satisfy.
        encoding = marked if marked in ("utf-16", "utf-32") else "utf-8"
    advice = "if it is text, give its encoding, as in --encoding cp1252 or --encoding utf-16-le"
    try:
        text = path.read_text(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {encoding} at byte {error.start}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path}, read as {encoding}, has NUL characters; {advice}")
    return text.removeprefix("\ufeff")


def byte_tokens(text: str) -> Tensor:
    """One token, below 256, for each byte of the text in UTF-8."""
    data = bytearray(text.encode())
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


def batch_at(tokens: Tensor, step: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
    """The whole job's inputs and targets for a step. They depend on nothing else, so any mesh can resume."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - length, (rows,), generator=generator, device="cpu")
    windows = tokens.unfold(0, length + 1, 1)[starts].long()
    return windows[:, :-1], windows[:, 1:]
