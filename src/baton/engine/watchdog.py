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
    """Exits the process unless `feed` is called at least every `minutes`.

    `record` is first called with a message. With no `minutes`, only the clock `now` is left.
    """

    def __init__(
        self, minutes: float | None, log_file: Path, record: Callable[[str], None]
    ) -> None:
        self._seconds = minutes * 60 if minutes else math.inf
        self._log_file = log_file
        self._record = record
        self._clock_lock = threading.Lock()
        self._seconds_suspended = 0.0
        self._last_wall_time = time.monotonic()
        self._last_cpu_time = time.process_time()
        self.feed(starting=True)
        self._stopped = threading.Event()
        self._observer = None
        if minutes and sys.platform == "linux":
            self._observer = _start_observer()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def now(self) -> float:
        """Read a clock, in seconds, that stands still while the process is suspended."""
        with self._clock_lock:
            wall_time = time.monotonic()
            cpu_time = time.process_time()
            # The watching thread reads the clock at every tick. So a long gap between two
            # readings, with no work done in it, was a suspension.
            idle = (wall_time - self._last_wall_time) - (cpu_time - self._last_cpu_time)
            if idle > 3 * _TICK_SECONDS:
                self._seconds_suspended += idle
            self._last_wall_time = wall_time
            self._last_cpu_time = cpu_time
            return wall_time - self._seconds_suspended

    def feed(self, starting: bool = False) -> None:
        """Put off the deadline. With `starting`, allow at least the time that a start may take."""
        seconds = self._seconds
        if starting:
            seconds = max(seconds, _START_SECONDS)
        self._deadline = self.now() + seconds

    def stop(self) -> None:
        self._stopped.set()
        observer = self._observer
        self._observer = None
        if observer:
            observer.kill()
            observer.communicate()

    def _watch(self) -> None:
        while (seconds_left := self._deadline - self.now()) > 0:
            observer = self._observer
            if observer and observer.stdin:
                # The observer waits a little longer, so that this thread gets to report first.
                with suppress(OSError, ValueError):
                    observer.stdin.write(b"%d\n" % (seconds_left + _REPORT_SECONDS + 2))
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
    """Start a process for the hangs that hold the interpreter's lock, when no thread can run."""
    faulthandler.register(signal.SIGRTMAX, file=2)
    command = [sys.executable, "-IS", watchdog_process.__file__, str(os.getpid())]
    with signals.sparing_children():
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
