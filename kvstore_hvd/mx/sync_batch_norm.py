"""BatchNorm over the joined batch of all ranks."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd.collectives.communicator import encode
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.control.operation import Kind, Operation
from kvstore_hvd.runtime import session

_OPERATOR = "kvstore_hvd_sync_batch_norm"
_SUM = encode(Operation(Kind.ALLREDUCE))
# A layer may be called several times before one backward pass, whose order is up to the engine.
_CALL_NUMBERS = 16

_layer_numbers = itertools.count()


class SyncBatchNorm(mx.gluon.nn.BatchNorm):
    """Takes BatchNorm's arguments. All ranks make their layers in the same order, and train together.

    Inference uses the running statistics, so one rank can run it alone.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(mx.gluon.nn.BatchNorm, "hybrid_forward"):
            raise NotImplementedError("SyncBatchNorm needs MXNet 1.9. On MXNet 2, use BatchNorm.")
        super().__init__(*args, **kwargs)
        self._layer_name = str(next(_layer_numbers))
        self._copies = 0
        if _wait_for_layers not in session.settlers:
            session.settlers.append(_wait_for_layers)

    def __getstate__(self) -> dict[str, Any]:
        # A copy may train beside this layer, so its exchanges need names of their own.
        self._copies += 1
        return {**vars(self), "_layer_name": f"{self._layer_name}.{self._copies}", "_copies": 0}

    def _alias(self) -> str:
        return "batchnorm"  # so that checkpoints move between the two

    def hybrid_forward(
        self, F: Any, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any
    ) -> Any:
        options = self._kwargs
        if options["use_global_stats"]:
            return super().hybrid_forward(F, x, gamma, beta, running_mean, running_var)
        if len(self.gamma.list_ctx()) > 1:
            raise ValueError("SyncBatchNorm takes one context in each process. Start a rank for each device.")
        settings = {name: options[name] for name in ("axis", "eps", "momentum", "fix_gamma")}
        numpy_mode = mx.util.is_np_array()
        data, *params = [
            each.as_nd_ndarray() if numpy_mode else each
            for each in (x, gamma, beta, running_mean, running_var)
        ]
        y = F.Custom(
            _plain(F, data), *params, name="fwd", op_type=_OPERATOR, layer=self._layer_name, **settings
        )
        y = _plain(F, y)
        return y.as_np_ndarray() if numpy_mode else y


def _plain(F: Any, array: Any) -> Any:
    """A row-major copy, with a row-major gradient.

    A custom operator reads garbage from oneDNN's blocked layout, which convolutions make. An operator
    that can work in place would keep that layout in a hybridized net.
    """
    return F.slice_axis(array, axis=0, begin=0, end=None)


def _wait_for_layers() -> None:
    """The operator submits its exchanges only when the engine runs it."""
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()


