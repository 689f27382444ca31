"""CUDA tensors over NCCL, through CuPy: raw pointers on torch's streams, with no copy and no wait on the host."""

import ctypes
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Store

from shardmesh.collectives.backends.backward_order import keep_to_one_thread
from shardmesh.collectives.backends.base import DONE, CommunicationError, Counts, Work, as_bytes
from shardmesh.collectives.backends.pairwise import Message, Pairwise
from shardmesh.collectives.journal import Entry, Journal
from shardmesh.collectives.streams import SideStream, current_stream

try:
    from cupy.cuda import Stream, nccl

    _BYTE = nccl.NCCL_UINT8
except (ImportError, AttributeError) as error:
    raise ImportError(
        "collectives on CUDA tensors need CuPy with NCCL: "
        f"pip install 'shardmesh[cuda{(torch.version.cuda or '13').split('.')[0]}]', then run `shardmesh doctor`"
    ) from error

_OPS = {
    "sum": nccl.NCCL_SUM,
    "avg": nccl.NCCL_AVG,
    "product": nccl.NCCL_PROD,
    "min": nccl.NCCL_MIN,
    "max": nccl.NCCL_MAX,
}
_FLOATS = {
    torch.float16: nccl.NCCL_FLOAT16,
    torch.bfloat16: nccl.NCCL_BFLOAT16,
    torch.float32: nccl.NCCL_FLOAT32,
    torch.float64: nccl.NCCL_FLOAT64,
}
_INTEGERS = {
    torch.int8: nccl.NCCL_INT8,
    torch.uint8: nccl.NCCL_UINT8,
    torch.int32: nccl.NCCL_INT32,
    torch.uint32: nccl.NCCL_UINT32,
    torch.int64: nccl.NCCL_INT64,
    torch.uint64: nccl.NCCL_UINT64,
}
# The reductions that NCCL does as torch would: its type, its op, and its elements in one of torch's. Any other goes
# pairwise. That includes the min and max of floats, in which NCCL drops NaN.
_NATIVE: dict[tuple[torch.dtype, str], tuple[int, int, int]] = {
    **{(dtype, op): (code, _OPS[op], 1) for dtype, code in _FLOATS.items() for op in ("sum", "avg", "product")},
    **{(dtype, op): (code, _OPS[op], 1) for dtype, code in _INTEGERS.items() for op in _OPS if op != "avg"},
    **{(d, op): (_FLOATS[d.to_real()], _OPS[op], 2) for d in (torch.cfloat, torch.cdouble) for op in ("sum", "avg")},
    **{(torch.bool, op): (_BYTE, nccl.NCCL_MAX, 1) for op in ("sum", "max")},
    **{(torch.bool, op): (_BYTE, nccl.NCCL_MIN, 1) for op in ("product", "min")},
}
_CAPTURE_MODE_RELAXED = 2
_polling = threading.local()


class _OneLaunch:
    """NCCL gathers the calls made inside, and starts them together."""

    def __enter__(self) -> None:
        nccl.groupStart()

    def __exit__(self, *_: object) -> None:
        nccl.groupEnd()


_ONE_LAUNCH = _OneLaunch()


def _share_unique_id(rank: int, store: Store) -> bytes | tuple[int, ...]:
    if rank == 0:
        made = nccl.get_unique_id()
        store.set("id", json.dumps(made.hex() if isinstance(made, bytes) else made))
    shared = json.loads(store.get("id"))
    return bytes.fromhex(shared) if isinstance(shared, str) else tuple(shared)


