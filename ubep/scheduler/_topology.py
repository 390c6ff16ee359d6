"""Where the ranks are, and how far apart."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from ubep._checks import whole_number

_CM384_DIES = 768
_DIES_PER_SERVER = 16
_DIES_PER_PACKAGE = 2


class Location(NamedTuple):
    """A fabric's ranks can map each other's memory. Each field counts within the one before."""

    fabric: int
    server: int
    package: int


class Hop(enum.IntEnum):
    """The smallest unit that two ranks share."""

    PACKAGE = 0
    SERVER = 1
    FABRIC = 2
    NETWORK = 3


@dataclass(frozen=True)
class Topology:
    """Each rank's place in the machine. `Buffer` detects it unless it is given one."""

    __module__ = "ubep"

    _locations: tuple[Location, ...]
    _network_gbps: float | None = None

    @classmethod
    def cluster(cls, servers: int, ranks_per_server: int, *, network_gbps: float | None = None) -> Topology:
        """Servers that share nothing but a network, with consecutive ranks on each.

        `network_gbps` is one rank's link, for the cost model that chooses the route.
        """
        if network_gbps is not None and not (isinstance(network_gbps, int | float) and network_gbps > 0):
            raise ValueError(f"network_gbps={network_gbps!r} must be a number of Gbit/s above 0")
        servers = whole_number("servers", servers)
        ranks_per_server = whole_number("ranks_per_server", ranks_per_server)
        locations = tuple(
            Location(server, 0, i) for server in range(servers) for i in range(ranks_per_server)
        )
        return cls(locations, network_gbps)

    @classmethod
    def cm384(cls, ranks: int) -> Topology:
        """The first `ranks` dies of a CloudMatrix384: two to an NPU, sixteen to a server."""
        dies = range(whole_number("ranks", ranks, most=_CM384_DIES))
        return cls(tuple(Location(0, die // _DIES_PER_SERVER, die // _DIES_PER_PACKAGE) for die in dies))

    def __repr__(self) -> str:
        servers = len({location[:2] for location in self._locations})
        return (
            f"<ubep.Topology: {len(self._locations)} ranks, {servers} servers, {len(fabrics(self))} fabrics>"
        )


def hop(topology: Topology, a: int, b: int) -> Hop:
    here, there = topology._locations[a], topology._locations[b]
    shared = next((depth for depth in range(3) if here[depth] != there[depth]), 3)
    return Hop(3 - shared)


def num_ranks(topology: Topology) -> int:
    return len(topology._locations)


def fabrics(topology: Topology) -> list[list[int]]:
    """The ranks of each fabric."""
    members: dict[int, list[int]] = {}
    for rank, location in enumerate(topology._locations):
        members.setdefault(location.fabric, []).append(rank)
    return list(members.values())


def check_topology(given: Any, ranks: int) -> Topology | None:
    if given is None:
        return None
    if not isinstance(given, Topology):
        raise TypeError(f"topology={given!r} must be a ubep.Topology, or None to detect it")
    if num_ranks(given) != ranks:
        raise ValueError(
            f"topology has {num_ranks(given)} ranks but the group has {ranks}; describe the group"
        )
    return given


def by_host(hosts: list[str]) -> Topology:
    """Each host as a fabric, from every rank's host name."""
    return Topology(tuple(Location(hosts.index(host), 0, 0) for host in hosts))


def part_of(topology: Topology, ranks: list[int]) -> Topology:
    return Topology(tuple(topology._locations[rank] for rank in ranks))
