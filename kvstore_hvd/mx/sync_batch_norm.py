"""BatchNorm over the joined batch of all ranks."""

from __future__ import annotations

import itertools
from typing import Any

import mxnet as mx

from kvstore_hvd import _native
from kvstore_hvd.backends.nccl import loading
from kvstore_hvd.backends.nccl.batch_norm import make_workspace
from kvstore_hvd.control.operation import DType
from kvstore_hvd.mx import compat

_OPERATOR = "kvstore_hvd_sync_batch_norm"
_GPU = "gpu"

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
    if isinstance(array, mx.nd.NDArray) and (array.ndim < 3 or array.context.device_type == _GPU):
        return array
    return F.slice_axis(array, axis=0, begin=0, end=None)


def _prepare_context(context: str) -> None:
    """Importing CuPy starts a subprocess. Where that forks, MXNet joins the thread that runs the passes."""
    if context.startswith(_GPU):
        loading.cuda_available()  # the pass reports a failure


def _workspace_or_error(device: int, dtype: int, channels: int) -> bytes | str:
    try:
        return make_workspace(loading.load_cuda(), device, DType(dtype), channels)
    except Exception as error:
        return str(error) or repr(error)


def register_operator() -> None:
    compat.register_operator(_OPERATOR, _native.batch_norm_operator(_workspace_or_error, _prepare_context))
