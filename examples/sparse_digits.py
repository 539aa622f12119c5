"""Trains an embedding with row_sparse gradients on handwritten digits.

    mpiexec -n 2 python examples/sparse_digits.py

Each pair of a pixel and its shade is a word with a row of its own. Only the rows that a batch uses travel.
"""

import digits
import mxnet as mx
import numpy as np
import replicas
from mxnet import autograd, gluon

import kvstore_hvd as hvd

PIXELS, SHADES = 64, 4


def words(images: np.ndarray) -> mx.nd.NDArray:
    shades = np.round(images.reshape(-1, PIXELS) * (SHADES - 1))
    return mx.nd.array(np.arange(PIXELS) * SHADES + shades)


store = mx.kv.create("horovod")
mx.random.seed(store.rank)
np.random.seed(store.rank)

votes = gluon.nn.Embedding(PIXELS * SHADES, 10, sparse_grad=True)
votes.initialize()
trainer = gluon.Trainer(votes.collect_params(), "adagrad", {"learning_rate": 0.1}, kvstore=store)
loss_function = gluon.loss.SoftmaxCrossEntropyLoss()

(images, labels), (test_images, test_labels) = digits.load()
mine, batch_size = slice(store.rank, None, store.num_workers), 64 // store.num_workers
batches = mx.io.NDArrayIter(words(images[mine]), labels[mine], batch_size, shuffle=True)

for epoch in range(1, 13):
    batches.reset()
    for batch in hvd.even_batches(batches):  # The shares may differ by a batch.
        with autograd.record():
            loss = loss_function(votes(batch.data[0]).sum(axis=1), batch.label[0])
        loss.backward()
        trainer.step(batch_size * store.num_workers)

    if store.rank == 0:
        guesses = votes(words(test_images)).sum(axis=1).asnumpy().argmax(axis=1)
        print(f"epoch {epoch:2}  held-out accuracy {np.mean(guesses == test_labels):.1%}", flush=True)

replicas.compare([votes.weight.data()])
