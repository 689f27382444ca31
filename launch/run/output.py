"""The ranks' output: whole lines, labelled by rank, to the console and to log files."""

import contextlib
import os
import re
import selectors
import threading
import time
from collections import deque
from pathlib import Path

from shardmesh.launch.run.options import Options

STDOUT, STDERR = 1, 2

# A progress bar ends its lines with a carriage return alone.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")
_LONGEST_LINE = 2**20
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_console = threading.Lock()


def write(stream: int, data: bytes) -> None:
    """A reader that has gone away, as `head` does, is no reason to fail the job."""
    with _console, contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(stream, data) :]
            except BlockingIOError:
                time.sleep(0.01)


class Stream:
    """One rank's stdout or stderr."""

    def __init__(self, number: int, rank: int, local_rank: int, options: Options, folder: Path | None) -> None:
        self.number, self.label = number, f"[rank{rank}]: ".encode()
        self.own_label = re.compile(rb"^\[rank%d\]: ?" % rank)
        self.reader, self.writer = os.pipe()
        tee, redirected = (
            bool(by.get(local_rank, by.get(None, 0)) & number) for by in (options.tee, options.redirects)
        )
        self.shown = (tee or not redirected) and local_rank in (options.local_ranks_filter or {local_rank})
        self.file = None
        if folder is not None and (tee or redirected):
            self.file = open(folder / ("stdout.log" if number == STDOUT else "stderr.log"), "ab", buffering=0)  # noqa: SIM115
        self.rest = b""
        self.recent: deque[tuple[float, bytes]] = deque(maxlen=400)

    def take(self, data: bytes) -> None:
        """Empty data is the end of the stream."""
        if self.file is not None:
            with contextlib.suppress(OSError):
                self.file.write(data)
        text = self.rest + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self.rest = _LINE.findall(text, 0, end), text[end:]
        if self.rest and (not data or len(self.rest) > _LONGEST_LINE):
            lines, self.rest = [*lines, self.rest + b"\n"], b""
        # torch.distributed labels its tracebacks and warnings itself.
        lines = [self.own_label.sub(b"", line) for line in lines]
        now = time.time()
        self.recent.extend((now, line[:2000]) for line in lines)
        if self.shown:
            write(self.number, b"".join(self.label + line for line in lines))

    def last_words(self) -> tuple[str, str, float | None]:
        """The last lines; and if there is a traceback among the recent ones, the last, and when it was printed."""
        recent = self.recent.copy()
        lines = [line.decode(errors="replace").rstrip() for _, line in recent]
        tail = "\n".join(lines[-25:]).strip("\n")
        starts = [index for index, line in enumerate(lines) if line == _TRACEBACK]
        if not starts:
            return tail, "", None
        start, end = starts.pop(), len(lines)
        # The message follows the frames; what libraries print while exiting comes later.
        message = next((index for index in range(start + 1, end) if not lines[index].startswith(" ")), end - 1)
        end = next((index for index in range(message, end) if recent[index][0] > recent[message][0] + 0.05), end)
        while starts and start >= 2 and lines[start - 2].startswith(_CHAINED):
            start = starts.pop()
        return tail, "\n".join(lines[start:end]) + "\n", recent[start][0]


class Output:
    """A thread that reads the streams until all have ended."""

    def __init__(self, streams: list[Stream]) -> None:
        self.selector = selectors.DefaultSelector()
        self.reading = threading.Lock()
        for stream in streams:
            os.set_blocking(stream.reader, False)
            self.selector.register(stream.reader, selectors.EVENT_READ, stream)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while self.selector.get_map():
            for key, _ in self.selector.select(1):
                self.read(key.data)

    def read(self, stream: Stream) -> None:
        """Take what the pipe holds now."""
        with self.reading, contextlib.suppress(BlockingIOError):
            if stream.reader < 0:
                return
            stream.take(data := os.read(stream.reader, 2**20))
            if not data:
                self.selector.unregister(stream.reader)
                os.close(stream.reader)
                stream.reader = -1
                if stream.file is not None:
                    stream.file.close()

    def finish(self) -> None:
        """Call when the ranks are gone: passes on what is left."""
        for key in list(self.selector.get_map().values()):
            self.read(key.data)
            self.read(key.data)
