"""A rank raises, exits or is killed while the others wait for it."""

import pytest

from support.faults import MXNET, check, for_each_under_both_mpis, run_script, under_both_mpis

HISTORY = r"Last operations of ranks 0, 1:\n  allreduce of tensor 'first', 32 bytes"


def rank_1_does(action):
    return f"""
def main():
    if rank == 1:
        mark()
        {action}
    hvd.allreduce(own, name="awaited")
"""


@under_both_mpis
def test_an_exception_is_shown_with_its_rank_and_the_last_operations(mpi):
    # dictConfig disables the loggers that exist, which must not hide the traceback.
    code = "import logging.config\nlogging.config.dictConfig({'version': 1})"
    job = run_script(mpi, code + rank_1_does("{}['lost key']") + "main()")
    traceback = r"rank 1 raised an exception:\nTraceback.*in main.*KeyError: 'lost key'"
    check(job, f"{traceback}.*{HISTORY}\nThe cause: rank 1 raised[^\n]*\nKeyError", fails=1, within=5)


EXITS = [
    ("return 4", "sys.exit(main())", "rank 1 exits with status 4", 4),
    ("exit('no data')", "main()", "rank 1 exits with status 'no data'", 1),
    ("1 / 0", "sys.excepthook = sys.__excepthook__\nmain()", "rank 1 raised ZeroDivisionError", 1),
]


@for_each_under_both_mpis(EXITS)
def test_an_exit_ends_the_job_with_its_status(mpi, case):
    action, ending, message, status = case
    job = run_script(mpi, rank_1_does(action) + ending)
    check(job, f"{message}.*{HISTORY}\nThe cause: {message}", fails=status, within=5)


@under_both_mpis
def test_without_hvdrun_a_raised_system_exit_ends_the_job_at_the_next_exchange(mpi):
    job = run_script(mpi, rank_1_does("raise SystemExit(3)") + "main()")
    check(job, "rank 1 finished without it", fails=True, within=5)


@pytest.mark.parametrize("action", ["os._exit(5)", "os.kill(os.getpid(), signal.SIGKILL)"])
@under_both_mpis
def test_a_sudden_death_ends_the_job(mpi, action):
    check(run_script(mpi, rank_1_does(action) + "main()"), fails=True, within=5)


@under_both_mpis
def test_a_thread_that_never_ends_does_not_keep_the_job(mpi):
    action = "threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0"
    job = run_script(mpi, "import threading" + rank_1_does(action) + "main()")
    check(job, "rank 1 raised.*ZeroDivisionError", fails=True, within=5)


@under_both_mpis
def test_shutting_down_in_a_finally_does_not_hide_the_traceback(mpi):
    job = run_script(mpi, rank_1_does("1 / 0") + "try:\n    main()\nfinally:\n    hvd.shutdown()")
    check(job, r"rank 1\] ERROR: Shutting down while handling.*ZeroDivisionError", fails=True, within=5)


@under_both_mpis
def test_what_is_caught_ends_nothing(mpi):
    code = """
    import threading
    try:
        sys.exit(3)
    except SystemExit as request:
        assert request.code == 3
    try:
        raise KeyError("harmless")
    except KeyError:
        sys.excepthook(*sys.exc_info())
    thread = threading.Thread(target=sys.exit, args=[4])
    thread.start()
    thread.join()
    assert (hvd.allreduce(own, op=hvd.Sum) == total).all()
    sys.exit(0)
    """
    job = run_script(mpi, code)
    check(job, "KeyError: .harmless", fails=False)
    assert "kvstore_hvd" not in job.output


@under_both_mpis
def test_a_rank_raises_with_engine_ops_pending(mpi):
    code = """
    store = mx.kv.create("horovod")
    value = mx.nd.ones(4)
    store.pushpull(f"only on {rank}", value)
    if rank == 0:
        mark()
        raise OSError("the disk is full")
    value.wait_to_read()
    """
    check(run_script(mpi, code, prelude=MXNET), "rank 0 raised.*the disk is full", fails=1, within=5)


@under_both_mpis
def test_a_fault_of_a_back_end_ends_the_job(mpi):
    code = """
    from kvstore_hvd.backends.nccl import NcclBackend
    if rank == 1:
        mark()
        NcclBackend.fault = lambda self, explain: "NCCL has lost a peer."
        time.sleep(600)
    hvd.allreduce(own, name="awaited")
    """
    check(run_script(mpi, code), rf"rank 1\] CRITICAL: NCCL has lost a peer.*{HISTORY}", fails=1, within=5)
