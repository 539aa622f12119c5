"""Drives `EagerReplica` with PyTorch's tensors, as Paddle's DataParallel does with its own.

Paddle's GPU build is not at hand where the GPU tests run, and DDP gives an independent result.
"""

import functools
import types

import torch

import kvstore_hvd as hvd
from kvstore_hvd.collectives import dlpack
from kvstore_hvd.training.arrays import DENSE
from kvstore_hvd.training.eager.replica import EagerReplica
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Role, Table


def _name_of(dtype):
    return str(dtype).rpartition(".")[2]


_ARRAYS = types.SimpleNamespace(
    error=hvd.CollectiveError,
    describe=lambda tensor: (DENSE, dlpack.device_of(tensor), id(tensor)),
    layout_of=lambda tensor: (tuple(tensor.shape), _name_of(tensor.dtype)),
    is_float=torch.is_floating_point,
    copy_into=lambda source, target: source is target or target.detach().copy_(source),
)


class _Gradients:
    def __init__(self, weights):
        self._weights = weights

    def is_frozen(self, parameter):
        return parameter not in self._weights or not self._weights[parameter].requires_grad

    def form_of(self, parameter):
        weight = self._weights.get(parameter)
        return None if weight is None or weight.grad is None else _name_of(weight.grad.dtype)

    def read(self, parameter, form):
        weight = self._weights[parameter]
        return (torch.zeros_like(weight) if weight.grad is None else weight.grad).contiguous()

    def as_they_are(self, parameters, form):
        own = [self._weights[each].grad for each in parameters]
        return own if all(each is not None and each.is_contiguous() for each in own) else None

    def layout(self, dense):
        return [each.shape for each in dense], dense[-1].dtype, dense[-1].device

    def allocate(self, layout):
        shapes, dtype, device = layout
        return [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]

    def addresses(self, dense):
        return [each.data_ptr() for each in dense]

    def sizes(self, dense):
        return [each.nbytes for each in dense]

    def replace(self, gradients):
        for parameter, average in gradients.items():
            self._weights[parameter].grad = average


class TorchReplica:
    """Call the module as usual, and `backward(loss)` in place of `loss.backward()`."""

    def __init__(self, module, bucket_bytes=None):
        ranks, weights = hvd.global_process_set.communicator, {}
        for name, weight in module.named_parameters():
            gradients = functools.partial(lambda w: None if w.grad is None else [w.grad], weight)
            weights[Parameter(name, [weight].copy, gradients)] = weight
        buffers = [
            Parameter(name, [each].copy, role=Role.STATISTIC if each.is_floating_point() else Role.WEIGHT)
            for name, each in module.named_buffers()
        ]
        exchange = Exchange("TorchReplica", ranks, _ARRAYS, prescale=1 / ranks.size)
        table = Table([*weights, *buffers])
        self.replica = EagerReplica(exchange, table, weights, _Gradients(weights), None, bucket_bytes)
        for parameter, weight in weights.items():
            weight.register_post_accumulate_grad_hook(
                lambda _, parameter=parameter: self.replica.sums.written(parameter, True)
            )

    def backward(self, loss):
        self.replica.before_pass()
        loss.backward()
        self.replica.close()
        self.replica.finish(may_be_unused=False, may_overwrite=True)
