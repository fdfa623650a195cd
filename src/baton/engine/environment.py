"""The SLURM plugin: it tells each rank its place, and brings the job back after USR1."""

import os
import signal

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from torch.distributed.constants import default_pg_timeout

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import ports, requeue
from baton.engine import signals
from baton.engine.layout import layout_from_launcher
from baton.errors import InputError
from baton.runs.attempts import Attempt, History


class RequeueEnvironment(SLURMEnvironment):
    """Lightning's saves and requeues inside its signal handler, which deadlocks ranks.

    This one's handler sets a flag. The Trainer saves between two steps, and then calls `requeue`.
    The ranks may come from srun, from torchrun, or from a script that the job ran once.
    """

    def __init__(
        self,
        auto_requeue: bool = True,
        requeue_signal: signal.Signals | None = None,
        *,
        max_timeouts: int = requeue.Limits.max_timeouts,
        max_crashes: int = requeue.Limits.max_crashes,
        max_stalls: int = requeue.Limits.max_stalls,
        warning_seconds: float | None = None,
    ) -> None:
        # Not the base's, which refuses `--ntasks` and warns of a job with no srun.
        self.auto_requeue, self.requeue_signal = auto_requeue, requeue_signal or signal.SIGUSR1
        if self.requeue_signal not in (signal.SIGUSR1, signal.SIGUSR2):
            raise InputError("requeue_signal must be SIGUSR1 or SIGUSR2: use --signal=USR1@120.")
        self.limits = requeue.Limits(max_timeouts, max_crashes, max_stalls, warning_seconds)
        self.layout = layout_from_launcher()
        self._unlaunched = LightningEnvironment()

    def listen(self) -> None:
        """From the Trainer's start, since the warning may come before `fit`."""
        if slurm.job_id() and self.requeue_signal:
            signals.listen_for(self.requeue_signal)

    def requeue(self, history: History, attempt: Attempt) -> bool:
        """On rank 0, once a stopped attempt has saved. True if the job comes back."""
        return self.auto_requeue and requeue.decide(history, attempt, self.limits)

    @staticmethod
    def detect() -> bool:
        return slurm.job_id() is not None

    @property
    def creates_processes_externally(self) -> bool:
        return bool(self.layout) or self._unlaunched.creates_processes_externally

    @property
    def main_address(self) -> str:
        return self._unlaunched.main_address

    @property
    def main_port(self) -> int:
        if self.layout:
            ports.agree_on_port(self.layout, default_pg_timeout.total_seconds())
        return int(os.environ.get("MASTER_PORT") or self._unlaunched.main_port)

    def world_size(self) -> int:
        return self.layout.world_size if self.layout else self._unlaunched.world_size()

    def set_world_size(self, size: int) -> None:
        self._unlaunched.set_world_size(size)

    def global_rank(self) -> int:
        return self.layout.rank if self.layout else self._unlaunched.global_rank()

    def set_global_rank(self, rank: int) -> None:
        self._unlaunched.set_global_rank(rank)

    def local_rank(self) -> int:
        return self.layout.local_rank if self.layout else self._unlaunched.local_rank()

    def node_rank(self) -> int:
        return self.layout.rank // self.layout.devices if self.layout else 0

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if self.layout and (num_devices, num_nodes) != (self.layout.devices, self.layout.nodes):
            raise InputError(
                f"The Trainer has devices={num_devices} and num_nodes={num_nodes}, but the "
                f"launcher started {self.layout.devices} rank(s) on each of {self.layout.nodes} "
                "node(s). Change one, or leave both arguments out."
            )
        if not self.layout and num_nodes > 1:
            raise InputError(f"num_nodes={num_nodes} needs a launcher: put `srun` in front.")
