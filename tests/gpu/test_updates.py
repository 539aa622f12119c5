"""A Trainer's fused, sharded, compressed and resumed steps on a GPU, with any build of MXNet."""

from support.gpu_jobs import NEEDS_OPERATORS, on_gpu

test_fused = on_gpu(["test_fused.py"], without=NEEDS_OPERATORS)
test_sharded = on_gpu(["test_fused.py"], 3, without=NEEDS_OPERATORS, KVSTORE_HVD_SHARD_OPTIMIZER=1)
test_compressed_and_resumed = on_gpu(["test_gpu_trainer.py"], HOROVOD_NUM_NCCL_STREAMS=2)
test_sharded_and_resumed = on_gpu(
    ["test_gpu_trainer.py"], without="fp16|2bit|powersgd", KVSTORE_HVD_SHARD_OPTIMIZER=1
)
