"""A small program beside each rank, which kills the rank if its interpreter freezes.

The rank's watchdog keeps writing to this program's stdin how many seconds it has left. A kernel
timer inside the rank would not do, since that would run on while the job is suspended.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path


def observe(rank_pid: int) -> None:
    seconds_left = float("inf")
    while seconds_left > 0:
        readable, _, _ = select.select([0], [], [], 1)
        if readable:
            numbers = os.read(0, 2**16).split()
            if not numbers:  # the rank has closed the pipe
                return
            seconds_left = int(numbers[-1])
        elif os.getppid() != rank_pid:  # the rank is gone, and a child of it still holds the pipe
            return
        elif not _is_suspended(rank_pid):
            seconds_left -= 1
    try:
        os.write(2, b"Watchdog: process %d is frozen (trainer.watchdog_minutes).\n" % rank_pid)
        os.kill(rank_pid, signal.SIGRTMAX)  # the rank prints its stacks at this signal
        time.sleep(1)
    finally:
        os.kill(rank_pid, signal.SIGKILL)


def _is_suspended(pid: int) -> bool:
    # The process's state follows its name, which is in parentheses and may hold anything.
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]
    return after_name.startswith((b"T", b"t"))


if __name__ == "__main__":
    observe(int(sys.argv[1]))
