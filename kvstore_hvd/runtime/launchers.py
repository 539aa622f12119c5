"""What a launcher's variables say about the job. Reading them starts no MPI."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

# Each has the number of processes and this one's rank. One launcher may run inside another's job, so
# those that are usually the inner one come first.
_FAMILIES = (
    {"PMI_SIZE": "PMI_RANK", "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK"},
    {"WORLD_SIZE": "RANK", "PADDLE_TRAINERS_NUM": "PADDLE_TRAINER_ID"},  # torchrun's and Paddle's
    {"SLURM_STEP_NUM_TASKS": "SLURM_PROCID"},
)
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # Slurm's number for the shell that salloc opens


class Launched(NamedTuple):
    size: int
    rank: int
    variable: str


def launched(environ: Mapping[str, str]) -> Launched:
    """Without a launcher, it is a job of one."""
    numbers = {name: int(text) for name, text in environ.items() if text.isdecimal()}
    if "RANK" not in numbers:
        numbers.pop("WORLD_SIZE", None)  # alone, it may be anybody's
    # A step that a shell starts inherits the terminal's port, but only task 0 can be that shell.
    is_shell = "SLURM_PTY_PORT" in environ or environ.get("SLURM_STEP_ID") == _INTERACTIVE_STEP
    if is_shell and not numbers.get("SLURM_PROCID"):
        numbers.pop("SLURM_STEP_NUM_TASKS", None)
    for family in _FAMILIES:
        if found := [Launched(numbers[n], numbers.get(r, 0), n) for n, r in family.items() if n in numbers]:
            return min(found)
    return Launched(1, 0, "")
