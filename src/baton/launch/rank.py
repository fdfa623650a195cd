"""One rank that `trainer.devices=N` or submitit started, with its config already resolved."""

import os
import signal
import sys
from typing import NoReturn

from baton.engine import signals
from baton.engine.layout import RankLayout
from baton.errors import SourceOutage
from baton.launch.exits import exit_code, run_and_exit

# submitit's local executor starts the tasks again when one exits with this.
_LOCAL_REQUEUE = 144


def run_rank(config_yaml: str) -> NoReturn:
    run_and_exit(lambda: _train(config_yaml))


def run_local_task(config_yaml: str, port: int) -> NoReturn:
    """submitit's local executor sets none of torchrun's variables, and warns with USR2."""
    rank, tasks = (int(os.environ[f"SUBMITIT_LOCAL_{name}"]) for name in ("LOCALID", "NTASKS"))
    os.environ.update(RankLayout(1, tasks, rank, rank).environment())
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    again = dict.fromkeys((128 + signal.SIGUSR2, SourceOutage.exit_code), _LOCAL_REQUEUE)
    run_and_exit(lambda: again.get(code := _train(config_yaml), code))


def _train(config_yaml: str) -> int:
    signals.listen()
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # submitit's handler only logs a warning
    import yaml

    from baton.config.parse import from_dict
    from baton.launch.train import train

    return exit_code(lambda: train(from_dict(yaml.safe_load(config_yaml))))


if __name__ == "__main__":
    run_rank(sys.stdin.buffer.read().decode())
