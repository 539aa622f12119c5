"""A process set as its members' back ends see it."""

from __future__ import annotations

from collections.abc import Sequence

from mpi4py import MPI

from kvstore_hvd.backends.eager_limit import UNCUT
from kvstore_hvd.backends.mpi import subcommunicator
from kvstore_hvd.control.names import mask_of

Peers = tuple[int, ...]  # positions in a group, which are its communicator's ranks


class Group:
    def __init__(
        self,
        set_id: int,
        comm: MPI.Intracomm,
        ranks: Sequence[int],
        host_of: Sequence[int],
        message_bytes: int = UNCUT,
    ) -> None:
        """`ranks` are the members' global ranks, ascending; `host_of` has a number for each global rank."""
        self.id = set_id
        self.comm = comm
        self.message_bytes = message_bytes
        self._host_of = host_of
        self.ranks = tuple(ranks)
        self.mask = mask_of(ranks)
        self.position = comm.rank
        self.size = comm.size
        by_host: dict[int, list[int]] = {}
        for position, rank in enumerate(ranks):
            by_host.setdefault(host_of[rank], []).append(position)
        self.hosts: tuple[Peers, ...] = tuple(map(tuple, by_host.values()))
        self.local: Peers = tuple(by_host[host_of[ranks[self.position]]])
        self.local_position = self.local.index(self.position)
        self.cross: Peers = tuple(
            host[self.local_position] for host in self.hosts if len(host) > self.local_position
        )

    @property
    def is_uniform(self) -> bool:
        """Whether all hosts have the same number of members."""
        return len({len(host) for host in self.hosts}) == 1

    def subcommunicator(self, peers: Peers) -> MPI.Intracomm:
        """A new communicator of `peers`, in that order. Only they call this."""
        return subcommunicator(self.comm, peers)

    def subgroup(self, set_id: int, ranks: tuple[int, ...]) -> Group:
        """A process set of these ranks of the whole job. Only they call this."""
        return Group(set_id, self.subcommunicator(ranks), ranks, self._host_of, self.message_bytes)
