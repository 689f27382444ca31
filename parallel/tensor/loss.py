"""Cross entropy over a vocabulary that is split across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loss_parallel() -> Iterator[None]:
    """Mark a loss over logits that are a DTensor split along the classes.

    The rules of `log_softmax` and `nll_loss` never gather a split dim: ranks exchange only a few numbers for each
    token. That holds outside this context too, so it changes nothing, and `backward` need not run inside it.
    """
    yield
