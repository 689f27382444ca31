"""How the nodes find each other for one attempt: alone on loopback, or through torch's elastic rendezvous."""

import json
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardmesh.launch.run.options import LaunchError, Options

LOOPBACK = "127.0.0.1"
_BACKLOG = 4096


@dataclass(frozen=True)
class NodeLayout:
    """The ranks on each node, this node's index, and the attempt's store, which node 0 is to host on `listener`."""

    sizes: tuple[int, ...]
    node: int
    host: str
    port: int
    listener: socket.socket | None

    @property
    def world_size(self) -> int:
        return sum(self.sizes)

    @property
    def ranks(self) -> range:
        """This node's, by local rank."""
        return range(sum(self.sizes[: self.node]), sum(self.sizes[: self.node + 1]))


def _listen(host: str, port: int) -> socket.socket:
    """On loopback if that is where the others will look, and otherwise on every interface."""
    try:
        if host == "localhost" or host.startswith("127."):
            return socket.create_server((LOOPBACK if host == "localhost" else host, port), backlog=_BACKLOG)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
        return socket.create_server(("", port), backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise LaunchError(f"cannot listen on port {port}: {reason}; choose another --master-port, or none") from None


def _single_node(options: Options) -> NodeLayout:
    """A job of one node needs no rendezvous, and no port that is known beforehand."""
    host = options.master_addr or LOOPBACK
    host = host if host == "localhost" or host.startswith("127.") else LOOPBACK
    listener = _listen(host, options.master_port or 0)
    return NodeLayout((options.nproc_per_node,), 0, host, listener.getsockname()[1], listener)


class Rendezvous:
    """Each attempt gets a store of its own, so that no key of a failed attempt can mislead the next."""

    def __init__(self, options: Options) -> None:
        self.options, self.static = options, options.rdzv_backend == "static"
        self.handler: Any = None
        self.meetings = 0

    def meet(self) -> NodeLayout:
        if self.options.nnodes[1] == 1:
            return _single_node(self.options)
        from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousError

        try:
            try:
                return self._meet()
            except (RendezvousConnectionError, RuntimeError):
                if not self.meetings or self.static:
                    raise
                # The launcher that hosted the rendezvous is gone. If the endpoint is this machine, take over.
                self.handler = None
                return self._meet()
        except (RendezvousError, RuntimeError, ValueError) as error:
            reason = f"{type(error).__name__}: {error.__cause__ or error!s}".splitlines()[0].rstrip(": ")
            raise LaunchError(f"the nodes could not meet at {self._endpoint()}: {reason}") from None

    def _endpoint(self) -> str:
        options = self.options
        return options.rdzv_endpoint or f"{options.master_addr or LOOPBACK}:{options.master_port or 29500}"

    def _make_handler(self) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

        # torch would start one more store, on every interface, which nothing here would use.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        options = self.options
        settings: dict[str, Any] = {
            "timeout": 900,
            **options.rdzv_conf,
            **({"rank": options.node_rank} if self.static else {}),
        }
        return registry.get_rendezvous_handler(
            RendezvousParameters(
                options.rdzv_backend, self._endpoint(), options.rdzv_id, *options.nnodes, options.local_addr, **settings
            )
        )

    def _meet(self) -> NodeLayout:
        from torch.distributed import PrefixStore

        self.handler = self.handler or self._make_handler()
        met = self.handler.next_rendezvous()
        # The static rendezvous has no rounds, and gives the same store each time.
        store = PrefixStore(f"shardmesh/{self.meetings * self.static}", met.store)
        host, port, listener = met.bootstrap_store_info.master_addr, met.bootstrap_store_info.master_port, None
        if met.rank == 0 and not (self.static and self.meetings == 0):
            # With the static rendezvous, each node may know node 0 by another address.
            listener = _listen("" if self.static else host, 0)
            port = listener.getsockname()[1]
        self.meetings += 1
        if store.add(f"claims/{met.rank}", 1) > 1:
            raise LaunchError(f"two launchers have --node-rank={met.rank}; give each node its own")
        store.set(str(met.rank), json.dumps([self.options.nproc_per_node, port]))
        keys = [str(node) for node in range(met.world_size)]
        store.wait(keys, timedelta(seconds=int(self.options.rdzv_conf.get("timeout", 900 if self.static else 60))))
        nodes = [json.loads(value) for value in store.multi_get(keys)]
        return NodeLayout(tuple(size for size, _ in nodes), met.rank, host, nodes[0][1], listener)

    def has_newcomers(self) -> bool:
        from torch.distributed.elastic.rendezvous import RendezvousError

        try:
            return self.handler.num_nodes_waiting() > 0
        except RendezvousError:
            return False
