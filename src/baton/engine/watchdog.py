"""Ends a rank that has stopped making steps, and leaves its stacks in the log."""

import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from baton.engine import signals, watchdog_process

# Loading, compiling and the first step can take far longer than any later step.
_START_SECONDS = 30 * 60
_REPORT_SECONDS = 10
_TICK_SECONDS = 0.5


class Watchdog:
    def __init__(
        self, minutes: float | None, log_file: Path, record: Callable[[str], None]
    ) -> None:
        self._seconds = minutes * 60 if minutes else math.inf
        self._log_file, self._record = log_file, record
        self._reading, self._suspended = threading.Lock(), 0.0
        self._last_read = time.monotonic(), time.process_time()
        self.feed(starting=True)
        self._stopped = threading.Event()
        self._observer = _start_observer() if minutes and sys.platform == "linux" else None
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def now(self) -> float:
        """A clock that stands still while the process is suspended."""
        with self._reading:
            wall, cpu = time.monotonic(), time.process_time()
            # It is read at every tick, so a long gap with no work done in it was a suspension.
            idle = wall - self._last_read[0] - (cpu - self._last_read[1])
            self._suspended += idle if idle > 3 * _TICK_SECONDS else 0
            self._last_read = wall, cpu
            return wall - self._suspended

    def feed(self, starting: bool = False) -> None:
        self._deadline = self.now() + max(self._seconds, _START_SECONDS * starting)

    def stop(self) -> None:
        self._stopped.set()
        if observer := self._observer:
            self._observer = None
            observer.kill()
            observer.communicate()

    def _watch(self) -> None:
        while (left := self._deadline - self.now()) > 0:
            if (observer := self._observer) and observer.stdin:
                with suppress(OSError, ValueError):
                    observer.stdin.write(b"%d\n" % (left + _REPORT_SECONDS + 2))
            if self._stopped.wait(_TICK_SECONDS):
                return
        # The filesystem may be what hangs, so the report gets a thread and a time limit.
        reporter = threading.Thread(target=self._report, daemon=True)
        reporter.start()
        reporter.join(_REPORT_SECONDS)
        os._exit(1)

    def _report(self) -> None:
        message = f"Watchdog: no step ended in {self._seconds:g} s (trainer.watchdog_minutes)."
        heading = f"{message} The threads of process {os.getpid()}:\n"
        with suppress(OSError):
            os.write(2, heading.encode())
        faulthandler.dump_traceback(2)
        with suppress(OSError), self._log_file.open("a") as log:
            print(heading, end="", file=log, flush=True)
            faulthandler.dump_traceback(log)
        self._record(message)


def _start_observer() -> "subprocess.Popen[bytes]":
    """For a hang that holds the interpreter's lock, when no thread of this process can run."""
    faulthandler.register(signal.SIGRTMAX, file=2)
    command = [sys.executable, "-IS", watchdog_process.__file__, str(os.getpid())]
    with signals.sparing_children():
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
