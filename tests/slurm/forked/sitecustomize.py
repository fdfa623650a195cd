"""Hands a SLURM task's Python program to `task_server`, and stands in for it until it ends.

SLURM sees this process. Its signals go on to the program, and its exit status is the program's.
"""

import os
import pickle
import signal
import socket
import sys
from pathlib import Path

RELAYED = [getattr(signal, f"SIG{name}") for name in ("TERM", "USR1", "USR2", "INT", "HUP", "CONT")]


def is_a_task():
    """A process that a task has started is none, and nor is one that the batch script has."""
    parent = Path(f"/proc/{os.getppid()}/comm").read_text().strip()
    return parent == "slurmstepd" and "SLURM_STEP_ID" in os.environ


def stand_in(address):
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    options = ["-P"] if sys.flags.safe_path else []
    program = [word for word in sys.orig_argv[1:2] if word != "-u"] + sys.orig_argv[2:]
    request = os.getpid(), options, program, dict(os.environ), str(Path.cwd())
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [pickle.dumps(request)], [0, 1, 2])

    def relay(number, frame):
        server.send(bytes([number]))

    for number in RELAYED:
        signal.signal(number, relay)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)
    status = int(server.recv(16))
    if status < 0:
        if -status in RELAYED:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if os.environ.get("BATON_TEST_TASK_SERVER") and is_a_task():
    stand_in(os.environ["BATON_TEST_TASK_SERVER"])
