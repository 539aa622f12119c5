"""Makes Paddle's DistributedBatchSampler give each rank its share. It knows only Paddle's own launcher."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType

    from kvstore_hvd.runtime.runtime import Runtime


class Ranks(NamedTuple):
    rank: int
    world_size: int


_latest: list[Ranks] = []


def remember_ranks(runtime: Runtime | None) -> None:
    if runtime:
        _latest[:] = [Ranks(runtime.rank, runtime.size)]


def job_ranks() -> Ranks:
    """After a shutdown it starts no new job, for which a rank that asks alone would wait."""
    from kvstore_hvd.runtime import session

    if session.runtime or not _latest:
        remember_ranks(session.runtime or session.start())
    return _latest[0]


def watch(spec: ModuleSpec | None) -> ModuleSpec | None:
    """For the spec of `paddle.io`. Its loader serves no other module."""
    if spec and spec.loader:
        run = spec.loader.exec_module

        def run_and_patch(module: Any) -> None:
            run(module)
            share_the_data(module)

        spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
    return spec


@functools.cache
def share_the_data(paddle_io: Any) -> None:
    original = paddle_io.DistributedBatchSampler.__init__

    @functools.wraps(original)
    def __init__(
        self: Any,
        dataset: Any,
        batch_size: int,
        num_replicas: Any = None,
        rank: Any = None,
        *more: Any,
        **named: Any,
    ) -> None:
        if None in (num_replicas, rank) and int(os.environ.get("PADDLE_TRAINERS_NUM", 1)) == 1:
            if _trains_with_us():
                job = job_ranks()
                if job.world_size > 1 and _model_needs_all_data(sys._getframe(1)):
                    job = Ranks(0, 1)
                num_replicas = job.world_size if num_replicas is None else num_replicas
                rank = job.rank if rank is None and num_replicas != 1 else rank
            elif num_replicas is None and _is_one_of_several():
                warnings.warn(
                    "This DistributedBatchSampler gives every rank all the data. To give each its share, "
                    "import kvstore_hvd.paddle or call kvstore_hvd.init() before making it.",
                    stacklevel=2,
                )
        original(self, dataset, batch_size, num_replicas, rank, *more, **named)

    paddle_io.DistributedBatchSampler.__init__ = __init__


def _trains_with_us() -> bool:
    """Otherwise the processes may be separate experiments, which need all the data."""
    session = sys.modules.get("kvstore_hvd.runtime.session")
    return "kvstore_hvd.paddle" in sys.modules or bool(session and session.runtime)


def _model_needs_all_data(caller: FrameType) -> bool:
    """paddle.Model makes samplers of its own, and combines nothing that the ranks get from them."""
    if caller.f_globals.get("__name__") != "paddle.hapi.model":
        return False
    if caller.f_code.co_name != "fit" or "train_loader" in caller.f_locals:  # it evaluates or predicts
        return True
    layers = caller.f_locals["self"].network.sublayers(include_self=True)
    if any(isinstance(each, sys.modules["paddle"].DataParallel) for each in layers):
        return False
    warnings.warn(
        "Each rank fits a model of its own to all the data. To train one together, give paddle.Model a "
        "kvstore_hvd.paddle.DataParallel(network).",
        stacklevel=4,
    )
    return True


def _is_one_of_several() -> bool:
    from kvstore_hvd.runtime.launchers import launched

    return launched(os.environ).size > 1
