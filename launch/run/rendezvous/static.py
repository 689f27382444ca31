"""A fixed number of nodes, each of which is told its index. Any of them may be replaced between attempts.

Node 0 hosts the store and names each round, so a launcher needs to know nothing of the rounds before it came:

    round           the latest round's name
    NAME/INDEX      what the launcher in that seat brings; one that replaces another overwrites it
    NAME/nodes      the seats as node 0 read them when all were taken
"""

import itertools
import json
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore

from shardmesh.collectives.job.store import allow_open_files, serve
from shardmesh.launch.run.options import LaunchError, Options
from shardmesh.launch.run.rendezvous.layout import LOOPBACK, NodeLayout, listen_for
from shardmesh.launch.run.rendezvous.meeting import Meeting, Place, first_that_answers, setting

Seat = dict[str, Any]


class StaticMeeting(Meeting):
    def __init__(self, options: Options) -> None:
        port = options.master_port or 29500
        endpoint = Place(options.master_addr or LOOPBACK, port)
        endpoint = Place.parse(options.rdzv_endpoint, port) if options.rdzv_endpoint else endpoint
        super().__init__(options, endpoint, setting(options, "timeout", 900))
        self.name, self.node, self.count = uuid.uuid4().hex, options.node_rank, options.nnodes[1]
        self._given_up = threading.Event()
        if self.node == 0:
            allow_open_files(4 * self.count + 128)
            self._server = serve(listen_for("", endpoint.port), LOOPBACK)

    def find(self) -> Place | None:
        return first_that_answers([self.endpoint], self.silence)

    def give_up(self) -> None:
        self._given_up.set()
        self._given_up = threading.Event()

    def meet_at(self, place: Place, restarts: int) -> NodeLayout:
        given_up, store = self._given_up, PrefixStore("shardmesh-nodes", place.connect(self.patience))
        deadline = time.monotonic() + self.patience

        def pause(awaited: str) -> None:
            if given_up.wait(0.05 + self.count * 1e-3) or time.monotonic() > deadline:
                raise LaunchError(f"the nodes could not meet at {place} within {self.patience:g} s: {awaited}")

        listener = None if self.node else listen_for("", 0)
        own = {"name": self.name, "size": self.options.nproc_per_node, "restarts": restarts, "meetings": self.meetings}
        own["port"] = listener and listener.getsockname()[1]
        nodes = (self._follow if self.node else self._lead)(store, own, pause)
        sizes, restarts = tuple(node["size"] for node in nodes), max(node["restarts"] for node in nodes)
        port = nodes[0]["port"]
        # The job's first attempt has this store, so that its ranks find `--master-port` in MASTER_PORT. That of a new
        # node 0 must not: what is left of an earlier attempt may still be connecting to the port.
        if not any(node["meetings"] for node in nodes):
            if listener:
                listener.close()
            listener, port = None, place.port
        # Each node may know node 0 by another address.
        return NodeLayout(sizes, self.node, place.host, port, listener, restarts)

    def _lead(self, store: Any, own: Seat, pause: Callable[[str], None]) -> list[Seat]:
        if store.compare_set("leader", "", self.name).decode() != self.name:
            raise self._clash()
        store.set("round", name := uuid.uuid4().hex)
        absent = list(range(1, self.count))
        while absent := list(itertools.dropwhile(lambda node: store.check([f"{name}/{node}"]), absent)):
            pause(f"node {absent[0]} has not come")
        nodes = [own, *map(json.loads, store.multi_get([f"{name}/{node}" for node in range(1, self.count)]))]
        store.set(f"{name}/nodes", json.dumps(nodes))
        return nodes

    def _follow(self, store: Any, own: Seat, pause: Callable[[str], None]) -> list[Seat]:
        joined = None
        while True:
            name = store.get("round").decode()
            is_closed = store.check([f"{name}/nodes"])
            if name == joined:
                if json.loads(store.get(f"{name}/{self.node}")) != own:
                    raise self._clash()
                if is_closed and (nodes := json.loads(store.get(f"{name}/nodes")))[self.node] == own:
                    return nodes
            elif not is_closed:
                store.set(f"{name}/{self.node}", json.dumps(own))
                joined = name
            pause(f"another launcher has --node-rank={self.node}" if is_closed else "not all have come")

    def _clash(self) -> LaunchError:
        return LaunchError(f"two launchers have --node-rank={self.node}; give each node its own")
