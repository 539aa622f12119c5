"""Makes Paddle's DistributedBatchSampler give each rank its share. It knows only Paddle's own launcher."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class Ranks(NamedTuple):
    rank: int
    world_size: int


def job_ranks() -> Ranks:
    from kvstore_hvd.runtime import session

    runtime = session.runtime or session.start()
    return Ranks(runtime.rank, runtime.size)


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


def _is_one_of_several() -> bool:
    from kvstore_hvd.runtime.launchers import launched

    return launched(os.environ).size > 1
