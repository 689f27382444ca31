"""A folder of files, on a mounted file system or behind fsspec, with the few operations that checkpoints need."""

import abc
import contextlib
import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any

from shardmesh.checkpoint.errors import CheckpointError

Location = str | os.PathLike[str]
Write = Callable[[bytes | memoryview], object]
ReadInto = Callable[[int, memoryview], None]

# How much may be written before the kernel is asked to start sending it to the disk.
_WRITEBACK_BYTES = 16 << 20


class Folder(abc.ABC):
    """Names are plain file names. A file that is not there raises `FileNotFoundError`."""

    #: Unwanted bytes between two wanted ranges that cost less to read than a second request does.
    gap_bytes: int
    #: Whether a request takes so long that many should be under way at once.
    remote: bool

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    def path(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def child(self, name: str) -> "Folder":
        return open_folder(self.path(name))

    def read(self, name: str, start: int, stop: int) -> bytes:
        data = bytearray(stop - start)
        with self.open(name, start, stop) as read_into:
            read_into(start, memoryview(data))
        return bytes(data)

    @abc.abstractmethod
    def make(self) -> None:
        """Create the folder and its parents, durably, if they are not there."""

    @abc.abstractmethod
    def files(self) -> dict[str, int]:
        """The size of each file; nothing if there is no such folder."""

    @abc.abstractmethod
    def folders(self) -> list[str]:
        """The names of the folders inside."""

    @abc.abstractmethod
    def size(self, name: str) -> int: ...

    @abc.abstractmethod
    def open(self, name: str, start: int, stop: int) -> contextlib.AbstractContextManager[ReadInto]:
        """A function that fills a buffer from an offset between `start` and `stop`, or raises `EOFError`."""

    @abc.abstractmethod
    def create(self, name: str) -> contextlib.AbstractContextManager[Write]:
        """Write a file under a name that nothing refers to yet. It is durable when the block ends."""

    @abc.abstractmethod
    def replace(self, name: str, data: bytes, draft: str) -> None:
        """Make `name` hold `data`, atomically and durably. A failure may leave a file named `draft`."""

    @abc.abstractmethod
    def rename(self, old: str, new: str) -> None: ...

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it is there."""

    @abc.abstractmethod
    def remove_if_empty(self) -> None: ...

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other processes from committing to this folder, where the storage has locks."""
        return contextlib.nullcontext()


class LocalFolder(Folder):
    gap_bytes = 1 << 10
    remote = False

    def make(self) -> None:
        missing, path = [], self.location
        while not os.path.exists(path):
            missing.append(path)
            path = os.path.dirname(path)
        os.makedirs(self.location, exist_ok=True)
        for path in missing:
            _sync_folder(os.path.dirname(path))

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> dict[str, int]:
        sizes = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_dir()]

    def size(self, name: str) -> int:
        with contextlib.suppress(NotADirectoryError):
            status = os.stat(self.path(name))
            # Opening a pipe would block for ever.
            if stat.S_ISREG(status.st_mode):
                return status.st_size
        raise FileNotFoundError(errno.ENOENT, "not a regular file", self.path(name))

    @contextlib.contextmanager
    def open(self, name: str, start: int, stop: int) -> Iterator[ReadInto]:
        def read_into(offset: int, out: memoryview) -> None:
            while len(out):
                count = os.preadv(descriptor, [out], offset)
                if count == 0:
                    raise EOFError(f"the file ends at byte {offset}")
                offset, out = offset + count, out[count:]

        with _opened(self.path(name)) as descriptor:
            yield read_into

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Write]:
        written = sent = 0

        def write(data: bytes | memoryview) -> None:
            nonlocal written, sent
            written += file.write(data)
            if written - sent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # On Linux this starts writing the range out, so the disk works while we fill the next one.
                with contextlib.suppress(OSError):
                    os.posix_fadvise(file.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
                sent = written

        with open(self.path(name), "xb", buffering=1 << 16) as file:
            yield write
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(self.location)

    def replace(self, name: str, data: bytes, draft: str) -> None:
        with self.create(draft) as write:
            write(data)
        self.rename(draft, name)

    def rename(self, old: str, new: str) -> None:
        os.replace(self.path(old), self.path(new))
        _sync_folder(self.location)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.location)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _opened(self.location) as descriptor:
            # Some network file systems have no locks.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing is not enough: a data loader's worker, forked meanwhile, shares the descriptor.
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_folder(path: str) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # These mean that the file system has no such operation, and not that data was lost.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


