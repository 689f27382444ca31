"""What all the groups of a job share."""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import PrefixStore, Store

from shardmesh.collectives.backends.base import Backend, CommunicationError
from shardmesh.collectives.backends.dry import Dry
from shardmesh.collectives.backends.gloo import Gloo
from shardmesh.collectives.backends.network import Link, Modelled, Network, slowest_link
from shardmesh.collectives.job.environment import RankInfo
from shardmesh.collectives.journal import Journal
from shardmesh.collectives.torch_private import FOREVER

# The store drops a connection that sends it more than 8 MiB at once.
_LONGEST_REQUEST = 2**22


class Job:
    """One process's view of its job: the store, the choice of back ends, and the groups it has used."""

    def __init__(
        self, place: RankInfo, host_backend: str, store: Store, timeout: float, network: Network | None = None
    ) -> None:
        self.place, self.host_backend, self.timeout = place, host_backend, timeout
        self.rank, self.size = place.rank, place.size
        self.dry = host_backend == "dry"
        self.network = network
        self._links: dict[tuple[str, bool, torch.device], Link] = {}
        self.groups: dict[tuple[tuple[int, ...], str], Any] = {}
        self.journals: dict[str, Journal] = {}
        self.backends: list[tuple[Journal, Backend]] = []
        # Ends the job, for a reason that goes on from "rank N". The watchdog provides it.
        self.suspect: Callable[[str], None] = lambda reason: None
        self.doing = ""  # What the main thread is at, for the watchdog's report.
        # torch's stubs lack half of a store's methods.
        self._store: Any = store
        self._threads = threading.local()

    @property
    def store(self) -> Any:
        """The calling thread's connection: one that is waiting for a key can do nothing else."""
        if not hasattr(self._threads, "store"):
            self._threads.store = self.connect_store()
        return self._threads.store

    def connect_store(self) -> Store:
        store = self._store.clone()
        store.set_timeout(FOREVER)
        return store

    def all_journals(self) -> list[Journal]:
        """A copy, since another thread may make a group at any time."""
        return list(self.journals.values())

    def backend_name(self, device_type: str) -> str:
        if self.dry or device_type == "cpu":
            return self.host_backend
        if device_type == "cuda":
            return "nccl"
        raise ValueError(f"collectives move 'cpu' and 'cuda' tensors, not {device_type!r} ones")

    def connect(self, journal: Journal, device: torch.device) -> Backend:
        """Make a group's back end for one device. Blocks until the other members do the same."""
        if len(journal.ranks) > 1 and self.network is not None:
            return self._modelled(self.network, journal, device)
        if len(journal.ranks) == 1 or self.dry:
            return Dry(journal.index, len(journal.ranks))
        name = self.backend_name(device.type)
        store = PrefixStore(f"{name}/{journal.name}", self.store)
        if store.add("arrived", 1) == len(journal.ranks):
            store.set("all arrived", "")
        store.wait(["all arrived"])
        journal.connecting = journal.waiting
        backend: Backend
        if name == "gloo":
            backend = Gloo(journal, store, self.place.one_node)
        elif name == "mpi":
            from shardmesh.collectives.backends.mpi import Mpi

            backend = Mpi(journal)
        else:
            from shardmesh.collectives.backends.nccl import Nccl

            backend = Nccl(journal, store, device)
        self.backends.append((journal, backend))
        return backend

    def _modelled(self, network: Network, journal: Journal, device: torch.device) -> Backend:
        """Groups share links. A link has two directions, so what is received from a send does not wait for the rest."""
        name = slowest_link(network, journal.ranks)
        key = name, journal.name.endswith("/send") and journal.index == 1, device
        if key not in self._links:
            self._links[key] = Link(device)
        return Modelled(journal.index, len(journal.ranks), self._links[key], getattr(network, name), network.latency)

    def exchange(self, journal: Journal, text: str, turn: int) -> list[Any]:
        """All-gather JSON through the store, in a few requests for each rank. `turn` counts the group's exchanges."""
        store, size = self.store, len(journal.ranks)
        # With the digest in the key, ranks that have parted never meet here.
        key, before = f"exchange/{journal.name}/{turn}/{journal.digest}", f"exchange/{journal.name}/last"
        try:
            for start in range(0, len(text), _LONGEST_REQUEST):
                store.append(f"{key}/values", f"{journal.index} {text[start : start + _LONGEST_REQUEST]}\n")
            if store.add(f"{key}/count", 1) == size:
                if turn:
                    # Every rank has arrived here, so none is still reading the exchange before.
                    old = store.get(before).decode()
                    for part in ("values", "count", "done"):
                        store.delete_key(f"{old}/{part}")
                store.multi_set([before, f"{key}/done"], [key, ""])
            store.wait([f"{key}/done"])
            lines = store.get(f"{key}/values").splitlines()
        except RuntimeError as error:
            raise CommunicationError(f"lost contact with the job's store: {error}") from error
        texts = [b""] * size
        for index, _, piece in (line.partition(b" ") for line in lines):
            texts[int(index)] += piece
        return json.loads(b"[%b]" % b",".join(texts))
