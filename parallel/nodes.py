"""Which of a group's ranks share a node, and so a fast link."""

from __future__ import annotations

import math
import socket
import weakref

from shardmesh.collectives import Group

_neighbours: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


def ranks_in_a_node(group: Group) -> int:
    """The longest equal runs of the group that no border between nodes cuts. The first call is an exchange."""
    if group not in _neighbours:
        network = group._job.network
        nodes = [r // network.ranks_per_node for r in group.ranks] if network else group.exchange(socket.gethostname())
        _neighbours[group] = math.gcd(group.size, *(at for at in range(1, group.size) if nodes[at] != nodes[at - 1]))
    return _neighbours[group]