class Nccl(Pairwise):
    def __init__(self, journal: Journal, store: Store, device: torch.device) -> None:
        super().__init__(journal.index, len(journal.ranks))
        self.journal, self.device, self.index = journal, device, device.index
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"group {journal.name} is first used inside a CUDA graph capture; run one step before")
        with torch.cuda.device(device):
            try:
                self.communicator = nccl.NcclCommunicator(self.size, _share_unique_id(self.rank, store), self.rank)
            except nccl.NcclError as error:
                raise CommunicationError(
                    f"NCCL could not connect group {journal.name} ({error}). Each rank needs a GPU of its own, "
                    "unless started with `shardmesh run --share-gpu`; NCCL_DEBUG=WARN shows NCCL's reason"
                ) from error
        self.side = SideStream.on(device, priority=-1)
        # CuPy's destructor would block until the other ranks, and any graph that captured a call, let go.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.communicator))
        self.pointer = 0
        # The buffers of async calls: torch's allocator does not know that the side stream is using them.
        self.in_flight: dict[torch.cuda.Event, object] = {}
        # Each call records the event in `slot`. The watchdog watches the other, and swaps them when it has fired.
        self.events, self.slot = (torch.cuda.Event(), torch.cuda.Event()), 0
        self.marked: list[Entry | None] = [None, None]
        self.was_captured, self.kept_graph = False, None

    def run(self, entry: Entry, method: str, args: tuple[Any, ...], async_op: bool) -> Work:
        if torch.autograd.is_multithreading_enabled():
            keep_to_one_thread()
        if not async_op:
            self._enqueue(entry, method, args)
            return DONE
        done: Any = self.side.queue(self._enqueue, entry, method, args)
        self.in_flight[done] = args

        def finish() -> None:
            done.wait(current_stream(self.index))
            del self.in_flight[done]

        return Work(finish, done.query)

    def pass_on(self, entries: Sequence[Entry], tensors: Sequence[Tensor], async_op: bool) -> Work:
        messages = [(1 - self.rank, tensor) for tensor in tensors]
        return self.run(entries[-1], "transfer", ([], messages) if self.rank else (messages, []), async_op)

    def _enqueue(self, entry: Entry, method: str, args: tuple[Any, ...]) -> None:
        stream = current_stream(self.index)
        # The first call of each kind blocks the host while NCCL connects to its peers.
        self.pointer, self.journal.waiting = stream.cuda_stream, entry
        try:
            if is_capturing := torch.cuda.is_current_stream_capturing():
                self.was_captured = True
            elif self.was_captured and self.kept_graph is None:
                self.kept_graph = self._graph_to_keep()
            getattr(self, method)(*args)
            if not is_capturing:
                slot = self.slot
                self.events[slot].record(stream)
                self.marked[slot] = entry
        except nccl.NcclError as error:
            raise CommunicationError(f"{entry[2][0]} on group {self.journal.name} failed: {error}") from error
        finally:
            self.journal.waiting = None

    def _graph_to_keep(self) -> Any:
        """One that holds a message to this rank itself, and is never run.

        While a communicator is in any graph, NCCL may start a call's network transfers late, from a callback. Once its
        last graph is dropped, it starts them at once, ahead of callbacks that are still due, and so out of order.
        """
        with torch.cuda.device(self.device):
            stream, (sent, received) = Stream(non_blocking=True), torch.empty(2, 16, device=self.device)
            stream.begin_capture(_CAPTURE_MODE_RELAXED)
            with _ONE_LAUNCH:
                self.communicator.send(sent.data_ptr(), sent.nbytes, _BYTE, self.rank, stream.ptr)
                self.communicator.recv(received.data_ptr(), sent.nbytes, _BYTE, self.rank, stream.ptr)
            return stream.end_capture()

    def unfinished(self) -> Entry | None:
        if not hasattr(_polling, "ready"):
            # Otherwise a query from this thread would spoil a graph that another thread is capturing.
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(
                ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
            )
            torch.cuda.set_device(self.device)
            _polling.ready = True
        for _ in range(2):
            watched = 1 - self.slot
            if self.marked[watched] is not None and not self.events[watched].query():
                return self.marked[watched]
            self.marked[watched], self.slot = None, watched
        return None

    def error(self) -> str | None:
        try:
            self.communicator.check_async_error()
        except nccl.NcclError as error:
            return f"NCCL failed on group {self.journal.name}: {error}"
        return None

    def drain(self) -> None:
        for event in self.events:
            event.synchronize()

    def abort(self) -> None:
        # CuPy's own `abort` would let other threads run.
        ctypes.PyDLL("libnccl.so.2").ncclCommAbort(ctypes.c_void_p(self.communicator.comm))

    def copy(self, out: Tensor, tensor: Tensor) -> None:
        if out.data_ptr() != tensor.data_ptr():
            as_bytes(out).copy_(as_bytes(tensor))

    def transfer(
        self, sends: Sequence[Message], receives: Sequence[Message], then: Callable[[], object] | None = None
    ) -> Work:
        with _ONE_LAUNCH:
            for start, messages in ((self.communicator.send, sends), (self.communicator.recv, receives)):
                for peer, buffer in messages:
                    if nbytes := buffer.nbytes:
                        start(buffer.data_ptr(), nbytes, _BYTE, peer, self.pointer)
        if then is not None:
            then()
        return DONE

    def _gather_parts(self, parts: Sequence[Tensor], own: Tensor, then: Callable[[], object] | None = None) -> Work:
        if not own.nbytes or any(part.nbytes != own.nbytes for part in parts):
            return super()._gather_parts(parts, own, then)
        self.communicator.allGather(own.data_ptr(), parts[0].data_ptr(), own.nbytes, _BYTE, self.pointer)
        if then is not None:
            then()
        return DONE

    def all_reduce(self, tensor: Tensor, op: str, source: Tensor) -> Work:
        native = _NATIVE.get((tensor.dtype, op))
        if native is None:
            return super().all_reduce(tensor, op, source)
        if count := tensor.numel() * native[2]:
            self.communicator.allReduce(source.data_ptr(), tensor.data_ptr(), count, native[0], native[1], self.pointer)
        return DONE

    def all_gather(self, out: Tensor, tensor: Tensor, counts: Counts) -> Work:
        if counts is not None:
            return super().all_gather(out, tensor, counts)
        if nbytes := tensor.nbytes:
            self.communicator.allGather(tensor.data_ptr(), out.data_ptr(), nbytes, _BYTE, self.pointer)
        return DONE

    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str, counts: Counts) -> Work:
        native = _NATIVE.get((tensor.dtype, op))
        if native is None or counts is not None:
            return super().reduce_scatter(out, tensor, op, counts)
        if count := out.numel() * native[2]:
            self.communicator.reduceScatter(
                tensor.data_ptr(), out.data_ptr(), count, native[0], native[1], self.pointer
            )
        return DONE

    def all_to_all(self, out: Tensor, tensor: Tensor, out_counts: Counts, in_counts: Counts) -> Work:
        width = tensor.element_size()
        with _ONE_LAUNCH:
            for start, whole, counts in (
                (self.communicator.send, tensor, in_counts),
                (self.communicator.recv, out, out_counts),
            ):
                address = whole.data_ptr()
                for peer, count in enumerate(counts or [whole.numel() // self.size] * self.size):
                    if count:
                        start(address, count * width, _BYTE, peer, self.pointer)
                    address += count * width
        return DONE

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        if nbytes := tensor.nbytes:
            self.communicator.broadcast(tensor.data_ptr(), tensor.data_ptr(), nbytes, _BYTE, root, self.pointer)
        return DONE

    def all_gather_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Work:
        with _ONE_LAUNCH:
            for out, tensor in zip(outs, tensors, strict=True):
                self.all_gather(out, tensor, None)
        return DONE

    def reduce_scatter_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], op: str) -> Work:
        if any((out.dtype, op) not in _NATIVE for out in outs):
            return super().reduce_scatter_many(outs, tensors, op)
        with _ONE_LAUNCH:
            for out, tensor in zip(outs, tensors, strict=True):
                self.reduce_scatter(out, tensor, op, None)
        return DONE
