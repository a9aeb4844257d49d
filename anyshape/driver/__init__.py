"""The command line."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Sequence

from anyshape.driver.output import complain
from anyshape.errors import Error

BAD_INPUT, INTERNAL_FAULT, INTERRUPTED, BROKEN_PIPE = 2, 70, 130, 141


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {record.getMessage()}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 for success, 1 for a mismatch, 2 for bad input or usage."""
    log, notices = logging.getLogger("anyshape"), _Notices()
    level = log.level
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    try:
        from anyshape.driver.app import app

        app(None if arguments is None else list(arguments), prog_name="anyshape")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # which typer reports as status 1, our mismatch
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return BROKEN_PIPE
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError, MemoryError) as error:
        complain(f"error: {error if str(error) else 'out of memory'}")
        return BAD_INPUT
    except Exception:
        complain(f"{traceback.format_exc()}error: this is a bug in anyshape; please report it with the lines above")
        return INTERNAL_FAULT
    finally:
        log.removeHandler(notices)
        log.setLevel(level)
    return 0
