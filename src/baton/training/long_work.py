"""Work before the first step that may outlast the watchdog, a collective's timeout or the job."""

import signal
import time
from collections.abc import Callable
from typing import TypeVar

from baton.cancellation import CancelScope
from baton.engine import signals
from baton.engine.attempt import RunAttempt
from baton.errors import BatonError, Interrupted

T = TypeVar("T")

AGREEMENT_SECONDS = 1.0


def on_some_ranks(attempt: RunAttempt, is_worker: bool, work: Callable[[], T]) -> list[T | None]:
    """Run `work` on the ranks where `is_worker` holds, and return every rank's result.

    All ranks call this together. At the heartbeats of `work`, the workers meet the waiting ranks.
    That keeps each watchdog fed and each collective short, and lets a signal stop all ranks.
    """
    agreed_at = time.monotonic()

    def is_anyone_working(is_working: bool) -> bool:
        stop_signal, any_working = attempt.ranks.all_reduce_max(signals.received(), is_working)
        attempt.watchdog.feed(starting=True)
        if stop_signal and any_working:
            raise Interrupted(signal.Signals(stop_signal).name)
        return bool(any_working)

    def agree_now_and_then() -> None:
        nonlocal agreed_at
        if time.monotonic() - agreed_at >= AGREEMENT_SECONDS:
            is_anyone_working(is_working=True)
            agreed_at = time.monotonic()

    def wait_for_the_others() -> None:
        while is_anyone_working(is_working=False):
            pass

    def take_part() -> T | None:
        try:
            with CancelScope(agree_now_and_then):
                result = work() if is_worker else None
        except (BatonError, OSError):  # `on_each` will raise this on all ranks
            wait_for_the_others()
            raise
        wait_for_the_others()
        return result

    return attempt.ranks.on_each(take_part)
