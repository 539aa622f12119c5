"""Times kvstore_hvd beside its peers, on network namespaces as hosts. `make bench-hosts` runs it."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cells
from cells import GLOO, HOROVOD, MPI, OURS, Cell, Shape
from measure import Meter, RefusedError
from remote import JobError, start_remote
from tables import describe, tables
from turns import Contender, describe_machine, progress

from support.hosts import namespaces_work
from support.links import Throttle

_HOPELESS = 1.25  # times the best threshold's time
_HOROVOD_ENV = {
    "HOROVOD_CYCLE_TIME": "0.1",
    "HOROVOD_CACHE_CAPACITY": "4096",
    "MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN": "1",  # as our hook sets it, so that Horovod can overlap too
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, throttle = parser.add_argument, Throttle(0)
    add(
        "--horovod",
        metavar="PYTHON",
        help="of an environment with Horovod, on the system's Open MPI",
    )
    add("--torch", metavar="PYTHON", help="of an environment with PyTorch, for Gloo")
    add("--mpi", choices=["system", "openmpi", "mpich"], default="system", help="for ours and blocking MPI")
    add("--sides", nargs="*", choices=[OURS, *cells.PEERS], help="by default, all that can run")
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "SETTING"),
        help="one more side: ours with VARIABLE=VALUE settings, or from the built checkout in a folder",
    )
    add(
        "--works", nargs="+", choices=cells.WORKS, help="with it, --shapes and --rates replace the works' own"
    )
    add("--shapes", nargs="+", type=Shape.parse, help="HOSTS, or HOSTSxRANKS with that many ranks on each")
    add("--rates", nargs="+", type=float, help="in Gbit/s; 0 is unthrottled")
    add("--compressions", nargs="+", choices=cells.COMPRESSIONS, default=cells.COMPRESSIONS, help="of ours")
    add("--sizes", nargs="+", type=int, default=cells.SWEEP_KIB, help="of the sweep, in KiB")
    add("--turns", type=int, default=3)
    add("--effort", type=float, default=1, help="multiplies the time that each cell is measured for")
    add("--burst-kib", type=int, default=throttle.burst_kib, help="the size of the throttle's token bucket")
    add("--queue-ms", type=float, default=throttle.queue_ms, help="the longest wait in the throttle's queue")
    add("--congestion", help="TCP's congestion control, such as cubic or bbr; by default the machine's")
    add("--deadline", type=float, default=15, help="seconds for a series of steps; twice that for a start")
    add("--limit", type=float, default=3600, help="seconds after which the run ends with what it has")
    add("--output", type=Path, default=Path("build/bench/hosts.json"))
    return parser.parse_args()


def contenders_for(options: argparse.Namespace) -> dict[str, Contender]:
    ours, unhooked = Contender(OURS, options.mpi), {"KVSTORE_HVD_AUTOLOAD": "0"}
    peers = {MPI: Contender(MPI, options.mpi, env=unhooked)}
    if options.torch:
        env = {**unhooked, "GLOO_SOCKET_IFNAME": "net0"}
        peers[GLOO] = Contender(GLOO, "system", os.path.abspath(options.torch), env)
    if options.horovod:
        peers[HOROVOD] = Contender(HOROVOD, "system", os.path.abspath(options.horovod), _HOROVOD_ENV)
    sides = [OURS, *peers] if options.sides is None else options.sides
    if not set(sides) <= {OURS, *peers}:
        raise SystemExit("The side horovod needs --horovod, and gloo needs --torch.")
    contenders = {OURS: ours} if OURS in sides else {}
    for name, *settings in options.variant:
        if name in (OURS, *cells.PEERS, *contenders):
            raise SystemExit(f"There is a side called {name} already.")
        contenders[name] = ours._replace(env=dict(each.split("=", 1) for each in settings if "=" in each))
        for folder in (Path(each).resolve() for each in settings if "=" not in each):
            if not list(folder.glob("kvstore_hvd/_native*.so")):
                raise SystemExit(f"{folder} is not a built checkout of kvstore_hvd.")
            contenders[name] = contenders[name]._replace(checkout=folder)
    return contenders | {name: peer for name, peer in peers.items() if name in sides}


def is_hopeless(cell: Cell, shape: Shape, records: list[dict[str, Any]]) -> bool:
    """Whether Horovod did far better with another threshold: on this shape, or throughout on two others."""
    times: dict[tuple[str, float], dict[int, float]] = defaultdict(dict)
    for record in records:
        if (record["side"], record["work"]) == (HOROVOD, cell.work):
            times[record["shape"], record["rate"]][record["fusion"]] = record["seconds"]
    behind = {key: by[cell.fusion] / min(by.values()) for key, by in times.items() if cell.fusion in by}
    if len({where for where, _ in behind}) > 1 and min(behind.values()) > _HOPELESS:
        return True
    if not cells.is_slow(cell.rate):
        return behind.get((str(shape), cell.rate), 1) > _HOPELESS
    # A slow link gets only the best, which the next faster one shows.
    faster = [rate for where, rate in times if where == str(shape) and rate > cell.rate]
    return behind.get((str(shape), min(faster, default=cell.rate)), 1) > 1


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._start = options, time.monotonic()
        self._end = self._start + options.limit
        self.results: dict[str, Any] = {
            "machine": describe_machine(),
            "options": vars(options),
            "jobs": [],
            "cells": [],
            "failures": [],
        }

    def run(self) -> None:
        contenders = list(contenders_for(self._options).items())
        for turn in range(self._options.turns):
            for shape in self._options.shapes or cells.SHAPES:
                for name, contender in contenders[:: -1 if turn % 2 else 1]:
                    where = {"turn": turn + 1, "shape": str(shape), "side": name}
                    # Lazily, as each result may rule out later cells.
                    planned = (
                        cell
                        for cell in cells.cells_for(self._options, shape, contender)
                        if cell.fusion is None or not is_hopeless(cell, shape, self.results["cells"])
                    )
                    for fusion, some in itertools.groupby(planned, lambda cell: cell.fusion):
                        if time.monotonic() > self._end:
                            self._fail(where, "The run's time limit left out this job and all later ones.")
                            return
                        env = {} if fusion is None else {"HOROVOD_FUSION_THRESHOLD": str(fusion)}
                        self._run_job(contender._replace(env={**contender.env, **env}), shape, some, where)

    def _run_job(
        self, contender: Contender, shape: Shape, planned: Iterable[Cell], where: dict[str, Any]
    ) -> None:
        began, job, options = time.monotonic(), dict(where), self._options
        try:
            with start_remote(contender, shape, options.congestion, options.deadline, self._end) as remote:
                job |= {"start_seconds": time.monotonic() - began, "ranks": remote.ask("describe")}
                meter = Meter(remote, contender.side, shape, options)
                for cell in planned:
                    where = {**where, **cell._asdict()}
                    self._run_cell(meter, cell, where)
        except JobError as error:
            self._fail(where, str(error))
        self._add("jobs", {**job, "seconds": time.monotonic() - began})

    def _run_cell(self, meter: Meter, cell: Cell, where: dict[str, Any]) -> None:
        try:
            record = {**where, **meter.measure(cell)}
        except RefusedError as error:
            self._fail(where, str(error))
            return
        self._add("cells", record)
        if cell.work != "sweep":
            self._say(f"{describe(where)}: {1000 * record['seconds']:.4g} ms")

    def _fail(self, where: dict[str, Any], why: str) -> None:
        self._add("failures", {**where, "why": why})
        self._say(f"{describe(where)} FAILED: {why}")

    def _say(self, text: str) -> None:
        progress(f"{time.monotonic() - self._start:5.0f} s  {text}")

    def _add(self, kind: str, entry: dict[str, Any]) -> None:
        self.results[kind].append(entry)
        output = self._options.output
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_suffix(".partial")
        partial.write_text(json.dumps(self.results, default=str))
        partial.replace(output)


def main() -> None:
    options = parse_options()
    if not namespaces_work():
        raise SystemExit("This needs root's right to make network namespaces, and iproute2's ip and tc.")
    benchmark = Benchmark(options)
    try:
        benchmark.run()
    finally:
        print(tables(benchmark.results))
    raise SystemExit(bool(benchmark.results["failures"]))


if __name__ == "__main__":
    main()
