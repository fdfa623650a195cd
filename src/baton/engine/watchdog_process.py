"""A small program beside each rank, which kills it if its interpreter freezes.

The rank's watchdog keeps writing how many seconds it has left. A timer inside the rank would not
do, since it would run on while the job is suspended.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path


def observe(rank: int) -> None:
    left = float("inf")
    while left > 0:
        if select.select([0], [], [], 1)[0]:
            if not (said := os.read(0, 2**16).split()):
                return
            left = int(said[-1])
        elif os.getppid() != rank:  # a child of the rank may still hold the pipe
            return
        elif not _is_stopped(rank):
            left -= 1
    try:
        os.write(2, b"Watchdog: process %d is frozen (trainer.watchdog_minutes).\n" % rank)
        os.kill(rank, signal.SIGRTMAX)  # at which it prints its stacks
        time.sleep(1)
    finally:
        os.kill(rank, signal.SIGKILL)


def _is_stopped(process: int) -> bool:
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"


if __name__ == "__main__":
    observe(int(sys.argv[1]))
