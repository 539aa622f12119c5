"""Finds the MPI library that the ranks will load, and the mpiexec that belongs to it.

The first mpiexec on PATH will not do: with another MPI's, each rank would be a job of its own.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvstore_hvd.launcher.inputs import LaunchError

# In a process of its own, since merely loading an MPI can install signal handlers and start threads.
_PROBE = """
import json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
files = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps", errors="surrogateescape")]
print(json.dumps([*MPI.get_vendor(), [name for name in files if "/libmpi" in name]]))
"""
_INSTALL = "run `pip install mpich`, or load your cluster's MPI and name its libmpi.so in MPI4PY_LIBMPI"


@dataclass(frozen=True)
class Library:
    vendor: str
    version: tuple[int, ...]
    path: str

    @property
    def is_open_mpi(self) -> bool:
        """The others are MPICH and its offspring, which share its launcher, Hydra."""
        return self.vendor == "Open MPI"

    def __str__(self) -> str:
        return f"{self.vendor} {'.'.join(map(str, self.version))} ({self.path})"


def find_library() -> Library:
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        raise LaunchError("`from mpi4py import MPI` hangs; check the MPI installation") from None
    if probe.returncode:
        # Drop the traceback's frames, and keep mpi4py's list of what it tried.
        tried = [line for line in probe.stderr.splitlines() if not line.startswith((" ", "Traceback"))]
        raise LaunchError("\n  ".join([f"mpi4py cannot load an MPI library; {_INSTALL}", *tried]))
    vendor, version, files = json.loads(probe.stdout.splitlines()[-1])
    return Library(vendor, tuple(version), min(files, key=len, default="path unknown"))


def find_mpiexec(library: Library, chosen: str | None = None) -> str:
    tried = []
    for path in dict.fromkeys(_candidates(library, chosen)):
        banner = _banner(path)
        if belongs(banner, library):
            return path
        tried.append(f"{path}: {' '.join(banner.split())[:80]}")
    raise LaunchError(
        "\n  ".join(
            [
                f"found no mpiexec that belongs to {library}; put that MPI's bin directory on PATH, give"
                " --mpiexec, or name another library in MPI4PY_LIBMPI. Tried:",
                *(tried or [chosen or "the library's prefix and PATH, which hold none"]),
            ]
        )
    )


def belongs(banner: str, library: Library) -> bool:
    """Whether the mpiexec that printed this for --version can start the library's ranks."""
    if not library.is_open_mpi:
        return "HYDRA" in banner or "Intel(R) MPI" in banner
    match = re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)\.(\d+)", banner)
    return match is not None and (int(match[1]), int(match[2])) == library.version[:2]


def is_intels(mpiexec: str) -> bool:
    return "Intel(R) MPI" in _banner(mpiexec)


def _candidates(library: Library, chosen: str | None) -> Iterator[str]:
    if chosen:
        names = [chosen]
    else:
        # The library is in <prefix>/lib, or a level deeper. Debian adds a suffix to each MPI's programs.
        beside = [str(prefix / "bin") for prefix in list(Path(library.path).parents)[1:3]]
        programs = ("mpiexec", "mpiexec.openmpi" if library.is_open_mpi else "mpiexec.hydra")
        names = [os.path.join(where, name) for where in [*beside, *os.get_exec_path()] for name in programs]
    for name in names:
        if found := shutil.which(name):
            # Given its own full path, Open MPI looks for its daemon in the same place on other hosts.
            yield os.path.abspath(found)


def _banner(path: str) -> str:
    try:
        done = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stdout + done.stderr
