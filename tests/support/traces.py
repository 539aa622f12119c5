"""Finds one job's processes and shared-memory files among those of everything else on the machine."""

import contextlib
import os
import signal
import threading
import time
import uuid
from pathlib import Path

_SHM = Path("/dev/shm")


def _read(pid, name):
    try:
        return Path("/proc", str(pid), name).read_bytes()
    except OSError:
        return b""


class Traces:
    """Watches every process that inherits `env`. Process groups would not do: MPI makes its own."""

    def __init__(self):
        marker = uuid.uuid4().hex
        self.env = {"KVSTORE_TEST_JOB": marker}
        self._marker = f"KVSTORE_TEST_JOB={marker}".encode()
        self._older_files = set(os.listdir(_SHM))
        self._older_processes = set(os.listdir("/proc"))
        self._seen = set()
        self._mapped = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def pids(self):
        """The job's live processes. A zombie has no environment, so it does not count."""
        everyone = [int(name) for name in set(os.listdir("/proc")) - self._older_processes if name.isdigit()]
        found = [pid for pid in everyone if self._marker in _read(pid, "environ")]
        self._seen.update(found)
        return found

    def leftovers(self, grace=2.0):
        """What remains after up to `grace` seconds, a line for each process or file."""
        limit = time.monotonic() + grace
        while self.pids() and time.monotonic() < limit:
            time.sleep(0.02)
        commands = {pid: _read(pid, "cmdline").replace(b"\0", b" ") for pid in self.pids()}
        processes = [f"process {pid}: {text.decode(errors='replace')}" for pid, text in commands.items()]
        return processes + [str(path) for path in self._files()]

    def remove(self):
        """Stop watching, kill what is left of the job and delete its files."""
        self._stop.set()
        self._thread.join()
        limit = time.monotonic() + 10
        while (pids := self.pids()) and time.monotonic() < limit:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for path in self._files():
            path.unlink(missing_ok=True)

    def _new_files(self):
        return set(os.listdir(_SHM)) - self._older_files

    def _files(self):
        ours = tuple(f"kvstore_hvd-{pid}-" for pid in self._seen.copy())
        return sorted(
            _SHM / name for name in self._new_files() if name in self._mapped or name.startswith(ours)
        )

    def _watch(self):
        # A file's owner can only be learnt while the owner lives.
        while not self._stop.wait(0.05):
            pids = self.pids()
            if unclaimed := self._new_files() - self._mapped:
                maps = b"".join(_read(pid, "maps") for pid in pids)
                self._mapped.update(name for name in unclaimed if os.fsencode(f"{_SHM / name}\n") in maps)
