"""Saying "I am making this" to other nodes, on a filesystem whose locks may not work."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A holder touches its claim five times in this span. One that it has not touched is a dead one's.
LAPSE_SECONDS = 5.0


def create_new(path: Path) -> bool:
    """Of all who try at once, one succeeds. NFS and Lustre keep to that with no lock."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Yield whether nobody else holds `path`. This saves work: now and then two will hold it."""
    if not create_new(path):
        # Opened, because NFS may answer a bare `stat` from its memory.
        with suppress(OSError), path.open() as file:
            if time.time() - os.fstat(file.fileno()).st_mtime > LAPSE_SECONDS:
                path.unlink()
        yield False
        return
    ended = threading.Event()

    def keep_fresh() -> None:
        while not ended.wait(LAPSE_SECONDS / 5):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=keep_fresh, name="baton-claim", daemon=True).start()
    try:
        yield True
    finally:
        ended.set()
        path.unlink(missing_ok=True)
