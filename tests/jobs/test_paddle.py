"""Paddle's front end, with no MXNet."""

import re
import sys

import pytest

from support.jobs import TESTS, run_hvdrun, run_job
from support.paddle_launcher import (
    assert_same_results,
    launch_line,
    results_under_both_launchers,
    run_in_a_namespace,
)
from support.sample import LONG
from support.suites import Suite
from support.versions import NO_MXNET, PADDLE, using

FILES = sorted(path.name for path in (TESTS / "ranks").glob("test_paddle_*.py"))
TRAINING = [
    "test_paddle_distributed.py",
    "test_paddle_compression.py",
    "test_paddle_replicas.py",
    "test_paddle_states.py",
    "test_paddle_training.py",
]
ENV = using(PADDLE, NO_MXNET)

test_two_ranks = Suite(FILES, apart=FILES, env=ENV)
test_three_ranks = Suite(TRAINING, 3, share=0, apart=FILES, env=ENV)
test_two_hosts = Suite(TRAINING[1:], hosts=(1, 1), share=0, apart=FILES, env=ENV)


def test_the_example_learns_the_digits():
    job = run_hvdrun(
        ["-np", 2, sys.executable, TESTS.parent / "examples/paddle_digits.py"], env=ENV, deadline=120
    )
    assert job.status == 0 and "kvstore_hvd rank" not in job.output, job.output
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", job.output)[-1]) >= 95, job.output


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=LONG)])
def test_a_plain_script_gives_what_it_gives_under_paddles_launcher(ranks, tmp_path):
    ours, theirs = results_under_both_launchers([TESTS / "scripts/paddle_tour.py"], ranks, tmp_path, ENV)
    assert_same_results(ours, theirs, 0 if ranks == 2 else 1e-5)  # three numbers add up in several orders


@LONG
def test_the_variables_describe_uneven_hosts_before_paddle_is_imported(mpi):
    program = """if True:
        import os
        names = "TRAINER_ID", "TRAINERS_NUM", "RANK_IN_NODE", "LOCAL_SIZE"
        early = [int(os.environ["PADDLE_" + name]) for name in names]
        import paddle, sys
        assert "mpi4py.MPI" not in sys.modules
        from paddle.distributed import fleet
        fleet.init(is_collective=True)
        assert early == [int(os.environ["PADDLE_" + name]) for name in names]
        assert early == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]][fleet.worker_index()]
        assert fleet.node_num() == 2 and int(os.environ["FLAGS_selected_gpus"]) == early[2]
    """
    job = run_job(["-c", program], mpi=mpi, hosts=(2, 1), env=ENV, deadline=120)
    assert job.status == 0, job.output


