"""How a command's outcome becomes one message and an exit code."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from baton.cluster import signals
from baton.errors import BatonError, Reported
from baton.runs.log import to_console

log = logging.getLogger(__name__)


def exit_code(command: Callable[[], object]) -> int:
    to_console()
    try:
        command()
    except Reported as error:
        return error.exit_code
    except BatonError as error:
        log.error("%s", error)
        return error.exit_code
    except SystemExit as error:
        if isinstance(error.code, str):
            raise
        return error.code or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # such as `baton status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def leave(code: int) -> NoReturn:
    """Through `SystemExit`, which submitit does not record as the job's result."""
    signals.ignore()
    distributed = sys.modules.get("torch.distributed")
    if code and distributed and distributed.is_initialized():
        # This rank failed alone. An orderly exit would wait for peers that are waiting for it.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(code)
    gc.freeze()  # or Python would spend a second collecting what is about to vanish
    sys.exit(code)
