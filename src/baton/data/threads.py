"""Background work that can be walked away from: nothing here keeps a process from exiting."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """Unwinds a background thread whose result nobody wants any more."""


def in_background(work: Callable[[], T]) -> Future[T]:
    """Like `ThreadPoolExecutor.submit`, but the interpreter does not wait for it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="baton-data", daemon=True).start()
    return future


class Stop(threading.Event):
    """The flag that ends a data path's threads, with waits that it cuts short."""

    def check(self) -> None:
        if self.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        self.wait(seconds)
        self.check()

    def call(self, work: Callable[[], T], timeout: float = float("inf")) -> T:
        """Run a call that cannot be interrupted, such as a name lookup, as if it could be."""
        self.check()
        future, deadline = in_background(work), time.monotonic() + timeout
        while not wait([future], 0.05).done:
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {timeout:g} s")
        return future.result()
