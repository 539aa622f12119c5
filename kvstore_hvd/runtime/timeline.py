"""The timeline: a trace in the Trace Event format, with a track for each tensor and a row for each rank."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from kvstore_hvd._native import Transfer
from kvstore_hvd.backends.base import Phase
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.names import describe_name
from kvstore_hvd.log import logger
from kvstore_hvd.runtime.mail import Mail

_ENDING_SECONDS = 0.05
_ANSWER_SECONDS = 10.0
_CYCLES_TRACK = 0
_WAITS = ('"wait for data"', '"wait for ranks"')


class _Record(NamedTuple):
    """One run of a batch on this rank."""

    batch: Batch
    uses: list[tuple[int, float, float]]
    ring: int
    agreed_at: float
    done_at: float
    phases: Sequence[Phase]


class _TraceFile:
    """A JSON array that is whole after every append, so that a crash leaves it readable."""

    _END = b"\n]\n"

    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._length = 0
        self.append(f'[\n{{"ph":"M","name":"process_name","pid":{_CYCLES_TRACK},"args":{{"name":"cycles"}}}}')

    def append(self, text: str) -> None:
        data = text.encode(errors="replace")
        try:
            if os.pwrite(self._file.fileno(), data + self._END, self._length) < len(data + self._END):
                raise OSError("there is no room for more")
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._length + len(self._END))
                os.pwrite(self._file.fileno(), self._END, self._length)
            self.close()
            raise
        self._length += len(data)

    def close(self) -> None:
        self._file.close()


class Timeline:
    """Every rank words its own events, away from the coordinator thread. Rank 0 only writes them."""

    def __init__(self, mail: Mail, wall_clock_origin: float) -> None:
        self.recording = self.marks_cycles = False
        self.on_switch: list[Callable[[], None]] = []
        self._mail = mail
        self._origin = wall_clock_origin - time.time() + time.monotonic()
        self._records: deque[_Record] = deque()
        self._followed: deque[tuple[Transfer, _Record]] = deque()
        self._cycles: deque[float] = deque()
        self._file: _TraceFile | None = None
        self._file_lock = threading.Lock()
        self._track_ends: dict[int, int] = {}
        mail.handlers["timeline switch"] = lambda _, switches: self.switch(*switches)
        mail.handlers["timeline events"] = self._write

    def open(self, path: str) -> None:
        """On rank 0."""
        self._file = _TraceFile(path)

    def start(self, path: str, mark_cycles: bool) -> None:
        """Rank 0 acts for all ranks."""
        if self._mail.rank == 0:
            self.stop()
            self.open(path)
            self._mail.ask_all("timeline switch", (True, mark_cycles), _ANSWER_SECONDS)

    def stop(self) -> None:
        if self._mail.rank == 0 and self.recording:
            self._mail.ask_all("timeline switch", (False, False), _ANSWER_SECONDS)
            self.close()

    def close(self) -> None:
        with self._file_lock:
            if self._file:
                self._file.close()
            self._file = None

    def switch(self, recording: bool, mark_cycles: bool) -> None:
        # A script gets its results a moment before their transfer ends.
        if not all(transfer.times() for transfer, _ in self._followed.copy()):
            time.sleep(_ENDING_SECONDS)
        self.flush()
        self._track_ends = {}
        self.recording, self.marks_cycles = recording, mark_cycles
        for observer in self.on_switch:
            observer()

    def mark_cycle(self) -> None:
        if self._mail.rank == 0:
            self._cycles.append(time.monotonic())

    def reporter(
        self, batch: Batch, transfer: Transfer, agreed_at: float
    ) -> Callable[[Sequence[Phase]], None]:
        uses = transfer.uses()
        return lambda phases: self._records.append(
            _Record(batch, uses, 0, agreed_at, time.monotonic(), phases)
        )

    def follow(self, batch: Batch, transfer: Transfer, agreed_at: float) -> None:
        """For a transfer that runs without Python, and so reports to nobody."""
        transfer.time_phases()
        self._followed.append((transfer, _Record(batch, transfer.uses(), 0, agreed_at, 0.0, ())))

    def flush(self) -> None:
        with self._mail.lock:
            for _ in range(len(self._followed)):
                transfer, record = self._followed.popleft()
                if times := transfer.times():
                    phases = list(zip(("pack", "reduce", "unpack"), times[1:]))
                    self._records.append(
                        record._replace(ring=transfer.ring(), done_at=times[0], phases=phases)
                    )
                else:
                    self._followed.append((transfer, record))
            events = [self._word(self._records.popleft()) for _ in range(len(self._records))]
            for _ in range(len(self._cycles)):
                at = self._microseconds(self._cycles.popleft())
                events.append(
                    f',\n{{"ph":"i","s":"g","name":"cycle","pid":{_CYCLES_TRACK},"tid":0,"ts":{at}}}'
                )
            if events:
                self._mail.send(0, "timeline events", "".join(events))

    def _word(self, record: _Record) -> str:
        batch, rank, micros = record.batch, self._mail.rank, self._microseconds
        arguments = (
            f',"args":{{"ring":{record.ring},"operation":"{batch.operation.kind}",'
            f'"batch tensors":{len(batch.entries)},"batch bytes":{batch.nbytes}}}'
        )
        labels = ['"queue"', *(f'"{phase}"{arguments}' for phase, _ in record.phases)]
        # Streaming interleaves the phases, so their sums are laid end to end.
        durations = [seconds for _, seconds in record.phases]
        start = max(record.done_at - sum(durations), record.agreed_at)
        marks = [micros(at) for at in (record.agreed_at, *accumulate(durations, initial=start))]
        agreed, shared = marks[0], _spans(labels, marks)
        lines = []
        for entry, (_, submitted_at, ready_at) in zip(batch.entries, record.uses):
            track, title = _track(entry.name, entry.operation.label)
            head = f',\n{{"pid":{track},"tid":{rank + 1},'  # Perfetto takes 0 for "none"
            if track not in self._track_ends:
                lines.append(f'{head}"ph":"M","name":"process_name","args":{{"name":{title}}}}}')
                lines.append(f'{head}"ph":"M","name":"thread_name","args":{{"name":"rank {rank}"}}}}')
            # Viewers drop spans that overlap, so a use is shown from where the one before it ends.
            free = self._track_ends.get(track, 0)
            self._track_ends[track] = max(free, marks[-1])
            waits = [max(micros(submitted_at), free), max(micros(ready_at), free), max(agreed, free)]
            rest = shared if free <= agreed else _spans(labels, [max(mark, free) for mark in marks])
            lines.append(head + f"}}{head}".join(_spans(_WAITS, waits) + rest) + "}")
        return "".join(lines)

    def _microseconds(self, at: float) -> int:
        # Whole ones, or spans would overlap by rounding errors.
        return int((at - self._origin) * 1e6)

    def _write(self, _sender: int, text: str) -> None:
        with self._file_lock:
            try:
                if self._file:
                    self._file.append(text)
            except OSError as error:
                logger.warning("The timeline ends here, as it cannot be written (%s).", error)
                self._file = None


def _spans(labels: Sequence[str], marks: Sequence[int]) -> list[str]:
    """Spans that follow each other, from mark to mark."""
    return [
        f'"ph":"X","ts":{start},"dur":{end - start},"name":{label}'
        for label, start, end in zip(labels, marks, marks[1:])
    ]


@lru_cache(maxsize=32768)
def _track(name: bytes, label: str) -> tuple[int, str]:
    """A number that all ranks find alike, and the title as JSON."""
    return zlib.crc32(name) % (2**31 - 1) + 1, json.dumps(describe_name(name, label), ensure_ascii=False)
