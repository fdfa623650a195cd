"""What the data path tells the user. Many threads and passes come upon the same facts."""

import logging
import threading
from collections import Counter

log = logging.getLogger(__name__)

_said: set[str] = set()
_COUNTED = {
    "skipped": "Skipped %d empty or null texts%s",
    "mended": "Replaced %d broken characters (halves of surrogate pairs) by U+FFFD%s",
}


def say_once(level: int, message: str) -> None:
    if message not in _said:
        _said.add(message)
        log.log(level, "%s", message)


class Tally:
    """Logs a count whenever it has doubled, and at the end."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, **counts: int) -> None:
        with self._lock:
            self.counts.update(counts)

    def report(self, is_final: bool) -> None:
        for kind, message in _COUNTED.items():
            if self.counts[kind] > self._reported[kind] * (1 if is_final else 2):
                self._reported[kind] = self.counts[kind]
                log.info(message, self.counts[kind], "" if is_final else " so far")
