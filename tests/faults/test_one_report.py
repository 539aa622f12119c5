"""One failure is logged once, and the job's last words are its cause."""

import re

import pytest

from support.faults import IMPORTS, MXNET, NUMPY, check, for_each_under_one_mpi, run_script, under_both_mpis
from support.jobs import TESTS

OPERATOR_ERROR = "scale parameter in gaussian has to be positive"

BROKEN_STEP = """
from kvstore_hvd.runtime import session
def broken(shape):
    return mx.nd.random.normal(0, -1 if rank == 1 else 1, shape)
params = [mx.gluon.Parameter(f"weight{number}", shape=(3,)) for number in range(6)]
for param in params:
    param.initialize(mx.init.Zero())
trainer = mx.gluon.Trainer(params, "sgd", kvstore="horovod")
def step(scale):
    with mx.autograd.record():
        loss = sum(param.data() * scale for param in params)
    loss.backward()
    trainer.step(1)
def read():
    params[0].data().asnumpy()
step(mx.nd.ones(3))
mx.nd.waitall()
mark()
step(broken(3))
session.current().finish_pending()  # reads no array
"""


def logged(job, level):
    return re.findall(rf"\[kvstore_hvd rank (\d+)\] {level}: (.*)", job.output)


def check_last_words(job, pattern):
    """Only the launcher and the MPI library may print after them."""
    last = job.output[job.output.rindex("[kvstore_hvd rank") :]
    match = re.search(rf"{pattern}[^\n]*\n(?P<rest>.*)", last, re.DOTALL)
    assert match and not re.search("Traceback|Error: |Last operations|The cause", match["rest"]), job.output


@under_both_mpis
def test_a_stream_of_failures_is_logged_once_by_a_rank_that_took_part(mpi):
    code = """
    pair = hvd.add_process_set([1, 2])
    def fails(size, **options):
        try:
            hvd.allreduce(np.ones(size), **options)
        except RuntimeError as error:
            return "The shape is" in str(error)
    assert all(fails(2 + rank) for _ in range(120))
    assert fails(5 + rank, name="another reason")
    assert rank == 0 or fails(2 + rank, name="of two", process_set=pair)
    """
    job = run_script(mpi, code, 3)
    check(job, fails=False)
    lines = sorted(logged(job, "ERROR"))
    assert [(rank, re.search("tensor (.*?) (in|failed)", text)[1]) for rank, text in lines] == [
        ("0", "'another reason'"),
        ("0", "0"),
        ("0", "99"),
        ("1", "'of two'"),
    ], job.output
    assert "100 exchanges have failed for this reason" in lines[2][1]


@pytest.mark.share(0.2)
@for_each_under_one_mpi(
    [
        "time.sleep(600)",
        "hvd.allreduce(mx.nd.ones(2), name='never answered').asnumpy()",
        "hvd.allreduce(mx.nd.ones(2), name='never answered'); time.sleep(600)",
        "trainer.step(1)",
        "pass",
    ],
)
def test_the_job_ends_with_the_error_of_another_ranks_operator(mpi, on_rank_1):
    code = f"""{BROKEN_STEP}
if rank == 1:
    {on_rank_1}
else:
    time.sleep(0.2)
    read()
"""
    job = run_script(mpi, code, 3, prelude=MXNET)
    check(job, fails=1, within=5)
    check_last_words(job, f"Last operations.*raised an exception.*failed on rank 1:\n.*{OPERATOR_ERROR}")
    assert len(logged(job, "ERROR")) == len(logged(job, "CRITICAL")) == 1, job.output


@pytest.mark.share(0.2)
@for_each_under_one_mpi(
    [
        "read()",
        "try:\n    read()\nexcept mx.MXNetError:\n    hvd.barrier()\ntrainer.step(1)",
        "try:\n    trainer.step(1)\nfinally:\n    hvd.shutdown()",
        "",
    ],
)
def test_an_operators_error_comes_last_however_the_script_ends(mpi, ending):
    job = run_script(mpi, BROKEN_STEP + ending, prelude=MXNET)
    check(job, fails=1, within=5)
    check_last_words(job, f"rank 1( raised an exception)?:\n.*{OPERATOR_ERROR}")
    assert job.output.count("Last operations of") <= 2 and "atexit" not in job.output, job.output


@under_both_mpis
def test_work_that_fails_after_the_end_is_reported_once_with_the_operators_error(mpi):
    code = """
    class Slow(mx.operator.CustomOp):
        def forward(self, *_, **__):
            time.sleep(1)
    @mx.operator.register("slow")
    class Properties(mx.operator.CustomOpProp):
        def create_operator(self, *_):
            return Slow()
    late = mx.nd.Custom(mx.nd.ones(3), op_type="slow")
    hvd.allreduce(late + mx.nd.random.normal(0, -1 if rank == 1 else 1, 3), name="late")
    """
    job = run_script(mpi, code, prelude=MXNET)
    check(job, fails=1)
    check_last_words(job, f"pending when the script ended.*'late'.*failed on rank 1:\n.*{OPERATOR_ERROR}")
    assert len(logged(job, "CRITICAL")) == 1, job.output


