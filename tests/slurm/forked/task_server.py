"""Runs the programs of SLURM's tasks as forks of a process that has imported torch.

The imports are most of what a test's job costs. A fork cannot be a child of slurmstepd, so
`sitecustomize` stays in the job in its place. The fork takes that process's streams, variables and
network, and with all its own children it gets that process's signals, as SLURM would send them.
Only STOP cannot be passed on.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.forks import client, server

_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def serving():
    """Yields the variables with which a job's tasks are forked. Tasks wait until it is ready."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with tempfile.TemporaryDirectory(prefix="tasks-", dir="/tmp") as folder:
        with listener:
            listener.bind(f"{folder}/socket")
            listener.listen(64)
            code = f"from {__name__} import main; main({listener.fileno()})"
            process = subprocess.Popen(
                ["env", "--default-signal", sys.executable, "-P", "-u", "-c", code],
                env=os.environ | {"PYTHONPATH": str(client.ROOT)},
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
            )
        try:
            yield {"BATON_TEST_TASK_SERVER": f"{folder}/socket"}
        finally:
            process.kill()
            process.wait()


def main(descriptor):
    installed = sys.path[1:]
    server.import_libraries()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no supervisor remains as a zombie
    with socket.socket(fileno=descriptor) as listener:
        while True:
            task = listener.accept()[0]
            if not os.fork():
                break
            task.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _libc.prctl(_SET_CHILD_SUBREAPER, 1)  # so that the program's orphans can still be found
    message, streams, *_ = socket.recv_fds(task, client.LONGEST_REQUEST, 3)
    stand_in, options, program, environment, folder = pickle.loads(message)
    enter_namespaces_of(stand_in)
    if pid := os.fork():
        supervise(pid, task)
    task.close()
    request = client.Request(options, program, environment, folder, False, set(), [])
    server.become(request, streams, installed)
    server.run(program)


def enter_namespaces_of(pid):
    for kind in ("net", "mnt"):
        with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
            assert _libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())


def supervise(pid, task):
    """Pass on the task's signals and its death. At the program's end, report its status."""

    def signal_all(number):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def relay():
        with suppress(OSError):
            while message := task.recv(1):
                signal_all(message[0])
        signal_all(signal.SIGKILL)

    relaying = threading.Thread(target=relay)
    relaying.start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        task.send(str(status).encode())
    relaying.join()
    os._exit(0)
