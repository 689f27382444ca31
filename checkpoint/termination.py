"""Holds SIGTERM back until a run has been saved. A process has one such signal, so its Checkpointers share it."""

import contextlib
import itertools
import os
import signal
import weakref
from types import FrameType
from typing import Any, NoReturn

# Weak, so that a Checkpointer that was dropped without `close` does not hold the signal for ever.
_holds: "weakref.WeakSet[SignalHold]" = weakref.WeakSet()
_requested = False
_clock = itertools.count(1)


class _Handler:
    """Notes the signal while anything holds it back, and otherwise acts as the handler that it replaced."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _requested
        if _holds:
            _requested = True
        elif callable(self.earlier):
            self.earlier(number, frame)
        elif self.earlier == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class SignalHold:
    """One Checkpointer's claim on the signal. Python lets only the main thread set a handler."""

    def __init__(self) -> None:
        #: When its Checkpointer last resumed or stepped, and the time before that; 0 for never.
        self._last_turn = self._turn_before = 0
        self._ranks = 0
        #: The steps that it has saved because of the signal.
        self._saved: list[int] = []
        _holds.add(self)
        if not isinstance(earlier := signal.getsignal(signal.SIGTERM), _Handler):
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGTERM, _Handler(earlier or signal.SIG_DFL))

    @property
    def requested(self) -> bool:
        return _requested and self in _holds

    def take_turn(self, ranks: int) -> None:
        """Note that its Checkpointer, which spans so many ranks, takes part in the training loop."""
        self._turn_before, self._last_turn, self._ranks = self._last_turn, next(_clock), ranks

    def awaits_another(self, step: int) -> bool:
        """Whether to go on after saving `step`, since another Checkpointer of the loop has yet to save it.

        None waits twice, as the other may never come. None waits for one of fewer ranks, which the rest do not have.
        """
        others = [hold for hold in _holds if hold is not self and hold._ranks >= self._ranks]
        in_loop = [hold for hold in others if hold._last_turn > self._turn_before]
        return not self._saved and any(step not in hold._saved for hold in in_loop)

    def postpone(self, step: int) -> None:
        """Go on with `step` saved. From here on this rank counts as signalled, whichever rank really was."""
        global _requested
        _requested = True
        self._saved.append(step)

    def release(self, deliver: bool = True) -> None:
        """The last to let go puts the earlier handler back, and if asked gives it a signal that was held."""
        global _requested
        _holds.discard(self)
        if _holds:
            return
        held, _requested = _requested, False
        if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
            with contextlib.suppress(ValueError):
                signal.signal(signal.SIGTERM, handler.earlier)
            if held and deliver:
                signal.raise_signal(signal.SIGTERM)

    def stop(self) -> NoReturn:
        """End the process in good order, after the script's own handler if it has one."""
        handler = signal.getsignal(signal.SIGTERM)
        _holds.clear()
        self.release(deliver=isinstance(handler, _Handler) and callable(handler.earlier))
        raise SystemExit(128 + signal.SIGTERM)


def _forget() -> None:
    """A forked worker inherits the handler, and has nothing to save."""
    global _requested
    _holds.clear()
    _requested = False


os.register_at_fork(after_in_child=_forget)
