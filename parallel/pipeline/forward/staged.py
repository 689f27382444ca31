"""The tensor that the model's code gets for a value that only one stage has."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardmesh.dtensor.torch_private import make_wrapper
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.staged_tensors import OnOneStage

if TYPE_CHECKING:
    from shardmesh.parallel.pipeline.forward.blanks import Blank
    from shardmesh.parallel.pipeline.forward.line import Line, Trip


def _of_the_blank(name: str) -> Any:
    def read(x: Staged) -> Any:
        with private.without_functions():
            return getattr(x.blank, name)

    return property(read)


class Staged(OnOneStage):
    """Every rank has one, and makes the same calls on it. `ops` gives it its `__torch_function__`.

    Attributes:
        blank: It answers all questions but those about values.
        value: On the stage's ranks, what the model would have there without a pipeline; elsewhere None.
        trip: The forward that made it.
        copies: Those that other stages have of it.
    """

    line: Line
    blank: Blank
    stage: int
    value: Any
    trip: Trip
    copies: dict[Any, Staged]
    viewed: Staged | None = None  # Kept alive, as a view's base is.

    # These are read so often that it pays to spare them the function modes.
    shape, dtype, device = _of_the_blank("shape"), _of_the_blank("dtype"), _of_the_blank("device")
    ndim, requires_grad = _of_the_blank("ndim"), _of_the_blank("requires_grad").setter(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]

    @staticmethod
    def of(line: Line, blank: Blank, stage: int, value: Any) -> Staged:
        with private.without_functions():
            x = make_wrapper(Staged, blank.shape, dtype=blank.dtype, device=blank.device)
        vars(x).update(line=line, blank=blank, stage=stage, value=value, trip=line.trip, copies={})
        blank.memory.holders += 1
        return x

    def computed(self) -> Tensor:
        """The value on every stage: a plain tensor or a DTensor, as without a pipeline. Differentiable."""
        with self.line.travelling():
            return self.line.deliver(self)

    def full_tensor(self) -> Tensor:
        x: Any = self.computed()
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def converted(self, change: Any) -> Staged:
        """With `change` applied on its own stage. That may give the value another layout, and nothing more."""
        x = Staged.of(self.line, self.blank, self.stage, None if self.value is None else change(self.value))
        self.blank.memory.holders, x.trip, x.viewed = self.blank.memory.holders - 1, self.trip, self
        return x

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It sends nothing, so that one rank alone can print it."""
        return f"Staged(shape={tuple(self.blank.shape)}, dtype={self.blank.dtype}, stage={self.stage})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise PlanError(
            f"{op} got a tensor of another pipeline stage by a way that cannot be followed; give it x.full_tensor()"
        )
