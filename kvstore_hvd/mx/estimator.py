"""Training loops that were written for one process: Gluon's Estimator and its handlers, and GluonTS's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from mxnet.gluon.contrib import estimator as handlers

from kvstore_hvd.collectives.communicator import Communicator
from kvstore_hvd.mx import compat
from kvstore_hvd.mx.compat import attached, patch
from kvstore_hvd.mx.distributed_optimizer import averages_by_itself
from kvstore_hvd.mx.metrics import Unmergeable, merged_result
from kvstore_hvd.training import store_names

Method = Callable[..., Any]
_IN = "gluon.contrib.estimator"


@patch(f"{_IN}.GradientUpdateHandler.batch_end")
def _step(original: Method, handler: Any, estimator: Any, *args: Any, **kwargs: Any) -> Any:
    """It passes this rank's batch size. On a server's name that stays, as the rate is set for it."""
    adapter = attached(estimator.trainer)
    store = adapter and not averages_by_itself(adapter.trainer.optimizer) and adapter.store
    if store and store.type == store_names.OWN and not store.averages:
        trainer, ranks = estimator.trainer, store.num_workers
        estimator = SimpleNamespace(trainer=SimpleNamespace(step=lambda own: trainer.step(own * ranks)))
    return original(handler, estimator, *args, **kwargs)


class _StopTogether(handlers.EpochEnd):
    """For early stopping that only some ranks were given."""

    priority = np.inf

    def __init__(self, ranks: Communicator, stoppers: list[Any]) -> None:
        self._ranks, self._stoppers = ranks, stoppers

    def epoch_end(self, *_: Any, **__: Any) -> bool:
        own = any(each.stop_training for each in self._stoppers)
        return bool(self._ranks.poll("Estimator's early stopping", None, own).wait().total)


@patch(f"{_IN}.Estimator.fit", when=lambda estimator: attached(estimator.trainer))
def _fit(original: Method, estimator: Any, *args: Any, **kwargs: Any) -> None:
    """Handlers that all ranks have go by all ranks' samples. Others cannot ask, and go by their own."""
    call = inspect.signature(original).bind(estimator, *args, **kwargs)
    given = call.arguments.get("event_handlers") or []
    given = given if isinstance(given, list) else [given]
    stoppers = [each for each in given if isinstance(each, handlers.EarlyStoppingHandler)]
    savers = [each for each in given if isinstance(each, handlers.CheckpointHandler) and each.save_best]
    ranks = attached(estimator.trainer).replica.exchange.communicator.internal
    note = len(stoppers), [(str(each.epoch_period), str(each.batch_period)) for each in savers]
    tally = ranks.poll("Estimator's handlers", note).wait()
    stoppers_match, savers_match = (len(tally.on(itemgetter(part))) == 1 for part in range(2))
    if not stoppers_match:
        call.arguments["event_handlers"] = [*given, _StopTogether(ranks, stoppers)]
    shared = stoppers * stoppers_match + savers * savers_match
    for handler in shared:
        compat.attach(handler, ranks)
    try:
        original(*call.args, **call.kwargs)
    finally:
        for handler in shared:
            compat.attach(handler, None)


@patch(f"{_IN}.EarlyStoppingHandler.epoch_end", when=attached)
@patch(f"{_IN}.CheckpointHandler._save_checkpoint", when=attached)
def _by_all_ranks(original: Method, handler: Any, *args: Any, **kwargs: Any) -> Any:
    metric, ranks = handler.monitor, attached(handler)
    try:
        result = merged_result(metric, ranks)
    except Unmergeable:
        name, own = metric.get()
        result = name, ranks.poll("Estimator's monitor", None, own).wait().mean
    handler.monitor = SimpleNamespace(get=lambda: result)
    try:
        return original(handler, *args, **kwargs)
    finally:
        handler.monitor = metric


@patch(f"{_IN}.CheckpointHandler.__init__")
def _make_folder(original: Method, handler: Any, model_dir: str, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(FileExistsError):
        os.makedirs(model_dir)
    original(handler, model_dir, *args, **kwargs)


@patch(f"{_IN}.CheckpointHandler._save_params_and_trainer")
def _save_and_prune(original: Method, handler: Any, estimator: Any, file_prefix: str) -> None:
    try:
        original(handler, estimator, file_prefix)
    except FileNotFoundError as error:
        # Of an old checkpoint: another rank is ahead with removing it, and will finish that.
        if not attached(estimator.trainer) or os.path.basename(error.filename).startswith(f"{file_prefix}."):
            raise


@functools.cache
def _share_losses(loop: Any) -> None:
    own_loss = loop.loss_value

    def loss_value(metric: Any) -> float:
        is_for_progress_bar = sys._getframe(1).f_code.co_name == compat.GLUONTS_BATCH_LOOP
        return own_loss(metric) if is_for_progress_bar else merged_result(metric)[1]

    loop.loss_value = loss_value


def adapt_gluonts() -> None:
    """It lowers the rate, reloads, stops and picks the best epoch by its loss, so all ranks need the same."""
    if loop := sys.modules.get(compat.GLUONTS_TRAINER):
        _share_losses(loop)
