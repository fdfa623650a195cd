"""Background work that can be walked away from: nothing here keeps a process from exiting."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar
from weakref import WeakKeyDictionary

A = TypeVar("A")
T = TypeVar("T")


class Stopped(Exception):
    """Unwinds a background thread whose result nobody wants any more."""


def _in_background(work: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    """Like `ThreadPoolExecutor.submit`, but the interpreter does not wait for it at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="baton-data", daemon=True)
    thread.start()
    return thread, future


def side_by_side(work: Callable[[A], T], items: Iterable[A], threads: int) -> list[T]:
    """Like `ThreadPoolExecutor.map`, whose threads would hold up an exit. A failure ends it."""
    if len(todo := deque(enumerate(items))) < 2 or threads < 2:
        return [work(item) for _, item in todo]
    results: dict[int, T] = {}

    def serve() -> None:
        while True:
            try:
                index, item = todo.popleft()
            except IndexError:
                return
            results[index] = work(item)

    workers = [_in_background(serve) for _ in range(min(threads, len(todo)))]
    with _spawned_lock:
        stop = _spawned.get(threading.current_thread()) or Stop()
        _spawned.update({thread: stop for thread, _ in workers})
    try:
        for worker in wait([future for _, future in workers], return_when=FIRST_EXCEPTION).done:
            worker.result()
    finally:
        todo.clear()
    return [results[index] for index in range(len(results))]


class Stop(threading.Event):
    """The flag that ends a data path's threads, with waits that it cuts short."""

    def spawn(self, work: Callable[[], T]) -> Future[T]:
        """Start work that checks this flag often. At exit it is stopped and briefly waited for."""
        thread, future = _in_background(work)
        with _spawned_lock:
            _spawned[thread] = self
        return future

    def ahead(self, items: Iterator[T]) -> Iterator[T]:
        """Endless `items`, each made while the one before is in use. The first is begun at once."""
        coming = [self.spawn(lambda: next(items))]

        def take() -> T:
            item = coming.pop().result()
            coming.append(self.spawn(lambda: next(items)))
            return item

        return iter(take, None)

    def check(self) -> None:
        if self.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        self.wait(seconds)
        self.check()

    def call(self, work: Callable[[], T], timeout: float = float("inf")) -> T:
        """Run a call that cannot be interrupted, such as a name lookup, as if it could be."""
        self.check()
        _, future = _in_background(work)
        deadline = time.monotonic() + timeout
        while not wait([future], 0.05).done:
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {timeout:g} s")
        return future.result()


_spawned: WeakKeyDictionary[threading.Thread, Stop] = WeakKeyDictionary()
_spawned_lock = threading.Lock()


@atexit.register
def _stop_all() -> None:
    # A thread that is still inside Arrow when the interpreter shuts down can abort the process.
    with _spawned_lock:
        spawned = dict(_spawned)
    for stop in spawned.values():
        stop.set()
    deadline = time.monotonic() + 5
    for thread in spawned:
        thread.join(max(0, deadline - time.monotonic()))
