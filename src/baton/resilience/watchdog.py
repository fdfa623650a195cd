"""Ends a rank that has stopped making steps, and leaves its stacks in the log."""

import faulthandler
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# Loading, compiling and the first step can take far longer than any later step.
_START_SECONDS = 30 * 60
_REPORT_SECONDS = 10


class Watchdog:
    def __init__(
        self, minutes: float | None, log_file: Path, record: Callable[[str], None]
    ) -> None:
        self._seconds = minutes * 60 if minutes else None
        self._log_file, self._record = log_file, record
        self._armed_for = 0.0
        self.feed(starting=True)
        self._stopped = threading.Event()
        if self._seconds:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def feed(self, starting: bool = False) -> None:
        if self._seconds:
            allowed = max(self._seconds, _START_SECONDS) if starting else self._seconds
            self._deadline = time.monotonic() + allowed
            # For a hang that holds the interpreter's lock, when no Python thread can run.
            if abs(self._deadline - self._armed_for) > 1:  # each arming starts a thread
                self._armed_for = self._deadline
                faulthandler.dump_traceback_later(allowed + 3 * _REPORT_SECONDS, file=2, exit=True)

    def stop(self) -> None:
        self._stopped.set()
        if self._seconds:
            faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while not self._stopped.wait(0.5):
            if time.monotonic() > self._deadline:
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
