"""The coordinator's loop. It starts no thread and no MPI, so it also runs on ranks that are simulated."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from kvstore_hvd._native import Cycle, Queue, Replays
from kvstore_hvd.control.batch import Batch, Failure
from kvstore_hvd.control.controller import Controller
from kvstore_hvd.control.messages import Decision, Report
from kvstore_hvd.control.names import final_space_of
from kvstore_hvd.log import logger


class RoundLoop:
    def __init__(
        self,
        controller: Controller,
        queue: Queue,
        cycle: Cycle,
        replays: Replays,
        *,
        negotiate: Callable[[Report, Callable[[Report], Decision]], Decision],
        execute: Callable[[list[Batch]], None],
        before_round: Callable[[], None],
        on_failed_space: Callable[[bytes, Failure], None],
        warn: Callable[[str], None] = logger.warning,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`execute` gets the agreed batches.

        `before_round` is called before the result of a round is followed, unless the round was replayed.
        `on_failed_space` is called on the members of a name space before any operation ends with its failure.
        """
        self.leaving = False
        self.failed_spaces = controller.failed_spaces
        self._controller, self.queue, self._cycle = controller, queue, cycle
        self._replays = replays
        self._negotiate, self._execute, self._before_round = negotiate, execute, before_round
        self._warn, self._clock = warn, clock
        self._on_failed_space = on_failed_space
        self._failing: deque[tuple[bytes, str]] = deque()  # for the controller, which only this thread calls
        self._is_summoned = False
        self._apply_batching()
        replays.reset(controller.tuning.fusion_threshold)

    def fail_space(self, space: bytes, message: str) -> None:
        """Any thread may call. No use that is submitted afterwards is offered in a round."""
        self._failing.append((space, message))
        self.queue.wake()

    def summon(self) -> None:
        """Hold a round although this rank may be idle. Any thread may call."""
        self._is_summoned = True
        self.queue.wake()

    def holds_up_failure(self) -> bool:
        """Whether a failure is yet to be spread, or to end a ready use. Any thread may call.

        The loop can do neither while it sits in a round, which an idle rank attends only when summoned.
        """
        if self._failing or self._controller.proposes_failure:
            return True
        return bool(self.failed_spaces) and any(
            ready and final_space_of(name) in self.failed_spaces
            for name, _, ready, *_ in self.queue.outstanding()
        )

    def run(self) -> None:
        while not self._controller.stopped:
            if (agreed := self.hold_round()) is not None:
                self.follow(agreed)

    def hold_round(self) -> bytes | None:
        """Wait for a reason to hold a round, and give its result, or None if there was no reason."""
        controller, cycle = self._controller, self._cycle
        if self.leaving:
            self._replays.enable(False)
            controller.leave(name for name, *_ in self.queue.outstanding())
        is_due = controller.has_news or self._is_summoned
        if not is_due and (patience := controller.patience(self._clock())):
            agreed = cycle.advance(
                controller.header(), controller.standing, patience, controller.must_attend_rounds
            )
            if agreed is not None:
                return agreed
        controller.submit(self.queue.misses(), self._clock())
        while self._failing:
            controller.fail(*self._failing.popleft())
        if refusals := controller.refusals():
            self._execute(refusals)
            return None  # the next uses of their names, and what their callbacks did, come before any round
        if not (controller.has_news or self._is_summoned):
            return None
        self._is_summoned = False
        return cycle.round(controller.header(), controller.standing)

    def follow(self, agreed: bytes) -> None:
        """Run what a round agreed, and negotiate if any rank has news."""
        controller = self._controller
        self._before_round()
        if last_uses := self._replays.take_last_uses():
            controller.on_replayed(last_uses)
        runs, has_news = controller.on_round(agreed)
        self._execute(runs)
        if not has_news:
            return
        self._cycle.flush()
        decision = self._negotiate(controller.report(), controller.decide)
        if decision.warning and controller.rank == 0:
            self._warn(decision.warning)
        evictions = controller.evictions
        runs = controller.apply(decision)
        if decision.tuning or controller.evictions != evictions:
            self._replays.reset(controller.tuning.fusion_threshold)
        for space in decision.failed_spaces:
            if failure := controller.failed_spaces.get(space):
                self._on_failed_space(space, failure)
        if decision.tuning:
            self._apply_batching()
        self._execute(runs)

    def _apply_batching(self) -> None:
        tuning = self._controller.tuning
        self.queue.set_batching(tuning.cycle_time_ms / 1000, tuning.fusion_threshold)
