"""The hvdrun command."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from kvstore_hvd.launcher import interfaces
from kvstore_hvd.launcher.arguments import parse_arguments
from kvstore_hvd.launcher.check import check_build
from kvstore_hvd.launcher.command import build_launch
from kvstore_hvd.launcher.config_file import Config, read_config
from kvstore_hvd.launcher.hosts import placement_of
from kvstore_hvd.launcher.inputs import LaunchError
from kvstore_hvd.launcher.mpi import find_library, find_mpiexec, is_intels
from kvstore_hvd.launcher.output import Relay, rank_directories
from kvstore_hvd.launcher.reports import Reports, Times
from kvstore_hvd.launcher.restarts import ATTEMPT, Placement, check_flags, run_attempts
from kvstore_hvd.launcher.supervisor import Outcome, supervise
from kvstore_hvd.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse_arguments(sys.argv[1:] if argv is None else argv)
        return check_build(options.mpiexec) if options.check_build else _run(options)
    except LaunchError as error:
        _say(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(options: Namespace) -> int:
    if not options.command:
        raise LaunchError("no command to run; write it last, as in `hvdrun -np 2 python train.py`")
    check_flags(options)
    fixed = None if options.host_discovery_script else placement_of(options)
    config = read_config(options.config_file) if options.config_file is not None else Config()
    if options.gloo or (config.controller == "gloo" and not options.mpi):
        _say("Gloo was asked for, but there is no Gloo back end: the job runs on MPI")

    library = find_library()
    mpiexec = find_mpiexec(library, options.mpiexec)
    environ = {**os.environ, **config.variables, **options.variables}
    settings = Settings.or_defaults(environ)
    times = Times(settings)
    if options.verbose:
        _say(f"using {library}")

    def attempt(placement: Placement, number: int) -> Outcome:
        variables = {**environ, **times.variables(), ATTEMPT: str(number)}
        hosts = placement if len(placement) > 1 else ()
        variables[interfaces.VARIABLE] = interfaces.describe_job(hosts, mpiexec)
        is_intel = not library.is_open_mpi and bool(placement) and is_intels(mpiexec)
        launch = build_launch(options, placement, mpiexec, library.is_open_mpi, variables, is_intel)
        if launch.dropped and number == 1:
            _say(f"{library.vendor} has no use for these; dropped: {', '.join(launch.dropped)}")
        if options.verbose:
            changed = [f"{name}={text}" for name, text in launch.env.items() if os.environ.get(name) != text]
            _say(shlex.join([*changed, *launch.argv]))
            _say(f"the last word stands for: {shlex.join(options.command)}")
        ranks = sum(placement.values()) or options.num_proc
        folder = options.output_filename
        directories = rank_directories(folder, ranks, append=number > 1) if folder else []
        spaced_tags = library.is_open_mpi and library.version >= (5,)
        style = (directories, options.prefix_output_with_timestamp, spaced_tags)
        relays = Relay("stdout", sys.stdout.buffer, *style), Relay("stderr", sys.stderr.buffer, *style)
        return supervise(launch, library.is_open_mpi, relays, Reports(ranks, times), settings)

    return run_attempts(options, fixed, attempt, settings.restart_pause_seconds, _say)


def _say(message: str) -> None:
    print(f"hvdrun: {message}", file=sys.stderr, flush=True)
