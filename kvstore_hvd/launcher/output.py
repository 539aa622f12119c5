"""Tags the job's output by rank, adds the time and copies it to files, alike under every MPI.

mpiexec tags each write, not each line, so under `python -u` its lines are mosaics of several ranks' words.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import IO

from kvstore_hvd.launcher.inputs import LaunchError

# Open MPI's tag, which we ask MPICH to imitate. Open MPI 5 adds a space.
HYDRA_PATTERN = "[1,%r]<stdout>:"
_TAG = rb"\[\d+,(\d+)\]<std(?:out|err)>:"

_MPIEXEC = -1  # the "rank" of what mpiexec says itself


def rank_directories(directory: str, ranks: int, append: bool = False) -> list[Path]:
    """Make directory/rank.N for each rank. Equal widths make them sort by rank."""
    paths = [Path(directory, f"rank.{rank:0{len(str(ranks - 1))}}") for rank in range(ranks)]
    try:
        for path in paths:
            path.mkdir(parents=True, exist_ok=True)
            for stream in ("stdout", "stderr"):
                (path / stream).open("ab" if append else "wb").close()
    except OSError as error:
        raise LaunchError(
            f"--output-filename: cannot write {error.filename}: {error.strerror}; name another directory"
        ) from None
    return paths


class Relay:
    """Carries one stream, "stdout" or "stderr", from mpiexec to the terminal."""

    def __init__(
        self, stream: str, terminal: IO[bytes], directories: list[Path], timestamps: bool, spaced_tags: bool
    ) -> None:
        self._stream = stream
        self._terminal = terminal
        self._directories = directories
        self._timestamps = timestamps
        self._tag = re.compile(_TAG + b" " * spaced_tags)
        self.sift: Callable[[bytes], bytes] = lambda text: text  # takes out what is not for the terminal
        self._rest = b""
        self._speaker = _MPIEXEC
        self._unfinished: dict[int, bytes] = {}
        self._open_on_terminal: int | None = None
        self._open_in_file: set[int] = set()

    def feed(self, chunk: bytes) -> None:
        """Show each line that is now whole."""
        # Cutting at newlines never cuts a tag in two.
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._take(line + b"\n")
            self._write(self._speaker, self._unfinished.pop(self._speaker))
            self._speaker = _MPIEXEC

    def flush(self) -> None:
        """Show the lines that have not ended, such as prompts and progress bars."""
        self._take(self._rest)
        self._rest = b""
        for rank in list(self._unfinished):
            self._write(rank, self._unfinished.pop(rank))

    def _take(self, line: bytes) -> None:
        first, *tagged = self._tag.split(line)
        for rank, text in [(self._speaker, first), *zip(map(int, tagged[::2]), tagged[1::2])]:
            self._speaker = rank
            if text:
                self._unfinished[rank] = self._unfinished.get(rank, b"") + text

    def _write(self, rank: int, text: bytes) -> None:
        if not (text := self.sift(text)):
            return
        stamp = datetime.now().isoformat(" ", "milliseconds").encode() + b" " if self._timestamps else b""
        head = b""
        if self._open_on_terminal != rank:
            tag = b"" if rank == _MPIEXEC else f"[1,{rank}]<{self._stream}>:".encode()
            head = (b"" if self._open_on_terminal is None else b"\n") + stamp + tag
        self._open_on_terminal = None if text.endswith(b"\n") else rank
        # A closed terminal is no reason to end the training.
        with contextlib.suppress(OSError):
            self._terminal.write(head + text)
            self._terminal.flush()
        if 0 <= rank < len(self._directories):
            self._save(rank, text if rank in self._open_in_file else stamp + text)

    def _save(self, rank: int, text: bytes) -> None:
        if text.endswith(b"\n"):
            self._open_in_file.discard(rank)
        else:
            self._open_in_file.add(rank)
        try:
            # Opened each time, since a large job has more ranks than we may have open files.
            with (self._directories[rank] / self._stream).open("ab") as file:
                file.write(text)
        except OSError as error:
            self._directories = []
            with contextlib.suppress(OSError):
                print(f"hvdrun: no longer saving {self._stream}: {error}", file=sys.stderr)
