"""Cross entropy over a vocabulary that is split across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loss_parallel() -> Iterator[None]:
    """Mark a loss over logits that are a DTensor split along the classes.

    The rules of `log_softmax` and `nll_loss` never gather a split dim: ranks exchange only a few numbers for each
    token. That holds outside this context too, so it changes nothing, and `backward` need not run inside it.

    Example:
        >>> head = parallelize_module(nn.Linear(4, 100), mesh, ColwiseParallel(use_local_output=False))
        >>> logits = head(torch.randn(3, 4))
        >>> with loss_parallel(), CommDebugMode() as sent:
        ...     nn.functional.cross_entropy(logits, torch.tensor([5, 50, 99])).backward()
        >>> print(logits.to_local().shape, {record.kind for record in sent.records})  # No all-gather.
        torch.Size([3, 50]) {'all_reduce'}
    """
    yield
