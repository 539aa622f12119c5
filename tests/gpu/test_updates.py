"""Training on a GPU with any build of MXNet: suites of tests/ranks, with the GPU as the default context."""

from support.gpu_jobs import NEEDS_CUDA_BUILD, on_gpu

SHARDED = {"KVSTORE_HVD_SHARD_OPTIMIZER": 1}

test_fused = on_gpu(["test_fused.py"], without=NEEDS_CUDA_BUILD)
test_sharded = on_gpu(["test_fused.py"], 3, without=NEEDS_CUDA_BUILD, **SHARDED)
test_compressed_and_resumed = on_gpu(["test_gpu_trainer.py"], HOROVOD_NUM_NCCL_STREAMS=2)
test_sharded_and_resumed = on_gpu(["test_gpu_trainer.py"], without="fp16|2bit|powersgd", **SHARDED)
test_powersgd = on_gpu(["test_powersgd.py"], without=NEEDS_CUDA_BUILD)
test_skips_and_checks = on_gpu(["test_trainer_skips.py", "test_replica_check.py"], without=NEEDS_CUDA_BUILD)
# GPU arrays are sent without a look at their checksums.
test_first_weights = on_gpu(["test_first_weights.py"], without=f"{NEEDS_CUDA_BUILD}|sent_once")
