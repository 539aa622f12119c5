"""Collects what the package logs."""

import contextlib
import logging

from mpi4py import MPI

from kvstore_hvd.log import logger


@contextlib.contextmanager
def lines_on_all_ranks(level):
    """Gives a list, which is filled when the block ends."""
    own, lines = [], []
    handler = logging.Handler(level)
    handler.emit = lambda record: own.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
    lines.extend(line for each in MPI.COMM_WORLD.allgather(own) for line in each)
