"""What saving and loading raise."""

import contextlib
from collections.abc import Iterator, Sequence


class CheckpointError(RuntimeError):
    """A save or a load failed. Every rank raises it, whichever rank met the cause.

    `CheckpointException` is PyTorch's name for the same class.

    Example:
        >>> checkpoint.save({"weight": torch.ones(4)}, checkpoint_id="run")
        >>> try:
        ...     checkpoint.load({"weight": torch.ones(5)}, checkpoint_id="run")
        ... except checkpoint.CheckpointError as error:
        ...     print(error)
        the state does not fit ...: 'weight' has shape (5,) here, and (4,) in ...
        >>> print(checkpoint.CheckpointException is checkpoint.CheckpointError)
        True
    """


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut, changed, or from another save.

    Example, in one process:
        >>> from pathlib import Path
        >>> checkpoint.save({"weight": torch.ones(4)}, checkpoint_id="run")
        >>> next(Path("run").glob("*.safetensors")).unlink()
        >>> try:
        ...     checkpoint.load({"weight": torch.ones(4)}, checkpoint_id="run")
        ... except checkpoint.DamagedCheckpointError as error:
        ...     print(error)
        /.../run/data-....safetensors, which holds 'weight', is missing
    """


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