class RemoteFolder(Folder):
    """A folder behind fsspec. On an object store a PUT is atomic and durable, and a folder is only a prefix."""

    gap_bytes = 1 << 20
    remote = True

    def __init__(self, location: str, system: Any, root: str) -> None:
        super().__init__(location)
        self._system, self._root = system, root.rstrip("/")
        # Only an object store's file system has paths that split into a bucket and a key.
        self._is_object_store = hasattr(system, "split_path")

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _entries(self, kind: str) -> dict[str, int]:
        # Other ranks write here too, so a remembered listing is worthless.
        self._system.invalidate_cache()
        try:
            found = self._system.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        inside = (entry for entry in found if entry["type"] == kind and entry["name"].rstrip("/") != self._root)
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in inside}

    def make(self) -> None:
        # On an object store this would create a bucket, which a mistyped name should never do.
        if not self._is_object_store:
            self._system.makedirs(self._root, exist_ok=True)

    def files(self) -> dict[str, int]:
        return self._entries("file")

    def folders(self) -> list[str]:
        return list(self._entries("directory"))

    def size(self, name: str) -> int:
        self._system.invalidate_cache()
        return int(self._system.size(self._key(name)))

    @contextlib.contextmanager
    def open(self, name: str, start: int, stop: int) -> Iterator[ReadInto]:
        data = memoryview(self._system.cat_file(self._key(name), start=start, end=stop) if stop > start else b"")
        if len(data) != stop - start:
            raise EOFError(f"got {len(data)} bytes from offset {start}, and not {stop - start}")

        def read_into(offset: int, out: memoryview) -> None:
            out[:] = data[offset - start : offset - start + len(out)]

        yield read_into

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Write]:
        with self._system.open(self._key(name), "wb") as file:
            yield file.write

    def replace(self, name: str, data: bytes, draft: str) -> None:
        self._system.pipe_file(self._key(name if self._is_object_store else draft), data)
        if not self._is_object_store:
            self.rename(draft, name)

    def rename(self, old: str, new: str) -> None:
        if self._is_object_store:
            self._system.cp_file(self._key(old), self._key(new))
            self.remove(old)
        else:
            self._system.mv(self._key(old), self._key(new))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._key(name))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if not (self._is_object_store or self.files() or self.folders()):
                self._system.rmdir(self._root)


def open_folder(location: Location) -> Folder:
    """The folder at a path or an fsspec URL. Nothing is read or made yet."""
    text = os.fspath(location)
    if not text:
        raise CheckpointError("the folder's name is empty; pass a path or a URL such as s3://bucket/run")
    if re.match(r"[a-z][a-z0-9]+:/[^/]", text):
        raise CheckpointError(
            f"{text} looks like a URL that lost a slash, as in a pathlib.Path; pass a URL as a string"
        )
    if "://" not in text or text.startswith(("file://", "local://")):
        return LocalFolder(os.path.abspath(os.path.expanduser(text.rpartition("://")[2])))
    import fsspec

    try:
        system, root = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise CheckpointError(f"cannot open {text}: {error}") from error
    return RemoteFolder(text.rstrip("/"), system, root)


def open_file(location: Location) -> tuple[Folder, str]:
    """The folder that holds a file, and the file's name."""
    parent, slash, name = os.fspath(location).rpartition("/")
    return open_folder(parent or slash or "."), name
