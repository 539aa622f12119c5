"""Runs the suites of the store, Trainer and Module on several ranks, releases and modes.

`make test-long` runs all of each suite, and `make test` its `share`.
"""

from support.suites import Suite
from support.versions import MXNET2, NUMPY2, using

GLUON = ["test_trainer.py", "test_trainer_skips.py", "test_store_optimizer.py"]
STORE = ["test_store_calls.py", "test_store_devices.py", "test_store_engine.py", "test_store_sparse.py"]
EVERYTHING = [*STORE, *GLUON, "test_trainer_sparse.py", "test_module.py"]
SCRIPTS = ["test_metrics.py", "test_gradients.py", "test_loops.py", "test_store_names.py"]

test_plain_python = Suite(
    ["test_store_calls.py", "test_module.py", "test_interrupts.py"], 1, mpi=None, without="disagree"
)
test_three_ranks = Suite(EVERYTHING, 3, share=0.5)
test_two_ranks_on_numpy_2 = Suite(EVERYTHING, 2, share=0, env=using(NUMPY2))
# MXNet 1.9's own overflow check refuses mx.np arrays.
test_two_ranks_in_numpy_mode = Suite(
    [*GLUON[:2], "test_gradients.py"], 2, without="overflow", share=0, env={"TEST_NUMPY_MODE": 1}
)
# Its updates are not fused, so its steps wait.
test_two_ranks_on_mxnet_2 = Suite(
    [*STORE, *GLUON, *SCRIPTS[:2]],
    2,
    without="peer_is_late|two_fused|sync_batch_norm_in",
    share=0.5,
    env=using(MXNET2),
)

STEP = ["test_step.py", "test_split_steps.py", "test_state_files.py", "test_first_weights.py"]
STEP += ["test_joins.py", "test_replica_check.py", "test_programs.py", "test_forecasts.py"]
STEP += ["test_interrupts.py", *SCRIPTS]

test_steps_on_two_ranks = Suite(STEP, 2, share=0.3, env=using(NUMPY2))
test_steps_on_three_ranks = Suite([*STEP, "test_crossed_steps.py"], 3, share=0.2)
test_first_weights_on_mxnet_2 = Suite(
    ["test_first_weights.py"], 2, without="module|statistics", share=0, env=using(MXNET2)
)

SHARDED = {"KVSTORE_HVD_SHARD_OPTIMIZER": 1}

test_fused_on_two_ranks = Suite(["test_fused.py", "test_checkpoint.py"], 2, share=0.3)
test_resuming_on_two_ranks = Suite(["test_exact_resuming.py"], 2, share=0.5)
test_resuming_on_three_ranks = Suite(["test_exact_resuming.py"], 3, share=0, env=SHARDED)
test_fused_on_two_hosts = Suite(["test_fused.py"], hosts=(2, 1), without="clipped", share=0)
test_sharded_on_three_ranks = Suite(["test_fused.py", "test_checkpoint.py"], 3, share=0.1, env=SHARDED)
test_shards_among_other_trainers = Suite(["test_shards.py"], 3)
test_sharded_on_two_hosts = Suite(["test_fused.py"], hosts=(2, 2), without="are_mxnets", share=0, env=SHARDED)
test_gpu_updates_on_a_stand_in = Suite(["test_gpu_stand_in.py"], 3, share=0.5)
test_gpu_trainer_on_a_stand_in = Suite(["test_gpu_trainer.py"], 2, share=0.3, env={"TEST_ON_GPU": "stand-in"})
test_gpu_streams_on_a_stand_in = Suite(["test_gpu_streams.py"], 2)
