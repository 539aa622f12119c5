"""What must work although it is unusual, and the errors past the limits."""

import pytest

from support.faults import IMPORTS, check, run_script, under_both_mpis
from support.jobs import TESTS, run_job
from support.sample import LONG

EXTREMES = TESTS / "faults" / "scripts" / "extremes.py"
DONE = "(is done.*){2}"


@under_both_mpis
def test_unusual_arrays_threads_restart_and_own_mpi_calls(mpi):
    cases = "odd_arrays larger_than_the_fusion_buffer threads own_comm_world restart training finalize"
    env = {"HOROVOD_FUSION_THRESHOLD": 2**20}
    check(run_job([EXTREMES, *cases.split()], mpi=mpi, env=env, deadline=240), DONE, fails=False)


@LONG
def test_20000_keys():
    check(run_job([EXTREMES, "many_keys"], deadline=300), DONE, fails=False)


@LONG
def test_naive_engine():
    cases = "odd_arrays larger_than_the_fusion_buffer restart training batch_norm_under_the_gil"
    env = {"MXNET_ENGINE_TYPE": "NaiveEngine"}
    check(run_job([EXTREMES, *cases.split()], env=env, deadline=240), DONE, fails=False)


@pytest.mark.parametrize(("mpi", "shared_memory"), [("mpich", 1), pytest.param("openmpi", 0, marks=LONG)])
def test_a_tensor_over_2_gib(mpi, shared_memory):
    code = """
    pattern = np.arange(1009, dtype=np.uint8) % 61  # a prime length shows any piece that is misplaced
    large = np.empty((2**31 // 1009 + 1000, 1009), np.uint8)
    def holds(factor):
        return all((part == pattern * factor).all() for part in np.array_split(large, 4096))
    large[:] = pattern * (rank + 1)
    hvd.allreduce_(large, op=hvd.Sum)
    assert large.nbytes > 2**31 and holds(3)
    if rank == 1:
        large[:] = pattern
    hvd.broadcast_(large, root_rank=1)
    assert holds(1)
    """
    check(run_script(mpi, code, env={"KVSTORE_HVD_SHARED_MEMORY": shared_memory}, deadline=300), fails=False)


@pytest.mark.parametrize(("nbytes", "piece"), [(10**5, 999), pytest.param(2**31 + 9, 0, marks=LONG)])
def test_a_long_answer_between_ranks_travels_in_pieces(nbytes, piece):
    code = f"""
    from kvstore_hvd.runtime import mail, session
    mail._PIECE_BYTES = {piece} or mail._PIECE_BYTES
    pattern = bytes(range(251))
    session.runtime.mail.handlers["shard"] = lambda _, nbytes: pattern * (nbytes // 251 + 1)
    hvd.barrier()
    for nbytes in ({nbytes}, 1) if rank == 0 else ():
        answer = session.runtime.mail.ask([1], "shard", nbytes, 200)[1]
        assert answer.count(pattern) == nbytes // 251 + 1 == len(answer) / 251
    hvd.barrier()
    """
    check(run_script("openmpi", code, deadline=300), fails=False)


@under_both_mpis
def test_restarts_leave_no_threads_files_or_windows(mpi):
    code = """
    import gc, threading, mpi4py
    mpi4py.rc.initialize = False  # so that we start MPI, and must finalize it too
    def held():
        gc.collect()
        windows = open("/proc/self/maps").read().count("/dev/shm/kvstore_hvd-")
        threads = [each.name for each in threading.enumerate() if "start-up" not in each.name]
        return windows, threads, len(os.listdir("/proc/self/fd"))
    for run in range(8):
        hvd.init()
        assert hvd.allreduce(np.array([hvd.rank() + run]), name="again", op=hvd.Sum) == 2 * run + 1
        hvd.shutdown()
        if run == 2:
            before = held()
    assert held() == before, (held(), before)
    """
    check(run_script(mpi, code, prelude=IMPORTS), fails=False)


@under_both_mpis
def test_going_past_a_limit_is_an_error_that_leaves_the_job_usable(mpi):
    code = """
    for arguments in ({"name": 2**63}, {"priority": 2**63}):
        try:
            hvd.allreduce(own, **arguments)
        except ValueError:
            say("refused", *arguments)
    assert (hvd.allreduce(own, name=2**63 - 1, priority=-(2**31), op=hvd.Sum) == total).all()
    """
    check(run_script(mpi, code), "refused name", "refused priority", fails=False)


@under_both_mpis
def test_a_first_mpi4py_reduction_of_objects_does_not_stop_a_pending_exchange(mpi):
    code = """
    from mpi4py import MPI
    time.sleep(0.5 * rank)
    handle = hvd.allreduce_async(own, op=hvd.Sum)
    if rank == 1:
        handle.wait()  # while rank 0 is already in MPI
    assert MPI.COMM_WORLD.allreduce(rank + 1) == total == handle.wait()[0]
    """
    check(run_script(mpi, code, deadline=60), fails=False)


@under_both_mpis
def test_our_threads_have_ended_before_the_scripts_mpi_finalize_begins(mpi):
    code = """
    from mpi4py import MPI
    # MPI deletes the newest attribute first, so this runs before anything of ours inside MPI_Finalize.
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: say("running:", hvd.is_initialized()))
    MPI.COMM_SELF.Set_attr(keyval, True)
    handle = hvd.allreduce_async(own, op=hvd.Sum)
    MPI.Finalize()
    assert handle.wait()[0] == total
    """
    check(run_script(mpi, code), "running: False.*running: False", fails=False)
