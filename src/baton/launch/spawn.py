"""The launcher behind `trainer.devices=N`: it starts the ranks and passes signals on."""

import logging
import os
import signal
import subprocess
import sys
import time

from baton.cluster.slurm import ports
from baton.engine import signals
from baton.engine.layout import RankLayout

log = logging.getLogger(__name__)

# Ranks that agreed to stop leave together. Any that stay this long are waiting on a dead one.
_STRAGGLER_SECONDS = 10


def spawn(module: str, argument: str, devices: int) -> int:
    """Run `python -m module` once for each rank, reading `argument`. Returns the exit code."""
    reserved = ports.reserve()
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved.getsockname()[1]),
        "PYTHONPATH": os.pathsep.join(sys.path),
        signals.LAUNCHER_PID: str(os.getpid()),
    }
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        for rank in range(devices):
            env = shared | RankLayout(1, devices, rank, rank).environment()
            command = [sys.executable, "-P", "-m", module]
            ranks.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        for process in ranks:
            assert process.stdin
            with process.stdin:
                process.stdin.write(argument.encode())
        return _supervise(ranks)
    finally:
        reserved.close()
        for process in ranks:
            process.kill()
            process.wait()


def _supervise(ranks: list[subprocess.Popen[bytes]]) -> int:
    forwarded, code, deadline = False, 0, float("inf")
    while time.monotonic() < deadline:
        if signals.received() and not forwarded:
            forwarded = True
            for process in ranks:
                process.send_signal(signals.received())
        codes = [process.poll() for process in ranks]
        for rank, ended in enumerate(codes):
            if ended and not code:
                code, deadline = max(1, ended), time.monotonic() + _STRAGGLER_SECONDS
                if ended < 0:
                    log.error("Rank %d was killed by %s.", rank, signal.Signals(-ended).name)
        if None not in codes:
            break
        time.sleep(0.05)
    return code