@LONG
@pytest.mark.parametrize("how", ["launcher", "spawn", "fork"])
def test_paddles_own_exchange_runs_untouched_within_a_step_of_slurm(how, tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import sys, paddle, pytest

        def train():
            group = paddle.distributed.init_parallel_env()
            import kvstore_hvd.paddle
            assert "Gloo" in type(group.process_group).__name__
            paddle.DataParallel(paddle.nn.Linear(1, 1))
            with pytest.raises(RuntimeError, match="hvdrun .* or wrap the layer in paddle.DataParallel"):
                kvstore_hvd.paddle.DataParallel(paddle.nn.Linear(1, 1))
            paddle.distributed.all_reduce(total := paddle.ones([1]))
            print(f"the sum is {total.item()}", flush=True)
            paddle.distributed.barrier()

        if sys.argv[1] == "launcher":
            train()
        elif __name__ == "__main__":
            paddle.distributed.spawn(train, nprocs=2, start_method=sys.argv[1])
    """)
    step = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_PROCID": 1}
    command = [*(launch_line(2) if how == "launcher" else []), "train.py", how]
    job = run_in_a_namespace(command, ENV | step, tmp_path)
    assert job.status == 0 and "the sum is 2.0" in job.output, job.output


@LONG
def test_a_program_that_a_rank_starts_has_the_rank_that_it_is_given_but_cannot_join(mpi, tmp_path):
    (tmp_path / "child.py").write_text("""if True:
        import sys, paddle
        if sys.argv[1] == "hvd":
            import kvstore_hvd
            kvstore_hvd.init()
        print(list(paddle.io.DistributedBatchSampler(range(4), 2)))
        if sys.argv[1] == "fleet":
            paddle.distributed.fleet.init(is_collective=True)
        paddle.distributed.init_parallel_env()
        data, model = paddle.ones([4, 1]), paddle.Model(paddle.nn.Linear(1, 1))
        model.prepare(loss=paddle.nn.MSELoss())
        model.evaluate(paddle.io.TensorDataset([data, data]), verbose=0)
    """)
    (tmp_path / "train.py").write_text("""if True:
        import multiprocessing, os, subprocess, sys, numpy, paddle

        class Ranks(paddle.io.IterableDataset):
            def __iter__(self):
                yield numpy.array([paddle.distributed.get_rank(), paddle.distributed.get_world_size()])

        def run(how, env):
            return subprocess.run([sys.executable, "child.py", how], env=env, capture_output=True, text=True)

        if __name__ == "__main__":
            without = {name: text for name, text in os.environ.items() if not name.startswith("PADDLE_")}
            child = run("plain", without)
            assert (child.returncode, child.stdout) == (0, "[[0, 1], [2, 3]]\\n"), child

            paddle.distributed.init_parallel_env()
            multiprocessing.set_start_method("spawn")
            rank = paddle.distributed.get_rank()
            assert [each.tolist() for each in paddle.io.DataLoader(Ranks(), num_workers=1)] == [[[rank, 2]]]

            child = run(["plain", "fleet"][rank], os.environ)
            assert child.stdout == ["[[0, 1]]\\n", "[[2, 3]]\\n"][rank], child
            assert f"Rank {rank} of 2 has started this program" in child.stderr, child

            of_one = os.environ | {"PADDLE_TRAINERS_NUM": "1", "PADDLE_TRAINER_ID": "0"}
            for how, env in [("plain", of_one), ("hvd", os.environ)] if rank else [("plain", without)]:
                child = run(how, env)
                assert (child.returncode, child.stdout) == (0, "[[0, 1], [2, 3]]\\n"), child
    """)
    job = run_job(["train.py"], mpi=mpi, env=ENV, cwd=tmp_path, deadline=180)
    assert job.status == 0, job.output


@LONG
def test_without_the_hook_ranks_are_separate_until_they_import_the_front_end():
    program = """if True:
        import kvstore_hvd as hvd, paddle
        hvd.init()
        before = paddle.distributed.get_world_size()
        import kvstore_hvd.paddle
        print(f"{before} then {paddle.distributed.get_world_size()}")
    """
    job = run_job(["-c", program], env=ENV | {"KVSTORE_HVD_AUTOLOAD": 0}, deadline=120)
    assert job.status == 0 and job.output.count("1 then 2") == 2, job.output


@LONG
@pytest.mark.parametrize("ranks", [1, 2])
def test_hvdrun_describes_its_own_job_within_another(ranks):
    outer = {"PADDLE_CURRENT_ENDPOINT": "node:6170", "PADDLE_TRAINERS_NUM": 4, "PADDLE_TRAINER_ID": 3}
    program = "import paddle; print(f'a job of {paddle.distributed.get_world_size()}')"
    job = run_hvdrun(["-np", ranks, sys.executable, "-c", program], env=ENV | outer, deadline=120)
    assert job.status == 0 and job.output.count(f"a job of {ranks}") == ranks, job.output


def test_without_paddle_the_import_says_what_to_install():
    job = run_job(["-c", "import sys; sys.modules['paddle'] = None; import kvstore_hvd.paddle"], mpi=None)
    assert job.status and "pip install 'kvstore-hvd[paddle]'" in job.output


def test_run_returns_a_trained_model():
    """The optimizer is older than the front end's import, and the join must find it all the same."""
    program = """if True:
        import kvstore_hvd

        def train():
            import paddle
            layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
            optimizer = paddle.optimizer.Momentum(1.0, 0.5, layer.parameters())
            import kvstore_hvd as hvd, kvstore_hvd.paddle
            model = kvstore_hvd.paddle.DataParallel(layer)
            for step in range(2):
                if step or hvd.rank():
                    model(paddle.full([1], 2.0 + 2 * hvd.rank())).sum().backward()
                    optimizer.step()
                    optimizer.clear_grad()
                hvd.join()
            return model

        print([model.parameters()[0].item() for model in kvstore_hvd.run(train, np=2)])
    """
    job = run_job(["-c", program], mpi=None, env=ENV, deadline=120)
    assert job.status == 0 and "[-6.0, -6.0]" in job.output, job.output
