"""What mpiexec starts for each rank: it takes its share of the cores, and runs the command with a keeper.

Only the host knows its own cores. And the command travels as one opaque word, because mpiexec would
act on arguments such as ":" and "--mca". This file runs as a script, with only the standard library.
"""

from __future__ import annotations

import binascii
import math
import os
import signal
import sys

_SWITCHES = "bBEIOPqsSu"  # Python's that take no value and leave the program as it is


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
        with open(path, errors="replace") as file:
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


def through_runner(command: list[str]) -> list[str]:
    """With runner.py before the program, if this is Python with flags that we know, or a script for it."""
    python, *rest = [*_interpreter_of(command[0]), *command]
    if os.path.basename(python).partition(".")[0] not in ("python", "python3"):
        return command
    flags = []
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
        word = rest.pop(0)
        if len(word) > 2 and word[1] in _SWITCHES and word[2] != "-":  # as in -um
            rest[:0] = [word[:2], f"-{word[2:]}"]
        elif len(word) > 2 and word[1] in "WXmc":
            rest[:0] = [word[:2], word[2:]]
        elif word in ("-W", "-X") and rest:
            flags += [word, rest.pop(0)]
        elif len(word) == 2 and word[1] in _SWITCHES:
            flags.append(word)
        else:
            return command
    if rest and (
        rest[1:] if rest[0] in ("-m", "-c") else rest[0].endswith(".py") and os.path.isfile(rest[0])
    ):
        return [python, *flags, _beside("runner.py"), *rest]
    return command


def _interpreter_of(program: str) -> list[str]:
    """The words after "#!", for a script that is given by its path."""
    is_script = os.sep in program and program.endswith(".py") and os.access(program, os.X_OK)
    line = _read(program).partition("\n")[0] if is_script else ""
    words = line[2:].split() if line.startswith("#!") else []
    return words[1:] if words[:1] == ["/usr/bin/env"] else words


def _beside(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), name)


def _become_keeper_of_a_child() -> None:
    """Returns in the child."""
    notes, for_the_rank = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until the keeper can take them
    if child := os.fork():
        os.set_inheritable(notes, True)
        os.execv(sys.executable, [sys.executable, "-I", "-S", _beside("keeper.py"), str(child), str(notes)])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.set_inheritable(for_the_rank, True)
    os.environ["KVSTORE_HVD_KEEPER"] = f"{for_the_rank} {os.fstat(for_the_rank).st_ino}"


def _choose_interfaces() -> None:
    sizes = [("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"), ("MPI_LOCALNRANKS", "PMI_SIZE")]
    if any(os.environ.get(on_this_host) != os.environ.get(in_all) for on_this_host, in_all in sizes):
        import runpy

        runpy.run_path(_beside("interfaces.py"), run_name="__main__")


def main() -> int:
    command = decode(sys.argv[1])
    if not os.environ.get("OMP_NUM_THREADS"):
        local_ranks = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS") or 1
        own, daemon = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
        os.environ["OMP_NUM_THREADS"] = str(thread_count(int(local_ranks), own, own | daemon))
    _choose_interfaces()
    _become_keeper_of_a_child()
    # Python ignores these two, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    command = through_runner(command)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        remedy = f"write `python {command[0]}`" if command[0].endswith(".py") else "check its name and PATH"
        sys.stderr.write(f"hvdrun: cannot run {command[0]} on {os.uname()[1]}: {error.strerror}; {remedy}\n")
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(main())