@under_both_mpis
def test_an_error_that_the_script_got_over_is_not_the_cause(mpi):
    code = """
    try:
        hvd.allreduce(mx.nd.random.normal(0, -1 if rank == 1 else 1, 3)).asnumpy()
    except mx.MXNetError:
        hvd.barrier()
    if rank == 0:
        {}["lost key"]
    hvd.barrier()
    """
    job = run_script(mpi, code, prelude=MXNET)
    check(job, fails=1)
    check_last_words(job, "Last operations.*The cause: rank 0 raised an exception:\nKeyError: 'lost key'")
    assert OPERATOR_ERROR not in job.output


@under_both_mpis
def test_a_failure_that_every_rank_raises_has_one_traceback(mpi):
    job = run_script(mpi, "hvd.allreduce(np.ones(2 + rank), name='uneven')", 3)
    check(job, fails=1)
    check_last_words(job, "Last operations of rank.*Traceback.*'uneven' failed: the ranks disagree")
    assert job.output.count("Traceback") == 1, job.output


@under_both_mpis
def test_a_later_exception_is_shown_and_the_first_stays_the_cause(mpi):
    code = """
    from kvstore_hvd.runtime import session
    if rank == 1:
        raise OSError("the disk is full")
    while not session.current().fatal_report.has_begun:
        time.sleep(0.001)
    raise ValueError("a later one")
    """
    job = run_script(mpi, code)
    check(job, "rank 0 raised.*ValueError: a later one", fails=1)
    check_last_words(job, "The cause: rank 1 raised an exception:\nOSError: the disk is full")


@under_both_mpis
def test_a_traceback_is_out_before_a_launcher_can_kill_its_rank(mpi):
    # Rank 0 dies on hearing of the exception, so the report can never be completed.
    code = """
    from kvstore_hvd.runtime import session
    if rank == 0:
        session.current().mail.handlers["ending"] = lambda *_: (time.sleep(0.2), os._exit(9))
    hvd.barrier()
    if rank == 1:
        raise OSError("the disk is full")
    time.sleep(600)
    """
    check(run_script(mpi, code), "rank 1 raised.*OSError: the disk is full", fails=True)


@under_both_mpis
def test_the_log_follows_standard_error_and_avoids_a_closed_one(mpi):
    code = """
    import contextlib, io
    def fail(size):
        with contextlib.suppress(RuntimeError):
            hvd.allreduce(np.ones(size + hvd.rank()), name=f"of {size}")
    with io.StringIO() as first, contextlib.redirect_stderr(first):
        hvd.init()
    with io.StringIO() as second, contextlib.redirect_stderr(second):
        fail(2)
        assert ("'of 2'" in second.getvalue()) == (hvd.rank() == 0)
    fail(4)
    sys.stderr = second
    fail(6)
    sys.stderr = sys.__stderr__
    """
    job = run_script(mpi, code, prelude=IMPORTS)
    check(job, "'of 4'.*'of 6'", fails=False)
    assert len(job.output.splitlines()) == 2, job.output


def test_an_error_of_nccl_is_blamed_on_the_rank_that_is_gone():
    code = f"""
    from kvstore_hvd.runtime.watchdog import Watchdog
    end_job = Watchdog.end_job
    Watchdog.end_job = lambda *why: (time.sleep(0.5), end_job(*why))  # the script's exception comes first
    sys.path.append({str(TESTS)!r})
    import pytest
    from support.gpu_library import Plain, WithExchangeApi
    from support.gpu_stand_in import CUDA, NCCL, stand_in
    stand_in(pytest.MonkeyPatch())
    CUDA.use(0)
    Plain.stream = CUDA.stream().ptr
    hvd.allreduce_(WithExchangeApi(own))
    CUDA.running.clear()
    handle = hvd.allreduce_async_(WithExchangeApi(own))
    handle.wait_on_stream()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # as a killed process is for a while, before its launcher knows
    while "T" not in open(f"/proc/{{pids[1]}}/stat").read().split():
        time.sleep(0.01)
    NCCL.errors.update(dict.fromkeys(NCCL.seats, "remote process exited"))
    handle.wait()
    """
    job = run_script("mpich", code, prelude=f"{NUMPY}pids = hvd.allgather_object(os.getpid())\n")
    check(job, "The cause: [^\n]*Nothing is heard from rank 1[^\n]*remote process exited", fails=True)
