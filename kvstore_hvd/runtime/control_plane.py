"""Carries rounds and negotiations between the ranks: all at once, or through one leader on each host."""

from __future__ import annotations

from collections.abc import Callable

from kvstore_hvd._native import Pipeline, Route, Window
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_route import Routes
from kvstore_hvd.backends.mpi import broadcast_object, duplicate, gather_objects
from kvstore_hvd.backends.tiers import flat_tiers, tiers_by_host
from kvstore_hvd.control.messages import Decision, Report


class ControlPlane:
    def __init__(self, world: Group, windows: list[Window] | None, two_stage: bool | None) -> None:
        """Leaders are used if there are several hosts and one has several ranks, unless not `two_stage`."""
        self._is_root = world.position == 0
        has_leaders = 1 < len(world.hosts) < world.size and two_stage is not False
        levels = [world.local if has_leaders else tuple(range(world.size))]
        if has_leaders and world.local_position == 0:
            levels.append(tuple(host[0] for host in world.hosts))
        # From this rank upwards. Rank 0 of each communicator goes on to the next.
        self._levels = [world.subcommunicator(peers) for peers in levels if len(peers) > 1]

        self._comm = duplicate(world.comm)
        routes = Routes(self._comm, Pipeline(), world.message_bytes)
        tiers = tiers_by_host(world, 1) if has_leaders else flat_tiers(world)
        self.route: Route | None = None  # of the rounds
        if windows is not None and (has_leaders or len(world.hosts) == 1):
            self.route = routes.through_windows(tiers, windows)
        elif world.size > 1:
            self.route = routes.through_mpi(tiers)

    def negotiate(self, report: Report, decide: Callable[[Report], Decision]) -> Decision:
        for comm in self._levels:
            report = Report.merged(gather_objects(comm, report))
        decision = decide(report) if self._is_root else None
        for comm in reversed(self._levels):
            decision = broadcast_object(comm, decision)
        assert decision is not None
        return decision

    def free(self) -> None:
        for comm in (*self._levels, self._comm):
            comm.Free()
