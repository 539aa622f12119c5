"""Times kvstore_hvd beside its peers, in turns, on CPU ranks. `make bench` runs it."""

from __future__ import annotations

import argparse
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import report
from turns import Contender, describe_machine, progress, run_script, take_turn
from works import BETWEEN_HOSTS, TRAININGS

from support.mpis import any_mpi

Turn = tuple[str, Contender, list[str]]

PLAIN_EXCHANGES = ["one", "many", "resnet"]
STEPS = [name for name, work in TRAININGS.items() if not work.throttled]
COMPARED = [*TRAININGS, "one", "many", "group", "resnet", "resnet16", "tcp"]
ON_MANY_RANKS = [*STEPS[:4], "resnet18", "one", "resnet"]
SIDES = {
    "store": report.STORE,
    "api": report.API,
    "sharded": report.SHARDED,
    "checked": report.CHECKED,
    "floor": report.FLOOR,
    "passes": report.PASSES,
    "alone": report.ALONE,
    "horovod": report.HOROVOD,
    "tuned": report.TUNED,
    "dist_sync": "dist_sync",
    "mpi4py": "mpi4py",
}


def horovod_settings(cycles: Sequence[str]) -> list[dict[str, str]]:
    return [
        {
            "HOROVOD_CYCLE_TIME": cycle,
            "HOROVOD_FUSION_THRESHOLD": str(fusion),
            "HOROVOD_CACHE_CAPACITY": "4096",
        }
        for cycle, fusion in itertools.product(cycles, (0, 2 * 2**20, 128 * 2**20))
    ]


def schedule_for(options: argparse.Namespace) -> tuple[list[Turn], dict[str, dict[str, str]]]:
    """What runs in each turn, and Horovod's best settings by work."""
    mpi = "system" if options.horovod else any_mpi()  # all sides use the same library
    store = Contender("store", mpi, ranks=options.ranks)
    works = options.works or (COMPARED if options.ranks == 2 else ON_MANY_RANKS)
    extras = ["busy", "many x10", "resnet x10"] * (works is COMPARED)
    names = [SIDES[side] for side in options.sides]
    schedule = [
        (report.STORE, store, [work for work in works if work != "group"] + extras),
        (report.SHARDED, store._replace(env={"KVSTORE_HVD_SHARD_OPTIMIZER": "1"}), STEPS[:4]),
        (report.FLOOR, store._replace(side="floor"), [*STEPS, *PLAIN_EXCHANGES, "resnet16"]),
        (report.PASSES, store._replace(side="passes"), STEPS),
    ]
    if options.ranks == 2:
        schedule += [
            (report.API, store._replace(side="api"), [work for work in works if work not in BETWEEN_HOSTS]),
            (report.CHECKED, store._replace(env={"KVSTORE_HVD_CHECK_REPLICAS": "1"}), STEPS[:4]),
            (report.ALONE, store._replace(side="floor", ranks=1), STEPS),
            ("dist_sync", store._replace(side="dist_sync"), [*PLAIN_EXCHANGES, "mlp"]),
            ("mpi4py", store._replace(side="mpi4py"), [*PLAIN_EXCHANGES, "tcp"]),
        ]
    best = {}
    if options.horovod:
        horovod = store._replace(side="api", python=os.path.abspath(options.horovod))
        tuned = [work for work in works if work not in ("throttled", "busy") and report.TUNED in names]
        if options.ranks == 2:
            schedule.append(
                (report.HOROVOD, horovod, [*(work for work in COMPARED if work != "throttled"), "busy"])
            )
            best = tune_horovod(horovod, tuned) if tuned else {}
            for settings in {str(each): each for each in best.values()}.values():
                schedule.append(
                    (report.TUNED, horovod._replace(env=settings), [w for w in tuned if best[w] == settings])
                )
        else:  # the best of these in each turn counts
            schedule += [
                (report.TUNED, horovod._replace(env=each), tuned) for each in horovod_settings(["0.1"])
            ]
    schedule = [(name, side, [w for w in some if w in [*works, *extras]]) for name, side, some in schedule]
    return [(name, side, some) for name, side, some in schedule if some and name in names], best


def tune_horovod(horovod: Contender, works: Sequence[str]) -> dict[str, dict[str, str]]:
    """Its best settings for each work. They are timed again later, so a lucky trial does not count."""
    trials = []
    for settings in horovod_settings(["0", "0.1", "1"]):
        progress(f"Trying Horovod with {settings}")
        trials.append((take_turn(horovod._replace(env=settings), works), settings))
    return {work: min(trials, key=lambda trial: trial[0][work])[1] for work in works}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--horovod", help="the Python of an environment with Horovod, built on the system's Open MPI"
    )
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--works", nargs="+", choices=[*COMPARED, "busy"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="for cpu.json and cpu.svg")
    options = parser.parse_args()

    schedule, best = schedule_for(options)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(options.turns):
        for name, contender, works in schedule:
            progress(f"Turn {turn + 1} of {options.turns}: {name}")
            for work, value in take_turn(contender, works).items():
                values = seconds[work][name]
                values[turn:] = [min([value, *values[turn:]])]
    footprint = run_script(schedule[0][1], "footprint.py")[0] if "many x10" in seconds else {}

    results = {
        "machine": describe_machine(),
        "ranks": options.ranks,
        "seconds": seconds,
        "tuned_horovod": best,
        "footprint": footprint,
    }
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "cpu.json").write_text(json.dumps(results, indent=1))
    if {report.STORE, report.HOROVOD} <= set(seconds.get(STEPS[0], ())):
        (options.output / "cpu.svg").write_text(report.chart(seconds))
    print(report.tables(results))


if __name__ == "__main__":
    main()
