"""Every way to train behind one interface, each with its counterpart in one process of plain MXNet."""

import contextlib
import logging
import warnings

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

import kvstore_hvd as hvd
from kvstore_hvd.runtime import session
from support.training import BATCH, RANK, SIZE, WORLD, assert_replicas

TRAINERS = ["store", "on the store", "DistributedTrainer", "wrapped", "wrapped and store"]
MODULES = ["Module", "Module on the store", "wrapped Module", "wrapped Module and store"]
LOOPS = ["pushes", "wrapped updater"]
WAYS = TRAINERS + MODULES + LOOPS
WIDTH = 4

# Those with which the ranks together compute what one process does.
EXACT_LAYERS = {
    "dense": lambda: nn.Dense(WIDTH, "tanh", in_units=WIDTH),
    "conv": lambda: _chain(
        nn.HybridLambda(lambda F, x: F.reshape(x, (-1, 1, 2, 2))),
        nn.Conv2D(1, 3, padding=1, in_channels=1, activation="tanh"),
        nn.Flatten(),
    ),
    "layer norm": lambda: nn.LayerNorm(epsilon=0.1, in_channels=WIDTH),
    "batch norm": lambda: nn.BatchNorm(use_global_stats=True, in_channels=WIDTH),
    "embedding": lambda: _Lookup(),
}
LAYERS = {**EXACT_LAYERS, "statistics": lambda: nn.BatchNorm(in_channels=WIDTH)}


def _chain(*blocks):
    chain = nn.HybridSequential()
    chain.add(*blocks)
    return chain


class _Lookup(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, WIDTH)

    def hybrid_forward(self, F, x):
        return x + self.table(F.stop_gradient(F.sum(x > 0, axis=1) % 3))


def rows_of(step, rank, rows=BATCH):
    return np.random.RandomState(1000 * step + rank).normal(size=(rows, WIDTH)).astype(np.float32)


def make_net(layers=("dense",) * 3, seed=0, first_number=0, contexts=None):
    """`first_number` shifts Gluon's numbering, as on a rank that has built another net."""
    with mx.name.NameManager():
        for kind in set(layers):
            for _ in range(first_number):
                LAYERS[kind]()
        net = _chain(*(LAYERS[kind]() for kind in layers))
    net.initialize(ctx=contexts)
    random = np.random.RandomState(seed)
    for name, param in net.collect_params().items():
        low = 0.3 if name.endswith(("gamma", "var")) else -0.7
        param.set_data(mx.nd.array(random.uniform(low, 0.7, param.shape)))
    return net


def model_of(way, optimizer, alone=False, **options):
    """`optimizer` is an object, whose rescale_grad this sets."""
    kind = Gluon if way in TRAINERS else Symbolic if way in MODULES else Loop
    return kind(way, optimizer, alone, **options)


def optimizer(name="sgd", **settings):
    return mx.optimizer.create(name, **{"learning_rate": 0.05, **settings})


def pair(way, name="sgd", settings=None, own=None, **options):
    """This rank's model, whose optimizer has `own` settings too unless it is rank 0's, and the reference."""
    settings = settings or {}
    ours = model_of(way, optimizer(name, **{**settings, **(own if own and RANK else {})}), **options)
    return ours, model_of(way, optimizer(name, **settings), alone=True)


def assert_trains_alike(ours, alone, steps=range(4), **options):
    assert_replicas(ours.train(steps, **options), alone.train(steps, **options), 1e-4)


def warm_up(ours, alone):
    """Steps 0 to 5. The last follows the replica checks, whose new names could evict its vote's plan."""
    for steps in (range(5), [5]):
        assert_trains_alike(ours, alone, steps)
        session.current().finish_pending()
        WORLD.barrier()


class _Model:
    def __init__(self, way, optimizer, alone, **options):
        self.way, self.alone, self.optimizer = way, alone, optimizer
        self.ranks = range(SIZE) if alone else [RANK]
        self.contexts = options.get("contexts") or [mx.current_context()]
        self.net, self.dtype = make_net(**options), "float32"
        self.params = list(self.net.collect_params().values())
        self.wrapped = "wrapped" in way and not alone
        self.averages = self.wrapped or (way == "DistributedTrainer" and not alone)
        self.start()

    def given_optimizer(self):
        return hvd.DistributedOptimizer(self.optimizer) if self.wrapped else self.optimizer

    def train(self, steps, rows=lambda step, rank: BATCH):
        for step in steps:
            self.step(np.concatenate([rows_of(step, rank, rows(step, rank)) for rank in self.ranks]))
        return self.weights()

    def step_as_whole_batch(self, inputs):
        """For the reference, while some ranks have joined."""
        self.step(inputs)

    def backward(self, inputs):
        for context, part in zip(self.contexts, np.array_split(inputs, len(self.contexts))):
            x = mx.nd.array(part, context, self.dtype)
            with mx.autograd.record():
                loss = ((self.net(x) - x) ** 2).sum()
            loss.backward()

    def assign(self, weights):
        for param, values in zip(self.params, weights):
            param.set_data(mx.nd.array(values, dtype=values.dtype))

    def weights(self):
        return [param.list_data()[-1].asnumpy() for param in self.params]


