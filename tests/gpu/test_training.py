"""Training that needs a CUDA build of MXNet: suites of tests/ranks, with the GPU as the default context."""

from support.gpu_jobs import NEEDS_CUDA_BUILD, on_gpu, run_gpu_job

RUN_ELSEWHERE = f"^(?!.*({NEEDS_CUDA_BUILD}))"  # by test_updates.py

test_fused = on_gpu(["test_fused.py"], without=RUN_ELSEWHERE)
test_sharded = on_gpu(["test_fused.py"], 3, without=RUN_ELSEWHERE, KVSTORE_HVD_SHARD_OPTIMIZER=1)
test_powersgd = on_gpu(["test_powersgd.py"], without=RUN_ELSEWHERE)
test_first_weights_and_checks = on_gpu(
    ["test_first_weights.py", "test_replica_check.py"], without=RUN_ELSEWHERE
)
test_layers = on_gpu(["test_sync_batch_norm.py", "test_store_devices.py"])
test_sparse_and_recorded = on_gpu(["test_store_sparse.py", "test_trainer_sparse.py", "test_gradients.py"])
test_crossed_steps = on_gpu(["test_crossed_steps.py"], 3)


def test_contexts_compression_and_resuming():
    run_gpu_job("training.py", 2, env={"HOROVOD_NUM_NCCL_STREAMS": 2})
