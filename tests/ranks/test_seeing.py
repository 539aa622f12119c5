"""The timeline, hvd.stats() and the autotuner. Run on 3 ranks or more."""

import csv
import resource
import time
from unittest import mock

import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.runtime import session
from kvstore_hvd.runtime.executor import Executor
from support.reinit import initialized, meet
from support.sums import assert_sum, values
from support.timelines import read_timeline

PHASES = ["wait for data", "wait for ranks", "queue", "pack", "reduce", "unpack"]
ODD_NAMES = ['quote"back\\slash', "new\nline\x00\x1f", "權重 🙂", "]},{", "", "x" * 5000]
QUICK_TUNING = {
    "HOROVOD_AUTOTUNE": 1,
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES": 1,
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE": 2,
    "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES": 8,
}


@pytest.fixture
def folder(world, tmp_path):
    yield world.bcast(tmp_path)
    meet(world)


def step(names):
    handles = [hvd.allreduce_async(values(hvd.rank(), 500), name=name, op=hvd.Sum) for name in names]
    for handle in handles:
        assert_sum(handle.wait(), range(hvd.size()))


def test_the_timeline_shows_every_phase_on_every_rank_under_any_name(world, folder):
    with initialized({"HOROVOD_TIMELINE": folder / "trace.json", "HOROVOD_TIMELINE_MARK_CYCLES": 1}):
        step(ODD_NAMES * 3)  # the uses of a name overlap in time
        if world.rank == 1:
            meet(world)  # so it submits after all the others have
        late = hvd.allreduce_async(values(hvd.rank(), 500), name="late", op=hvd.Sum)
        if world.rank != 1:
            meet(world)
        assert_sum(late.wait(), range(hvd.size()))
        hvd.allgather(np.ones(2), name="gathered")
    meet(world)
    rows, cycles = read_timeline(folder / "trace.json")
    assert cycles
    for rank in range(world.size):
        for name in ODD_NAMES:
            spans = rows[f"tensor '{name}'", rank]
            assert [span["name"] for span in spans] == PHASES * 3
            assert [span["args"]["ring"] for span in spans[3:6]] == [0, 0, 0]
        assert rows["tensor 'gathered'", rank][-1]["args"]["operation"] == "allgather"
    waits = [rows["tensor 'late'", rank][1] for rank in range(world.size)]
    assert all(
        wait["ts"] < waits[1]["ts"] <= wait["ts"] + wait["dur"] for wait in waits if wait is not waits[1]
    )


def test_a_timeline_holds_what_ran_between_start_and_stop(world, folder):
    with initialized({"HOROVOD_TIMELINE": "DYNAMIC"}):
        hvd.stop_timeline()
        if world.rank == 0:
            with pytest.raises(OSError, match="missing"):
                hvd.start_timeline(folder / "missing" / "trace.json")
        for name in ("first", "second"):
            step(["outside"])
            meet(world)
            hvd.start_timeline(folder / name)
            step(["both", name])
            meet(world)
            hvd.stop_timeline()
            if world.rank == 0:
                rows, cycles = read_timeline(folder / name)
                titles = ("tensor 'both'", f"tensor '{name}'")
                assert set(rows) == {(title, rank) for title in titles for rank in range(world.size)}
                assert not cycles


def test_a_timeline_that_runs_out_of_room_stays_readable(world, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with initialized({"HOROVOD_TIMELINE": folder / "full.json"}) as warnings:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        step(range(200))
        hvd.stop_timeline()
        step(["after"])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ["The timeline ends here" in warning for warning in warnings] == [True] * (world.rank == 0)
    meet(world)
    read_timeline(folder / "full.json")


@pytest.mark.parametrize("variables", [{}, {"HOROVOD_CACHE_CAPACITY": 0}, {"HOROVOD_FIXED_PAYLOAD": 2}])
def test_stats_count_the_work_and_name_the_late_rank(world, variables):
    with initialized(variables | {"HOROVOD_FUSION_THRESHOLD": 0}):
        for _ in range(4):
            step("ab")
        stats = hvd.stats()
        # On a busy machine any rank can be late, so rank 2 goes on being late until it stands out.
        for _ in range(100):
            meet(world)
            time.sleep(0.1 * (world.rank == 2))
            step("ab")
            later = hvd.stats()
            waiting = later["kept_waiting_seconds"]
            if all(world.allgather(waiting[2] > sum(waiting) / 2)):
                break
    assert (stats["bytes"], stats["batches"]) == (8 * 2000, 8)
    assert stats["cache_hit_rate"] == (0.75 if not variables else "HOROVOD_FIXED_PAYLOAD" in variables)
    assert later["slowest_rank"] == 2 and waiting[2] > sum(waiting) / 2, waiting


@pytest.mark.parametrize(
    ("variable", "column", "value"),
    [
        ("HOROVOD_CYCLE_TIME", "cycle_time_ms", "0.5"),
        ("HOROVOD_FUSION_THRESHOLD", "fusion_threshold", "4000"),
    ],
)
def test_all_ranks_retune_at_one_point_and_what_the_user_set_stays(world, folder, variable, column, value):
    history, run = [], Executor.run

    def spy(executor, runs, *others):
        if executor is main.executor:
            history.extend((batch.names, main.controller.tuning) for batch in runs)
        run(executor, runs, *others)

    with initialized(QUICK_TUNING | {variable: value, "HOROVOD_AUTOTUNE_LOG": folder / "tuning.csv"}):
        main = session.current().main
        main._replays.enable(False)  # or the spy would miss batches
        with mock.patch.object(Executor, "run", spy), mock.patch.object(main, "_allow_replay"):
            for _ in range(60):
                step("abcdef")
    assert world.allgather(history) == [history] * world.size
    with open(folder / "tuning.csv") as log:
        *samples, kept = csv.DictReader(log)
    assert len(samples) == len({tuning for _, tuning in history}) > 4
    assert {sample[column] for sample in samples} == {value}
    assert kept["kept"] == "1" and kept | {"kept": "0"} in samples
    rates = [float(sample["bytes_per_second"]) for sample in samples]
    assert float(kept["bytes_per_second"]) >= max(rates) / 1.03
    assert [float(kept[field]) for field in history[-1][1]._fields] == list(history[-1][1])


def test_an_unwritable_tuning_log_gives_one_warning(world, folder):
    with initialized(QUICK_TUNING | {"HOROVOD_AUTOTUNE_LOG": folder / "missing" / "log"}) as warnings:
        for _ in range(12):
            step("ab")
    assert ["HOROVOD_AUTOTUNE_LOG" in warning for warning in warnings] == [True] * (world.rank == 0)
