"""Saves a run every so many steps and when it is told to stop, and resumes it."""

import logging
import numbers
import signal
from collections.abc import MutableMapping
from types import TracebackType
from typing import Any, Self

import torch

from shardmesh.checkpoint import loader_workers as loader_workers
from shardmesh.checkpoint.api import start_save, write_now
from shardmesh.checkpoint.errors import CheckpointError, DamagedCheckpointError, listing
from shardmesh.checkpoint.io.storage import Folder, Location, open_folder
from shardmesh.checkpoint.loading.matching import OptionalState
from shardmesh.checkpoint.loading.stages import read_checkpoint
from shardmesh.checkpoint.ranks import AnyGroup, CheckpointRanks
from shardmesh.checkpoint.saving import background
from shardmesh.checkpoint.saving.stages import Items, write_checkpoint
from shardmesh.checkpoint.steps import StepFolders
from shardmesh.checkpoint.termination import SignalHold
from shardmesh.collectives.control import values_of

logger = logging.getLogger("shardmesh.checkpoint")

_GENERATORS = "default_generators"


class Checkpointer:
    """Keeps a run's checkpoints in `folder/step-00000100` and so on. Every rank makes the same calls.

    torch's default generators are saved and restored with the state.

    Args:
        folder: A path or fsspec URL that all ranks share.
        state: What `save` and `load` take. It is read at each save, so it should hold the objects themselves.
        every: Steps between saves; None to save only when asked, or when told to stop.
        keep: How many checkpoints to keep; None for all.
        asynchronous: Whether `step` saves as `async_save` does, and not as `save`.
        process_group: The ranks that take part; by default the whole job.

    Attributes:
        skipped: For each step that `resume` passed over, the reason.

    Example:
        >>> def train(steps):
        ...     model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        ...     optimizer = torch.optim.AdamW(model.parameters())
        ...     with checkpoint.Checkpointer("run", {"model": model, "optimizer": optimizer}, every=2) as saver:
        ...         start = saver.resume()
        ...         for step in range(start, steps):
        ...             model(torch.randn(2, 4)).sum().backward()
        ...             optimizer.step()
        ...             optimizer.zero_grad()
        ...             saver.step(step + 1)
        ...     return start
        >>> print(train(3), train(5))  # The second run starts from the first one's last save.
        0 2
    """

    def __init__(
        self,
        folder: Location,
        state: MutableMapping[str, Any],
        *,
        every: int | None = None,
        keep: int | None = 3,
        asynchronous: bool = True,
        process_group: AnyGroup | None = None,
    ) -> None:
        for name, number in (("every", every), ("keep", keep)):
            if number is not None and not (isinstance(number, int) and number > 0):
                raise ValueError(f"{name} must be a positive whole number or None, not {number!r}")
        if not isinstance(state, MutableMapping) or _GENERATORS in state:
            raise ValueError(f"state must be a dict, such as {{'model': model}}, without the key {_GENERATORS!r}")
        self.skipped: dict[int, str] = {}
        self._steps, self._state, self._process_group = StepFolders(open_folder(folder)), state, process_group
        self._every, self._keep, self._asynchronous = every, keep, asynchronous
        self._newest: int | None = None
        self._pending: background.PendingSave | None = None
        self._signals = SignalHold()

    @property
    def _ranks(self) -> CheckpointRanks:
        """Found at each use, since the job may start after this object is made."""
        return CheckpointRanks.of(self._process_group)

    def resume(self, *, strict: bool = True, from_rank: int | None = None) -> int:
        """Load the newest checkpoint that is whole, and return its step; 0 if the run has none yet.

        Damaged and unfinished ones are skipped, with a warning. A state that does not fit raises, as does a run
        whose checkpoints are all damaged. `strict` and `from_rank` are as in `load`.
        """
        self._signals.take_turn(self._ranks.size)
        self._ranks.stage(background.finish)
        self.skipped = {}
        steps = self._ranks.on_first(lambda: sorted(self._steps.found().items(), reverse=True))
        for step, _ in steps:
            state = {**self._state, _GENERATORS: (generators := OptionalState())}
            try:
                left_out = read_checkpoint(state, self._steps.at(step), self._ranks, strict, from_rank)
            except DamagedCheckpointError as error:
                self.skipped[step] = str(error)
                self._say(logging.WARNING, f"skipping step {step}: {error}")
                continue
            self._state.update({key: state[key] for key in self._state})
            self._restore_generators(generators)
            if left_out:
                self._say(logging.WARNING, f"the state has no {listing(left_out)}, which step {step} also holds")
            self._say(logging.WARNING if self.skipped else logging.INFO, f"resuming from {self._steps.at(step)}")
            self._newest = step
            return step
        if any(committed for _, committed in steps):
            reasons = "; ".join(f"step {step}: {reason}" for step, reason in self.skipped.items())
            raise DamagedCheckpointError(f"no checkpoint in {self._steps} is whole; move them to start anew: {reasons}")
        return 0

    def step(self, step: int) -> bool:
        """Call after each step, with the number of steps done. Saves if that is due, and returns whether it was.

        If any rank has had SIGTERM, SIGHUP or a first Ctrl-C, all save this step and raise `SystemExit(143)`,
        `SystemExit(129)` or `KeyboardInterrupt`; of several Checkpointers in one loop, each saves and the last raises.
        One exchange on the host.
        """
        self._signals.take_turn(self._ranks.size)
        failed = self._pending is not None and self._pending.done() and self._pending.wait() is not None
        stop, later, any_failed = self._agree(step, self._signals.requested, self._signals.awaits_another(step), failed)
        if stop:
            self.save(step)
            folder = self._steps.at(step)
            self._say(logging.WARNING, f"stopping on {signal.Signals(stop).name}, with step {step} saved in {folder}")
            if not later:
                self._signals.stop(stop)
            self._signals.postpone(step, stop)
            return True
        if any_failed:
            self._ranks.stage(background.finish)
        if self._every is None or step % self._every or step == self._newest:
            return False
        self._save(step, self._asynchronous)
        return True

    def save(self, step: int) -> None:
        """Save now, and return when the checkpoint is safe."""
        try:
            self.wait()
        except CheckpointError as error:
            # This save supersedes the one that failed, and may be the run's last chance.
            self._say(logging.WARNING, str(error))
        self._agree(step)
        self._save(step, asynchronous=False)

    def wait(self) -> None:
        """Wait for the save that `step` began, and raise its error."""
        background.finish()

    def close(self) -> None:
        """Wait for the last save. The last Checkpointer to close leaves the signals to their earlier handlers."""
        try:
            self.wait()
        finally:
            self._signals.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is None:
            self.close()
        else:
            # Waiting could hold back the error for as long as another rank is stuck. The exit waits for the writer.
            self._signals.release(deliver=False)

    def _agree(self, step: int, *votes: int) -> list[int]:
        """Check the step's number, and return for each vote the highest that any rank gave."""
        own = [int(step) if isinstance(step, numbers.Integral) and 0 <= step < 1 << 62 else -1, *votes]
        group = self._ranks.group
        steps, *told = zip(*(values_of(group, own) if group else [own]), strict=True)
        if min(steps) < 0:
            raise CheckpointError(f"a step is a whole number from 0 on, on every rank; this rank gave {step!r}")
        if min(steps) != max(steps):
            raise CheckpointError(f"the ranks are at different steps, from {min(steps)} to {max(steps)}")
        if self._newest is None:
            self._newest = self._ranks.on_first(lambda: self._newest_before(step))
        if step < self._newest:
            raise CheckpointError(f"step {step} comes before step {self._newest}, which {self._steps} already holds")
        return list(map(max, told))

    def _newest_before(self, step: int) -> int:
        newest = max(
            (n for n, committed in self._steps.found().items() if committed and n not in self.skipped), default=-1
        )
        if newest >= step:
            raise CheckpointError(
                f"{self._steps} already holds step {newest}, and this run is at step {step}; call resume() first, "
                "or use another folder"
            )
        return newest

    def _save(self, step: int, asynchronous: bool) -> None:
        def write(items: Items, folder: Folder, ranks: CheckpointRanks) -> None:
            ranks.on_first(lambda: self._steps.begin(step))
            write_checkpoint(items, folder, ranks)
            self.skipped.pop(step, None)
            ranks.on_first(lambda: self._steps.prune(step, self._keep, self.skipped))

        generators = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.get_rng_state()
        state = {**self._state, _GENERATORS: generators}
        if asynchronous:
            self._pending = start_save(state, self._steps.at(step).location, self._ranks, write)
        else:
            write_now(state, self._steps.at(step).location, self._ranks, write)
        self._newest = step

    def _restore_generators(self, saved: OptionalState) -> None:
        if "cpu" in saved.found:
            torch.set_rng_state(saved.found["cpu"])
        if "cuda" in saved.found and torch.cuda.is_available():
            torch.cuda.set_rng_state(saved.found["cuda"])
        if saved.ambiguous:
            self._say(logging.WARNING, "torch's generators differed between the ranks that saved, and stay as they are")

    def _say(self, level: int, text: str) -> None:
        if self._ranks.rank == 0:
            logger.log(level, "shardmesh checkpointer: %s", text)
