"""Training on a CUDA build of MXNet: suites of tests/ranks, with the GPU as MXNet's default context."""

from support.gpu_jobs import NEEDS_OPERATORS, on_gpu, run_gpu_job, run_script

# test_updates.py runs the rest of test_fused.py.
test_fused_with_backward = on_gpu(["test_fused.py"], without=f"^(?!.*({NEEDS_OPERATORS}))")
test_sharded_with_backward = on_gpu(
    ["test_fused.py"], 3, without=f"^(?!.*({NEEDS_OPERATORS}))", KVSTORE_HVD_SHARD_OPTIMIZER=1
)
test_layers_and_skips = on_gpu(["test_sync_batch_norm.py", "test_store_devices.py", "test_trainer_skips.py"])
test_sparse_and_recorded = on_gpu(["test_store_sparse.py", "test_trainer_sparse.py", "test_gradients.py"])
test_crossed_steps = on_gpu(["test_crossed_steps.py"], 3)
test_powersgd = on_gpu(["test_powersgd.py"])
# GPU arrays are sent without a look at their checksums.
test_first_weights_and_checks = on_gpu(
    ["test_first_weights.py", "test_replica_check.py"], without="sent_once"
)


def test_contexts_compression_and_resuming():
    run_gpu_job("training.py", 2, env={"HOROVOD_NUM_NCCL_STREAMS": 2})


def test_two_ranks_on_one_gpu_are_told_what_to_do():
    job = run_script("same_gpu.py", 2)
    assert job.status != 0 and "The coordinator failed" not in job.output, job.output
    assert "Ranks [0, 1] use the same GPU" in job.output and "mx.gpu(hvd.local_rank())" in job.output, (
        job.output
    )