class Gluon(_Model):
    def start(self):
        params = self.net.collect_params()
        if self.way == "DistributedTrainer" and not self.alone:
            self.holder = hvd.DistributedTrainer(params, self.optimizer)
        else:
            store = "horovod" if "store" in self.way and not self.alone else None
            on_store = True if self.way == "on the store" and store else None
            self.holder = mx.gluon.Trainer(
                params, self.given_optimizer(), None, store, update_on_kvstore=on_store
            )

    def step(self, inputs):
        self.backward(inputs)
        self.holder.step(len(inputs) * (1 if self.averages or self.alone else SIZE))

    def step_as_whole_batch(self, inputs):
        self.backward(inputs)
        self.holder.step(BATCH * SIZE)

    def save(self, path):
        self.holder.save_states(path)

    def load(self, path):
        self.holder.load_states(path)
        self.optimizer = self.holder.optimizer


class Symbolic(_Model):
    def start(self):
        data = mx.sym.var("data")
        loss = mx.sym.MakeLoss(mx.sym.sum((self.net(data) - data) ** 2, axis=1))
        self.holder = module = mx.mod.Module(loss, label_names=None, context=self.contexts)
        module.bind([("data", (BATCH * len(self.ranks), WIDTH))])
        values = {param.name: param.list_data()[0] for param in self.params}
        module.init_params(None, values, values, allow_extra=True)
        self.optimizer.rescale_grad = 1 / (BATCH if self.wrapped else BATCH * SIZE)
        store = "horovod" if not self.alone and self.way != "wrapped Module" else None
        with mx.test_utils.environment("MXNET_UPDATE_ON_KVSTORE", str(int("on the store" in self.way))):
            module.init_optimizer(store, self.given_optimizer())

    def step(self, inputs):
        self.holder.forward_backward(mx.io.DataBatch([mx.nd.array(inputs)]))
        self.holder.update()

    def assign(self, weights):
        named = {param.name: mx.nd.array(values) for param, values in zip(self.params, weights)}
        self.holder.set_params(named, named, allow_extra=True)

    def weights(self):
        weights, statistics = self.holder.get_params()
        return [{**weights, **statistics}[param.name].asnumpy() for param in self.params]

    def save(self, path):
        self.holder.save_optimizer_states(path)

    def load(self, path):
        self.holder.load_optimizer_states(path)


class Loop(_Model):
    """The script's own loop over the parameters, which ranks other than 0 go through backwards."""

    def start(self):
        self.optimizer.rescale_grad = 1 / (BATCH if self.wrapped else BATCH * SIZE)
        self.trained = [each for each in enumerate(self.params) if each[1].grad_req != "null"]
        self.pushes = self.way == "pushes" and not self.alone
        if self.pushes:
            self.holder = mx.kv.create("horovod")
            self.holder.init([key for key, _ in self.trained], [param.data() for _, param in self.trained])
            self.holder.set_optimizer(self.optimizer)
        else:
            self.holder = mx.optimizer.get_updater(self.given_optimizer())

    def step(self, inputs):
        self.backward(inputs)
        for key, param in self.trained[:: 1 if self.alone or RANK == 0 else -1]:
            if self.pushes:
                self.holder.pushpull(key, param.grad(), out=param.data())
            else:
                self.holder(key, param.grad(), param.data())

    def save(self, path):
        self.holder.save_optimizer_states(path, dump_optimizer=True)

    def load(self, path):
        self.holder.load_optimizer_states(path)


@contextlib.contextmanager
def warnings_of_the_job():
    """Gives a list, which afterwards holds what the package has logged on any rank."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("kvstore_hvd")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield lines
    finally:
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()  # the replica check reports when its turn comes
        hvd.barrier()
        logger.removeHandler(handler)
    lines[:] = [line for each in WORLD.allgather(lines) for line in each]
