"""What saving and loading raise."""

import contextlib
from collections.abc import Iterator, Sequence


class CheckpointError(RuntimeError):
    """A save or a load failed. Every rank raises it, whichever rank met the cause."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut, changed, or from another save."""


def listing(names: Sequence[object], limit: int = 6) -> str:
    """The first few names for a message, and a count of the rest."""
    shown = ", ".join(repr(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Say what was being done, to which file, when the operating system or an object store refuses."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"cannot {action}: {type(error).__name__}: {error}") from error