@mx.operator.register(_OPERATOR)
class _Properties(mx.operator.CustomOpProp):
    def __init__(self, layer: str, axis: str, eps: str, momentum: str, fix_gamma: str) -> None:
        super().__init__(need_top_grad=True)
        self.layer, self.axis, self.eps, self.momentum = layer, int(axis), float(eps), float(momentum)
        self.fix_gamma = fix_gamma == "True"

    def list_arguments(self) -> list[str]:
        return ["data", "gamma", "beta"]

    def list_auxiliary_states(self) -> list[str]:
        return ["moving_mean", "moving_var"]

    def infer_shape(self, in_shape: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        channels = [in_shape[0][self.axis]]
        return [in_shape[0], channels, channels], [in_shape[0]], [channels, channels]

    def infer_type(self, in_type: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        wide = np.float32 if in_type[0] is np.float16 else in_type[0]
        return [in_type[0], wide, wide], [in_type[0]], [wide, wide]

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]:
        return [*out_grad, *in_data]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> _Operator:
        return _Operator(self, len(in_shapes[0]))


class _Operator(mx.operator.CustomOp):
    """It only pushes engine ops, so it holds no thread while it waits for the other ranks."""

    def __init__(self, properties: _Properties, ndim: int) -> None:
        self._properties = properties
        self._axis = properties.axis % ndim
        self._per_channel = tuple(-1 if axis == self._axis else 1 for axis in range(ndim))

    def _channel_sums(self, values: Any) -> Any:
        return mx.nd.sum(values, axis=self._axis, exclude=True)

    def _spread(self, per_channel: Any, like: Any) -> Any:
        return per_channel.astype(like.dtype).as_in_context(like.context).reshape(self._per_channel)

    def _sum_over_ranks(self, stage: str, *rows: Any) -> Any:
        # On the CPU and on a communicator of their own, these never wait for an NCCL batch.
        table = mx.nd.stack(*rows).as_in_context(mx.cpu())
        key = f"SyncBatchNorm layer {self._properties.layer} ({stage} pass, call {self._call})"
        global_process_set.communicator.express.push(key, _SUM, 0, table, table)
        return table

    def forward(
        self, is_train: bool, req: list[str], in_data: list[Any], out_data: list[Any], aux: list[Any]
    ) -> None:
        data, gamma, beta = in_data
        with mx.autograd.pause():
            x = data.astype(gamma.dtype, copy=False)
            mean, variance = self._batch_statistics(x, aux) if is_train else aux
            self._trained = is_train
            self._mean = self._spread(mean, x)
            self._inverse_std = self._spread(mx.nd.rsqrt(variance + self._properties.eps), x)
            y = (x - self._mean) * self._gain(gamma) + self._spread(beta, x)
            self.assign(out_data[0], req[0], y.astype(data.dtype, copy=False))

    def _gain(self, gamma: Any) -> Any:
        return (
            self._inverse_std
            if self._properties.fix_gamma
            else self._inverse_std * self._spread(gamma, gamma)
        )

    def _batch_statistics(self, x: Any, running: list[Any]) -> tuple[Any, Any]:
        # The running statistics are written by each call, so the engine runs a layer's calls in order.
        calls = global_process_set.communicator.next_number((_OPERATOR, self._properties.layer))
        self._call = calls % _CALL_NUMBERS
        count = x.size // x.shape[self._axis]
        own_mean = self._channel_sums(x) / count
        # Centred here and combined in float64, as a mean of squares in float32 can cancel to nothing.
        spread = self._channel_sums(mx.nd.square(x - self._spread(own_mean, x))).astype("float64")
        own_mean = own_mean.astype("float64")
        sums = self._sum_over_ranks(
            "forward",
            mx.nd.ones_like(own_mean) * count,
            own_mean * count,
            spread + mx.nd.square(own_mean) * count,
        )
        self._count, mean = sums[0], sums[1] / sums[0]
        variance = mx.nd.relu(sums[2] / sums[0] - mx.nd.square(mean))
        momentum = self._properties.momentum
        for kept, latest in zip(running, (mean, variance)):
            kept[:] = kept * momentum + latest.astype(kept.dtype).as_in_context(kept.context) * (1 - momentum)
        return mean, variance

    def backward(
        self,
        req: list[str],
        out_grad: list[Any],
        in_data: list[Any],
        out_data: list[Any],
        in_grad: list[Any],
        aux: list[Any],
    ) -> None:
        data, gamma, _ = in_data
        with mx.autograd.pause():
            dy = out_grad[0].astype(gamma.dtype, copy=False)
            normalised = (data.astype(gamma.dtype, copy=False) - self._mean) * self._inverse_std
            # These stay this rank's own: the trainer sums them like any other gradient.
            beta_grad, gamma_grad = self._channel_sums(dy), self._channel_sums(dy * normalised)
            if self._trained:
                sums = self._sum_over_ranks(
                    "backward", beta_grad.astype("float64"), gamma_grad.astype("float64")
                )
                dy = (
                    dy
                    - self._spread(sums[0] / self._count, dy)
                    - normalised * self._spread(sums[1] / self._count, dy)
                )
            self.assign(in_grad[0], req[0], (dy * self._gain(gamma)).astype(data.dtype, copy=False))
            self.assign(in_grad[1], req[1], gamma_grad * (not self._properties.fix_gamma))
            self.assign(in_grad[2], req[2], beta_grad)
