"""The package's logger, which writes to standard error and names the rank."""

from __future__ import annotations

import contextlib
import logging
import sys

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}

logger = logging.getLogger("kvstore_hvd")


class _StandardError(logging.Handler):
    """Looks the stream up for each line: test runners and notebooks replace it, and then close theirs."""

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n"
        for stream in (sys.stderr, sys.__stderr__):
            if stream is not None and not getattr(stream, "closed", False):
                with contextlib.suppress(Exception):  # a broken stream must not stop a coordinator
                    stream.write(line)
                    stream.flush()
                    return


def configure(rank: int, level: str, hide_time: bool) -> None:
    stamp = "" if hide_time else "%(asctime)s "
    handler = _StandardError()
    handler.setFormatter(logging.Formatter(f"{stamp}[kvstore_hvd rank {rank}] %(levelname)s: %(message)s"))
    logger.handlers = [handler]
    # Scripts often silence the root logger on all ranks but one, and a fault must still be heard.
    logger.propagate = False
    logger.setLevel(LEVELS[level])


def insist(level: int, message: str) -> None:
    """Log even after logging.disable(), or dictConfig(), which disables the loggers that it finds."""
    if level >= logger.level:
        logger.callHandlers(logger.makeRecord(logger.name, level, "", 0, message, (), None))
