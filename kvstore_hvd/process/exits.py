"""The ways out of a script: a normal end waits for the other ranks, and any other ends the job.

In the grace period after a SIGTERM every end waits, as another rank may be saving.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import mpi4py.run
from mpi4py import MPI

from kvstore_hvd import _native
from kvstore_hvd.backends.shared_memory import unlink_mpi_segments
from kvstore_hvd.process import exceptions, exit_order, hooks, keeper, mpi_finalize, signals, system_exit
from kvstore_hvd.process.abort import abort_job, has_peers
from kvstore_hvd.settings import Settings


class Job(Protocol):
    """What an ending process asks of the runtime."""

    def report_failure(self, what: str, status: int, error: BaseException | None) -> None:
        """Log why the job ends. `what` completes "Rank 3 ..."."""

    def report_in_grace(self, what: str, error: BaseException | None, seconds_left: float) -> None:
        """The same, but the job goes on for now."""

    def leave(self, script_goes_on: bool) -> None:
        """The script has ended, or is finalizing MPI. Wait for the other ranks to do the same."""

    def part(self) -> bool:
        """Stop watching the other ranks, once all have come here. Returns whether a failure went unread."""

    def abandon(self, status: int) -> None:
        """The script has failed. Return only if the process can clean up without the other ranks."""


_job: Job | None = None
_left: list[Job] = []  # and not parted from
_settings = Settings()
_failed_with = 0  # the exit status, once the script has failed
_waits_all_the_same = False
_owns_mpi = _is_exiting = False


def install(job: Job, settings: Settings) -> None:
    """Each call puts our exit handler ahead of those registered since."""
    global _job, _settings
    if _job is None:
        exit_order.run_last(_after_exit_handlers)
        # A forked child must end with its own status, but without mpi4py's MPI_Finalize.
        os.register_at_fork(after_in_child=lambda: system_exit.watch(_fail, threading.get_ident()))
        if has_peers():
            with contextlib.suppress(RuntimeError):  # Python is waiting for the script's threads already
                threading._register_atexit(functools.partial(exceptions.check_ended_script, _fail))  # type: ignore[attr-defined]  # noqa: SLF001
    _job, _settings = job, settings
    exit_order.run_first(_at_exit)
    mpi_finalize.precede_with(_leave_and_part)
    if has_peers():
        exceptions.watch(_fail)
        system_exit.watch(_fail, threading.main_thread().ident or 0)
        signals.watch()
        _native.limit_fault_handlers(settings.clean_up_seconds)
        for name in ("_exit", "execv", "execve"):  # the other exec functions call these
            hooks.wrap(os, name, _leaving_first)
        keeper.tell("joined")


def remove() -> None:
    """What stays still ends the job if this rank fails, as MPI would wait for it."""
    hooks.unwrap_all()
    signals.release()
    keeper.tell("left")


def finalize_mpi_at_exit() -> None:
    global _owns_mpi
    _owns_mpi = True


def grace_left() -> float:
    return signals.grace_left(_settings.grace_seconds)


def check_script() -> None:
    """Call this often, from another thread. A pool's exit handler can keep ours from ever running."""
    if exceptions.script_awaits_its_threads():
        exceptions.check_ended_script(_fail)


def _fail(what: str, status: int, error: BaseException | None = None) -> None:
    """Let Python clean up and flush its files, briefly, and then end the whole job."""
    global _failed_with, _waits_all_the_same
    if _failed_with:
        return
    if _native.in_forked_child():
        _failed_with = status % 256
    if _job is None or not has_peers():
        return
    _failed_with = status % 256 or 1
    if grace := grace_left():
        _waits_all_the_same = True
        _job.report_in_grace(what, error, grace)
    else:
        mpi4py.run.set_abort_status(_failed_with)
        _job.report_failure(what, _failed_with, error)
        unlink_mpi_segments()
    _native.exit_after(grace + _settings.clean_up_seconds, _failed_with)


def _aborts() -> bool:
    return bool(_failed_with) and not _waits_all_the_same


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    exceptions.check_ended_script(_fail)
    if _native.in_forked_child():
        _native.skip_native_exit_handlers(_failed_with)  # MPI_Finalize would speak for the parent
    _leave()


def _leave(script_goes_on: bool = False) -> None:
    if _job is None or _native.in_forked_child():
        return
    if _aborts():
        _job.abandon(_failed_with)
    else:
        _left.append(_job)
        keeper.tell("finishing")
        _job.leave(script_goes_on)


def _part() -> bool:
    """Returns whether the process must not end with status 0."""
    unread = False
    while _left and not _native.in_forked_child():
        unread |= _left.pop().part()
        keeper.tell("left")
    return unread


def _leave_and_part() -> None:
    _leave(script_goes_on=not _is_exiting)
    if _part():
        _native.fail_at_exit()


def _after_exit_handlers() -> None:
    if _part():
        _native.fail_at_exit()
    if _owns_mpi and not (_aborts() or _native.in_forked_child() or MPI.Is_finalized()):
        MPI.Finalize()


def _leaving_first(vanish: Callable[..., Any]) -> Callable[..., Any]:
    """These skip the exit handlers, and with status 0 MPICH's launcher ends the job as a success."""

    @functools.wraps(vanish)
    def leave_and_vanish(*arguments: Any, **keywords: Any) -> Any:
        is_exit = vanish.__name__ == "_exit"
        if has_peers() and not _aborts() and not (is_exit and any([*arguments, *keywords.values()])):
            what = "os._exit(0)" if is_exit else "exec"
            patience = threading.Timer(grace_left() + _settings.clean_up_seconds, _fail_to_vanish, [what])
            if not _is_exiting:  # Python starts no thread then
                patience.start()
            _leave()
            patience.cancel()
            unread = _part()
            MPI.Finalize()
            if unread and is_exit:
                vanish(1)
        return vanish(*arguments, **keywords)

    return leave_and_vanish


def _fail_to_vanish(what: str) -> None:
    assert _job
    _job.report_failure(f"leaves by {what} while other ranks are still running", 1, None)
    abort_job(1)
