"""What mpiexec starts for each rank: it takes the rank's share of the cores, then runs the command.

Only the host knows its own cores. And the command travels as one opaque word, because mpiexec would
act on arguments such as ":" and "--mca". This file runs as a script, with only the standard library.
"""

from __future__ import annotations

import binascii
import contextlib
import math
import os
import signal
import sys
import time


def encode(command: list[str]) -> str:
    return binascii.b2a_base64(b"\0".join(map(os.fsencode, command)), newline=False).decode()


def decode(word: str) -> list[str]:
    return [os.fsdecode(part) for part in binascii.a2b_base64(word).split(b"\0")]


def thread_count(local_ranks: int, own: set[int], host: set[int], root: str = "/sys") -> int:
    """A rank's share of the job's CPUs on this host, and no more than those that it is bound to."""
    share = min(_cores(host, root), _quota(root)) / local_ranks
    return max(1, int(min(share, _cores(own, root))))


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _cores(cpus: set[int], root: str) -> int:
    """Hyperthreads share their core's arithmetic units, so they count as one."""
    siblings = f"{root}/devices/system/cpu/cpu{{}}/topology/thread_siblings_list"
    return len({_read(siblings.format(cpu)) or cpu for cpu in cpus})


def _quota(root: str) -> float:
    """A container may see every core and yet be allowed the time of a few."""
    allowed, _, period = _read(f"{root}/fs/cgroup/cpu.max").partition(" ")
    return int(allowed) / int(period) if allowed.isdigit() else math.inf


def _watch(child: int, hydra: int) -> int:
    """End the job if the command fails. MPICH would wait for ever for one that failed before MPI_Init."""
    # mpiexec signals the whole process group, so the command gets these without our help.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        sys.stderr.write(f"hvdrun: this rank was ended by signal {-status} ({signal.strsignal(-status)})\n")
        status = 128 - status
    if status:
        # An abort drops the output that is still on its way, and that is the traceback.
        time.sleep(0.2)
        # The connection is closed if the command got as far as MPI_Finalize.
        with contextlib.suppress(OSError):
            os.write(hydra, f"cmd=abort exitcode={status}\n".encode())
    return status


def _choose_interfaces() -> None:
    sizes = [("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"), ("MPI_LOCALNRANKS", "PMI_SIZE")]
    if any(os.environ.get(on_this_host) != os.environ.get(in_all) for on_this_host, in_all in sizes):
        import runpy

        runpy.run_path(os.path.join(os.path.dirname(__file__), "interfaces.py"), run_name="__main__")


def main() -> int:
    command = decode(sys.argv[1])
    if not os.environ.get("OMP_NUM_THREADS"):
        local_ranks = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS") or 1
        own, daemon = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
        os.environ["OMP_NUM_THREADS"] = str(thread_count(int(local_ranks), own, own | daemon))
    _choose_interfaces()
    if "PMI_FD" in os.environ and (child := os.fork()):
        return _watch(child, int(os.environ["PMI_FD"]))
    # Python ignores these two, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        remedy = f"write `python {command[0]}`" if command[0].endswith(".py") else "check its name and PATH"
        sys.stderr.write(f"hvdrun: cannot run {command[0]} on {os.uname()[1]}: {error.strerror}; {remedy}\n")
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(main())
