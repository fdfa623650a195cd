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
    """A `SLURMEnvironment` whose signal handler only sets a flag.

    Lightning's plugin saves and requeues inside its handler, which deadlocks ranks. Here the
    Trainer saves between two steps, and then calls `requeue`. The ranks may come from srun, from
    torchrun, or from Lightning's own launcher in a script that the job ran once.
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
        # The base's constructor is not called: it refuses `--ntasks`, and warns if srun is unused.
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or signal.SIGUSR1
        if self.requeue_signal not in (signal.SIGUSR1, signal.SIGUSR2):
            raise InputError("requeue_signal must be SIGUSR1 or SIGUSR2: use --signal=USR1@120.")
        self.limits = requeue.Limits(max_timeouts, max_crashes, max_stalls, warning_seconds)
        self.layout = layout_from_launcher()
        self._fallback = LightningEnvironment()  # answers if no launcher has started the ranks

    def listen(self) -> None:
        """Start noting SLURM's warning signal, which may come before `fit` does."""
        if slurm.job_id() and self.requeue_signal:
            signals.listen_for(self.requeue_signal)

    def requeue(self, history: History, attempt: Attempt) -> bool:
        """Requeue the job if that is due, and return whether it comes back. Call on rank 0."""
        return self.auto_requeue and requeue.decide(history, attempt, self.limits)

    @staticmethod
    def detect() -> bool:
        return slurm.job_id() is not None

    @property
    def creates_processes_externally(self) -> bool:
        return bool(self.layout) or self._fallback.creates_processes_externally

    @property
    def main_address(self) -> str:
        return self._fallback.main_address

    @property
    def main_port(self) -> int:
        if self.layout:
            ports.agree_on_port(self.layout, default_pg_timeout.total_seconds())
        return int(os.environ.get("MASTER_PORT") or self._fallback.main_port)

    def world_size(self) -> int:
        if self.layout:
            return self.layout.world_size
        return self._fallback.world_size()

    def set_world_size(self, size: int) -> None:
        self._fallback.set_world_size(size)

    def global_rank(self) -> int:
        if self.layout:
            return self.layout.rank
        return self._fallback.global_rank()

    def set_global_rank(self, rank: int) -> None:
        self._fallback.set_global_rank(rank)

    def local_rank(self) -> int:
        if self.layout:
            return self.layout.local_rank
        return self._fallback.local_rank()

    def node_rank(self) -> int:
        if self.layout:
            return self.layout.rank // self.layout.devices
        return 0

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if self.layout and (num_devices, num_nodes) != (self.layout.devices, self.layout.nodes):
            raise InputError(
                f"The Trainer has devices={num_devices} and num_nodes={num_nodes}, but the "
                f"launcher started {self.layout.devices} rank(s) on each of {self.layout.nodes} "
                "node(s). Change one, or leave both arguments out."
            )
        if not self.layout and num_nodes > 1:
            raise InputError(f"num_nodes={num_nodes} needs a launcher: put `srun` in front.")
