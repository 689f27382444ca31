"""A group of ranks, and what they can do together."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardmesh.collectives.arguments import check_apart, check_buffer, check_member, check_part, check_sizes, counts_of
from shardmesh.collectives.backends.base import DONE, Backend, CommunicationError, Work, as_bytes
from shardmesh.collectives.backends.reductions import check_reduction
from shardmesh.collectives.job.agreement import settle
from shardmesh.collectives.job.job import CONTROL_LINK, Job
from shardmesh.collectives.job.tree import Combine, Tree, join_runs, read_lines
from shardmesh.collectives.journal import Call, Entry, Journal
from shardmesh.collectives.names import name_of
from shardmesh.collectives.observe import ProfilerRanges, Record, observers
from shardmesh.collectives.process_group import process_group_of
from shardmesh.collectives.streams import SideStream, in_thread
from shardmesh.collectives.torch_private import is_profiling

T = TypeVar("T")
Sizes = Sequence[int] | None
Messages = Sequence[tuple[Tensor, int]]

_CPU = torch.device("cpu")


def group_of(job: Job, ranks: tuple[int, ...], label: str = "") -> "Group":
    if (ranks, label) not in job.groups:
        if not ranks or len(set(ranks)) != len(ranks) or min(ranks) < 0 or max(ranks) >= job.size:
            raise ValueError(f"a group needs distinct ranks from 0 to {job.size - 1}, not {list(ranks)}")
        job.groups.setdefault((ranks, label), Group(job, ranks, label))
    return job.groups[ranks, label]


class Group:
    """Ranks that communicate. Get one from `world()`, `subgroup` or a mesh; they connect when first used.

    All members make the same calls in the same order, from one thread at a time. Buffers are contiguous and are cut
    along dim 0; `sizes` gives each rank's rows, and None means equal parts. `op` is "sum", "avg", "min", "max" or
    "product". Roots and peers are indices into `ranks`. CUDA work is ordered on torch's current stream. With
    `async_op=True`, wait for the returned `Work` before touching the buffers. Autograd sees none of this: the
    differentiable forms are in `shardmesh.collectives.functional`.

    Attributes:
        ranks: The members' ranks in the world, in the group's order.
        rank: This process's index in `ranks`, or -1 if it is not a member.
        size: The number of members.
        name: A text that identifies the group on every rank.

    Example:
        >>> group: collectives.Group = mesh.group()
        >>> print(group.rank, group.size, group.ranks)
        0 2 (0, 1)
        >>> x, both = torch.tensor([1.0 + rank]), torch.empty(2)
        >>> group.all_gather(both, x)
        >>> group.all_reduce(x)
        >>> print(both, x)
        tensor([1., 2.]) tensor([3.])
        >>> print(group.exchange({"rank": rank}))
        [{'rank': 0}, {'rank': 1}]
        >>> backwards = group.subgroup([1, 0])
        >>> print(backwards.rank)  # This rank's place in that group.
        1
    """

    def __init__(self, job: Job, ranks: tuple[int, ...], label: str) -> None:
        self.ranks, self.size, self.name = ranks, len(ranks), name_of(ranks, label)
        self.rank = ranks.index(job.rank) if job.rank in ranks else -1
        self._job, self._label = job, label
        self._journal = Journal(self.name, ranks, self.rank)
        self._backends: dict[torch.device, Backend] = {}
        self._tree: Tree | None = None
        self._meeting: Future[bytes] | None = None  # The latest barrier that was left to a thread.
        self._first_send: Future[Work] | None = None
        if self.rank >= 0 and self.size > 1:
            job.journals[self.name] = self._journal

    def __repr__(self) -> str:
        return f"Group({self.name})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def backend_name(self, device_type: str) -> str:
        """What moves this group's tensors of that device type: "nccl", "mpi", "gloo" or "dry"."""
        return self._job.backend_name(device_type)

    def subgroup(self, world_ranks: Iterable[int]) -> "Group":
        """The group of these world ranks, in this order. Nothing is sent, and other ranks need not call this."""
        return group_of(self._job, tuple(map(int, world_ranks)))

    def channel(self, label: str) -> "Group":
        """The same ranks with an order of calls and connections of their own, for another thread or stream."""
        return group_of(self._job, self.ranks, f"{self._label}/{label}")

    @property
    def process_group(self) -> ProcessGroup:
        """This group, for the `group` argument of the functions in `torch.distributed`."""
        return process_group_of(self)

    def all_reduce(self, tensor: Tensor, op: str = "sum", async_op: bool = False) -> Work:
        """Combine the ranks' tensors, in place. All ranks get the same bits."""
        return self._all_reduce_into(tensor, tensor, op, async_op)

    def _all_reduce_into(self, out: Tensor, tensor: Tensor, op: str, async_op: bool) -> Work:
        check_buffer(tensor)
        check_reduction(tensor.dtype, op)
        return self._run("all_reduce", tensor, tensor.shape, op, (out, op, tensor), async_op)

    def all_gather(self, out: Tensor, tensor: Tensor, sizes: Sizes = None, async_op: bool = False) -> Work:
        """Join the ranks' tensors in `out`. `tensor` may be this rank's part of `out`."""
        counts = check_part(out, tensor, sizes, self.rank, self.size)
        shape, rows = (tensor.shape, None) if sizes is None else (out.shape, tuple(sizes))
        return self._run("all_gather", out, shape, rows, (out, tensor, counts), async_op)

    def reduce_scatter(
        self, out: Tensor, tensor: Tensor, op: str = "sum", sizes: Sizes = None, async_op: bool = False
    ) -> Work:
        """Combine the ranks' tensors, and leave each rank its part in `out`, which may be that part of `tensor`."""
        counts = check_part(tensor, out, sizes, self.rank, self.size)
        check_reduction(tensor.dtype, op)
        detail = op if sizes is None else (op, tuple(sizes))
        return self._run("reduce_scatter", tensor, tensor.shape, detail, (out, tensor, op, counts), async_op)

    def all_to_all(
        self, out: Tensor, tensor: Tensor, out_sizes: Sizes = None, in_sizes: Sizes = None, async_op: bool = False
    ) -> Work:
        """Send part i of `tensor` to rank i, and receive part i of `out` from it."""
        check_buffer(tensor)
        check_buffer(out, tensor)
        check_apart(out, tensor)
        out_counts, in_counts = counts_of(out, out_sizes, self.size), counts_of(tensor, in_sizes, self.size)
        receives = out_counts or [out.numel() // self.size] * self.size
        sends = in_counts or [tensor.numel() // self.size] * self.size
        if sends[self.rank] != receives[self.rank]:
            raise ValueError(
                f"all_to_all: rank {self.rank} sends itself {sends[self.rank]} elements of a tensor of shape "
                f"{tuple(tensor.shape)}, but expects {receives[self.rank]} in `out`, of shape {tuple(out.shape)}"
            )
        args = (out, tensor, out_counts, in_counts)
        if out_sizes is None and in_sizes is None:
            return self._run("all_to_all", tensor, tensor.shape, None, args, async_op)
        return self._run("all_to_all", tensor, None, "uneven", args, async_op, traffic=(sends, receives))

    def broadcast(self, tensor: Tensor, root: int = 0, async_op: bool = False) -> Work:
        """Overwrite `tensor` with the root's."""
        check_buffer(tensor)
        check_member(root, self.size, "root")
        return self._run("broadcast", tensor, tensor.shape, root, (tensor, root), async_op)

    def scatter(
        self, out: Tensor, tensor: Tensor | None, root: int = 0, sizes: Sizes = None, async_op: bool = False
    ) -> Work:
        """Give each rank its part of the root's `tensor`. The others' `tensor` is ignored, and may be None."""
        whole, counts, shape, detail = self._check_rooted(tensor, out, root, sizes)
        return self._run("scatter", out, shape, detail, (out, whole, root, counts), async_op)

    def gather(
        self, out: Tensor | None, tensor: Tensor, root: int = 0, sizes: Sizes = None, async_op: bool = False
    ) -> Work:
        """Join the ranks' tensors in the root's `out`. The others' `out` is ignored, and may be None."""
        whole, counts, shape, detail = self._check_rooted(out, tensor, root, sizes)
        return self._run("gather", tensor, shape, detail, (whole, tensor, root, counts), async_op)

    def _check_rooted(self, whole: Tensor | None, part: Tensor, root: int, sizes: Sizes) -> tuple[Any, ...]:
        check_buffer(part)
        check_member(root, self.size, "root")
        shape = part.shape if sizes is None else tuple(part.shape[1:])
        detail = root if sizes is None else (root, check_sizes(sizes, self.size))
        if sizes is not None and (part.shape[0] if part.dim() else 1) != sizes[self.rank]:
            raise ValueError(f"sizes give rank {self.rank} {sizes[self.rank]} rows, not a shape of {tuple(part.shape)}")
        if self.rank != root:
            return None, None, shape, detail
        if whole is None:
            raise ValueError(f"the root, rank {root} of the group, must give the whole tensor, not None")
        return whole, check_part(whole, part, sizes, self.rank, self.size), shape, detail

    def send(self, tensor: Tensor, peer: int, async_op: bool = False) -> Work:
        """Send to one rank, which must call `recv`. The other members take no part."""
        self._check_message("send", tensor, peer)
        return self._pass("send", [tensor], peer, async_op)

    def recv(self, tensor: Tensor, peer: int, async_op: bool = False) -> Work:
        """Overwrite `tensor` with what `peer` sends."""
        self._check_message("recv", tensor, peer)
        return self._pass("recv", [tensor], peer, async_op)

    def send_recv(self, sends: Messages = (), receives: Messages = (), async_op: bool = False) -> Work:
        """Several sends and receives, each a tensor and a peer, that make progress together in any order of the lists.

        Between two ranks, tensors arrive in the order in which they were sent, whichever calls the two make.
        """
        batches: dict[tuple[str, int], list[Tensor]] = {}
        for kind, messages in (("recv", receives), ("send", sends)):
            for tensor, peer in messages:
                self._check_message(kind, tensor, peer)
                batches.setdefault((kind, peer), []).append(tensor)
        if len(devices := {tensor.device for batch in batches.values() for tensor in batch}) > 1:
            raise ValueError(f"send_recv needs all tensors on one device, but got {sorted(map(str, devices))}")
        work = Work.all_of([self._pass(kind, batch, peer, True) for (kind, peer), batch in batches.items()])
        if not async_op:
            work.wait()
        return work

    def _check_message(self, kind: str, tensor: Tensor, peer: int) -> None:
        check_buffer(tensor)
        check_member(peer, self.size, "peer")
        self._check_membership()
        if peer == self.rank:
            raise ValueError(f"rank {peer} cannot {kind} with itself as the peer; copy the tensor instead")

    def _pass(self, kind: str, tensors: list[Tensor], peer: int, async_op: bool, is_control: bool = False) -> Work:
        """Control traffic is small and on the host. As with `exchange`, observers do not see it."""
        for tensor in tensors:
            for observer in () if is_control else tuple(observers):
                observer(Record(kind, self, tensor.nbytes))
            if self._job.dry and kind == "recv":
                as_bytes(tensor).zero_()
        # Each direction between two ranks is a group of its own, with its own communicator and stream. NCCL runs one
        # communicator's calls in turn, so a send there would hold up the receive that lets the peer get to it.
        ends = (self.rank, peer) if kind == "send" else (peer, self.rank)
        label = self._label + (CONTROL_LINK if is_control else "/send")
        link = group_of(self._job, tuple(self.ranks[end] for end in ends), label)
        if is_profiling() and not is_control:
            with ProfilerRanges.around(kind, self, sum(tensor.nbytes for tensor in tensors)):
                return link._transfer(tensors, async_op)
        return link._transfer(tensors, async_op)

    def _transfer(self, tensors: list[Tensor], async_op: bool) -> Work:
        if self._first_send is not None:
            self._first_send.result()
            self._first_send = None
        device = tensors[0].device
        entries = [self._journal.note(("send", device.type, x.dtype, x.shape, None)) for x in tensors]

        def start() -> Work:
            backend = self._backends.get(device) or self._connect(device, entries[0])
            return backend.pass_on(entries, tensors, async_op)

        if not async_op or device in self._backends or self._job.dry:
            work = start()
        else:
            # Connecting blocks until the peer does, which in a ring of async sends would be never.
            self._first_send = started = SideStream.on(device).queue_from_thread(start)
            work = Work(lambda: started.result().wait(), lambda: started.done() and started.result().is_completed())
        if work is not DONE:
            work._call = self._journal, entries[-1]
        return work

    def barrier(self, async_op: bool = False) -> Work:
        """Block until every member has called this. It is the hosts that meet: queued CUDA work goes on."""
        call = ("barrier", None, None, None, None)
        if self.size == 1 or self._job.dry:
            return self._start(call, "barrier", _CPU, 0, (), async_op)
        self._check_membership()
        for observer in tuple(observers):
            observer(Record("barrier", self, 0))
        entry, earlier = self._journal.note(call), self._meeting
        if not async_op:
            with ProfilerRanges.around("barrier", self, 0) if is_profiling() else nullcontext():
                self._blocked_in(entry, lambda: self._meet(entry, b"", b"".join, earlier))
            return DONE
        self._meeting = met = in_thread(lambda: self._meet(entry, b"", b"".join, earlier))
        return Work(lambda: self._blocked_in(entry, met.result), met.done)

    def all_gather_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], async_op: bool = False) -> Work:
        """Several even all-gathers, of any dtypes, as one collective: one NCCL launch, or one packed message."""
        return self._run_many("all_gather", outs, tensors, None, (outs, tensors), async_op)

    def reduce_scatter_many(
        self, outs: Sequence[Tensor], tensors: Sequence[Tensor], op: str = "sum", async_op: bool = False
    ) -> Work:
        """Several even reduce-scatters as one collective."""
        for tensor in tensors:
            check_reduction(tensor.dtype, op)
        return self._run_many("reduce_scatter", tensors, outs, op, (outs, tensors, op), async_op)

    def _run_many(
        self, kind: str, wholes: Sequence[Tensor], parts: Sequence[Tensor], op: Any, args: Any, async_op: bool
    ) -> Work:
        if len(wholes) != len(parts):
            raise ValueError(f"{kind}_many needs as many outputs as inputs, but got {len(args[0])} and {len(args[1])}")
        if not wholes:
            return DONE
        device, nbytes, shapes = wholes[0].device, 0, []
        for whole, part in zip(wholes, parts, strict=True):
            check_part(whole, part, None, self.rank, self.size)
            if whole.device != device:
                raise ValueError(f"{kind}_many needs all tensors on one device, but got {device} and {whole.device}")
            nbytes += whole.nbytes
            shapes.append((whole.dtype, whole.shape))
        return self._start((kind, device.type, None, tuple(shapes), op), f"{kind}_many", device, nbytes, args, async_op)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order. This is control traffic on the host: observers do not see it."""
        runs = self._runs(json.dumps(value).encode())
        return json.loads(b"[%b]" % b",".join(text for count, text in runs for _ in range(count)))

    def _runs(self, text: bytes) -> list[tuple[int, bytes]]:
        return read_lines(self._fold(b"%d %b\n" % (self.size if self._job.dry else 1, text), join_runs))

    def _fold(self, message: bytes, combine: Combine) -> bytes:
        """All members' messages, combined. On the `dry` back end there is only this one."""
        self._check_membership()
        if self.size == 1 or self._job.dry:
            return message
        entry = self._journal.note(("exchange", None, None, None, None))
        return self._blocked_in(entry, lambda: self._meet(entry, message, combine, self._meeting))

    def _meet(self, entry: Entry, message: bytes, combine: Combine, earlier: Future[bytes] | None) -> bytes:
        if earlier is not None:
            earlier.result()
        self._tree = self._tree or self._job.connect_tree(self._journal)
        try:
            return self._tree.fold(entry[1], message, combine)
        except OSError as error:
            raise CommunicationError(f"{entry[2][0]} on group {self.name} lost contact with a rank: {error}") from error

    def _blocked_in(self, entry: Entry, wait: Callable[[], T]) -> T:
        self._journal.waiting = entry
        try:
            return wait()
        finally:
            self._journal.waiting = None

    def agree(self, what: str, fingerprint: int, advice: str) -> None:
        """State that all members have the same `fingerprint` here. Nothing is sent now; a mismatch ends the job."""
        self._journal.note(("agree", None, None, None, (what, advice)), fingerprint, fingerprint)

    def settle(self) -> None:
        """Block until the members are known to agree on all their calls so far, on any group. If not, the job ends."""
        if self.size > 1 and not self._job.dry:
            settle(self._job, self._journal, self._fold, in_step=not self._label)

    def note_replay(self, label: str, device: torch.device) -> None:
        """Tell the watchdog that a CUDA graph with collectives of this group has just been replayed on `device`.

        The replay counts as one call, on which the members must agree, and which is timed until the stream has run it.
        """
        entry = self._journal.note(("graph replay", None, None, None, label))
        if backend := self._backends.get(device):
            backend.run(entry, "replayed", (), False)

    def _check_membership(self) -> None:
        if self.rank < 0:
            raise ValueError(f"rank {self._job.rank} cannot communicate on {self}, of which it is not a member")

    def _run(
        self, kind: str, tensor: Tensor, shape: Any, detail: Any, args: Any, async_op: bool, traffic: Any = None
    ) -> Work:
        device = tensor.device
        call = (kind, "cuda" if tensor.is_cuda else "cpu", tensor.dtype, shape, detail)
        return self._start(call, kind, device, tensor.nbytes, args, async_op, traffic)

    def _start(
        self, call: Call, method: str, device: torch.device, nbytes: int, args: Any, async_op: bool, traffic: Any = None
    ) -> Work:
        backend = self._backends.get(device)
        if backend is None:
            if device.type == "meta":
                return DONE
            self._check_membership()
            self.backend_name(device.type)
        if traffic is not None:
            self._journal.note_traffic(*traffic)
        entry = self._journal.note(call)
        if observers and self.size > 1:
            for observer in tuple(observers):
                observer(Record(call[0], self, nbytes))
        backend = backend or self._connect(device, entry)
        if is_profiling() and self.size > 1:
            with ProfilerRanges.around(call[0], self, nbytes):
                return backend.run(entry, method, args, async_op)
        return backend.run(entry, method, args, async_op)

    def _connect(self, device: torch.device, entry: Entry) -> Backend:
        self._backends[device] = self._blocked_in(entry, lambda: self._job.connect(self._journal, device))
        return self._backends[device]
