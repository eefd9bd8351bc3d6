"""Showing the package's log messages, once for the whole job."""

import logging
import sys

from trainer.parallel.launcher import global_rank


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, because a progress bar replaces them.
        is_warning = record.levelno >= logging.WARNING
        text = "Warning: " * is_warning + record.getMessage()
        print(text, file=sys.stderr if is_warning else sys.stdout, flush=True)


def show_notices() -> None:
    log = logging.getLogger("trainer")
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(logging.INFO if global_rank() == 0 else logging.ERROR)
