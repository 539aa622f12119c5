"""For the tests that run on every rank of a job. tests/jobs starts them through support.suites."""

import contextlib
import faulthandler
import os
import signal
import sys
import time

import pytest
from mpi4py import MPI

from support.reinit import meet
from support.suite_reports import COLLECTION, Reports, heading

WORLD = MPI.COMM_WORLD
sys.modules.update(sklearn=None, scipy=None)  # MXNet would import them, which doubles each job's start


@pytest.fixture
def world():
    """For independent results: the package works on a duplicate of it."""
    return WORLD


@pytest.fixture(autouse=True)
def _default_context(monkeypatch):
    if not os.environ.get("TEST_ON_GPU"):
        yield
        return
    import mxnet as mx

    os.environ["NCCL_HOSTID"] = f"rank{WORLD.rank}"  # so that NCCL lets the ranks share a GPU
    if os.environ["TEST_ON_GPU"] == "stand-in":
        from support.gpu_stand_in import stand_in

        stand_in(monkeypatch)
    if not mx.runtime.Features().is_enabled("CUDA"):
        from support.gpu_mxnet import add_gpu_context

        add_gpu_context()
    with mx.gpu():
        yield


@pytest.fixture(autouse=True)
def _no_errors_left_in_mxnet():
    """An unread one would reach later tests through the temp space that operators share."""
    yield
    if mx := sys.modules.get("mxnet"):
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()


def pytest_addoption(parser):
    parser.addoption("--reports", type=Reports, help="the folder of the suite that started this job")


def pytest_configure(config):
    if reports := config.getoption("reports"):
        config.pluginmanager.register(Reporter(reports))


def problem_of(report):
    """A skip counts too: what a configuration cannot run is left out of its suite."""
    if report.skipped:
        return f"Only GPU tests may skip: {report.longreprtext}"
    return report.longreprtext if report.failed else ""


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    # After a failure on one rank the others would wait for it until the deadline.
    if problem := problem_of(report):
        print(f"\n{report.nodeid} failed on rank {WORLD.rank}:\n{problem}", flush=True)
        sys.stderr.flush()
        time.sleep(0.2)
        WORLD.Abort(1)
        os._exit(1)  # MPICH's can return, and the teardown's report would replace this one


class Reporter:
    """Runs the tests of the plan, and tells the suite how each one went."""

    def __init__(self, reports):
        self._reports = reports
        self._broken_files = {}
        self._position = -1
        self._stacks = reports.stacks(WORLD.rank).open("w")
        faulthandler.register(signal.SIGUSR2, self._stacks)

    def pytest_collectreport(self, report):
        if problem := problem_of(report):
            self._broken_files[os.path.basename(report.fspath)] = problem

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        found = {f"{item.path.name}::{item.nodeid.partition('::')[2]}": item for item in items}
        self._reports.write(
            COLLECTION, WORLD.rank, tests=list(found), broken=self._broken_files, pid=os.getpid()
        )
        self._plan = [test for test in self._reports.read_plan() if test in found]
        items[:] = [found[test] for test in self._plan]

    def pytest_runtest_logstart(self):
        self._position += 1
        # No rank starts before all have reported, or its crash would be blamed on the test before.
        meet(WORLD)
        os.write(1, heading(self._plan[self._position]).encode())

    def pytest_runtest_logreport(self, report):
        if (problem := problem_of(report)) or report.when == "teardown":
            self._reports.write(self._position, WORLD.rank, problem=problem)
