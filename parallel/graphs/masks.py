"""transformers makes every attention mask dense while a graph is recorded, since it cannot then read a tensor.

Here it does so only where the mask depends on the batch. Plain causal attention keeps its faster kernel.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private


class Masks:
    """For the warm-up calls and the recording alike, so that compiled code gets the same arguments in both."""

    may_be_packed = False  # Whether a row can hold several documents, told apart by their positions.

    @contextmanager
    def as_in_eager_code(self) -> Iterator[None]:
        masking: Any = sys.modules.get("transformers.masking_utils")
        with ExitStack() as stack:
            if hasattr(masking, "is_tracing") and hasattr(masking, "find_packed_sequence_indices"):
                documents = partial(self._documents, masking.find_packed_sequence_indices)
                stack.enter_context(
                    mock.patch.multiple(masking, is_tracing=_depends_on_batch, find_packed_sequence_indices=documents)
                )
            yield

    def _documents(self, number: Callable[[Any], Any], positions: torch.Tensor) -> torch.Tensor | None:
        documents = number(positions)
        if torch.compiler.is_compiling() or self.may_be_packed:
            return documents
        if torch.cuda.is_current_stream_capturing():
            private.assert_on_device(
                ~local_of(documents).any(), "a step that was captured on whole rows got packed ones"
            )
            return None
        self.may_be_packed = bool(documents.any())
        return documents if self.may_be_packed else None


def _depends_on_batch(tensor: torch.Tensor | None = None) -> bool:
    return tensor is not None
