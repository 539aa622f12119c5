"""What only shows with MXNet's own GPU arrays. The other side of each comparison runs on the CPU."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
from harness import RANK, RANKS, SIZE, hvd, run_checks, sample, total

# isort: split
import mxnet as mx

from kvstore_hvd.backends.nccl.cuda import cache_releasers
from support.training import assert_replicas, backward, batch, net_and_reference, values_of
from support.ways import WAYS, model_of

GPU = mx.gpu()


def check_every_way_to_train_and_to_resume():
    for way in WAYS:
        ours, alone = (
            model_of(way, mx.optimizer.Adam(), contexts=[GPU]),
            model_of(way, mx.optimizer.Adam(), True),
        )
        ours.train(range(2))
        with tempfile.TemporaryDirectory() as folder:
            if way != "wrapped updater":  # it has no file
                ours.save(f"{folder}/states")
                states = pickle.loads(Path(folder, "states").read_bytes())
                assert "gpu" not in repr(states), way
                ours.load(f"{folder}/states")
        assert_replicas(ours.train([2]), alone.train(range(3)))


def check_a_cpu_and_a_gpu_in_one_rank():
    ours = model_of("store", mx.optimizer.Adam(), contexts=[GPU, mx.cpu(1)])
    assert_replicas(ours.train(range(3)), model_of("store", mx.optimizer.Adam(), True).train(range(3)))


def check_lists_of_devices():
    store = mx.kv.create("horovod")
    for key, contexts in enumerate(([GPU, GPU], [mx.cpu(), GPU], [GPU, mx.cpu(), GPU])):
        values = [mx.nd.array(sample(RANK, 99), context) for context in contexts]
        store.pushpull(key, values)
        for value in values:
            np.testing.assert_array_equal(value.asnumpy(), len(contexts) * total(99))


def check_compressed_gradients_are_fused():
    for compression in ({"type": "2bit", "threshold": 0.5}, {"type": "fp16"}):
        nets = [net_and_reference(ctx=context)[0] for context in (GPU, mx.cpu())]
        for net, context in zip(nets, (GPU, mx.cpu())):
            trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9}, "horovod", compression)
            for step in range(4):
                backward(net, batch(step, RANK), context)
                trainer.step(SIZE)
            assert list(hvd.stats()["updates"].values())[-1] == "fused"
        assert_replicas(*map(values_of, nets), tolerance=1e-4)


def check_sync_batch_norm_on_large_images():
    parts = [sample(rank, (4 + rank, 16, 56, 56)) + rank for rank in RANKS]
    layer, whole = hvd.SyncBatchNorm(), np.concatenate(parts).astype(float)
    layer.initialize(ctx=GPU)
    with mx.autograd.record():
        y = layer(mx.nd.array(parts[RANK], GPU))
    expected = (parts[RANK] - whole.mean((0, 2, 3), keepdims=True)) / whole.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(y.asnumpy(), expected, atol=1e-4)


def check_mxnets_cached_memory_can_be_released():
    hvd.barrier()
    mx.nd.zeros(2**29, GPU).wait_to_read()
    mx.nd.waitall()
    before = mx.context.gpu_memory_info(0)[0]
    hvd.barrier()
    for release in cache_releasers:
        release(0)
    assert mx.context.gpu_memory_info(0)[0] > before + 2**30


run_checks(globals())
