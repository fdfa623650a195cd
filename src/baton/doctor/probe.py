"""Callbacks for the doctor's short runs: they look around on the nodes, and send the signal."""

import json
import logging
import os
import signal
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from baton.cluster.slurm import client as slurm
from baton.doctor import GPUS, RANKS, Check
from baton.doctor.folders import Folder, check_folder
from baton.engine import signals
from baton.engine.layout import RankLayout
from baton.engine.ranks import Ranks
from baton.parallel import gpus as driver
from baton.parallel.devices import visible_gpus
from baton.parallel.rendezvous import NOT_MET
from baton.storage.atomic import write_text

log = logging.getLogger(__name__)

_REDUCED_BYTES = {"cpu": 2**24, "cuda": 2**28}
_REPEATS = 3
_SIGNAL_SECONDS = 60


class Probe(Callback):
    """Before the model is built, checks devices, network and folders, and writes `report`."""

    def __init__(
        self, report: str, folders: list[dict[str, Any]], wants_gpu: bool, minutes: float
    ) -> None:
        self.report, self.wants_gpu = Path(report), wants_gpu
        self.folders = [Folder(**folder) for folder in folders]
        # On a wrong interface NCCL waits for ever, and the watchdog allows a start half an hour.
        self._deadline = threading.Timer(60 * minutes, _give_up, [minutes])
        self._deadline.daemon = True
        self._deadline.start()

    def setup(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        layout = RankLayout(
            trainer.num_nodes, trainer.num_devices, trainer.global_rank, trainer.local_rank
        )
        ranks, device = Ranks(layout).for_another_thread(), trainer.strategy.root_device
        checks = [self._devices(ranks, device), _all_reduce(ranks, device)]
        self._deadline.cancel()
        checks += [check for folder in self.folders for check in check_folder(folder, ranks)]
        if ranks.is_first:
            write_text(self.report, json.dumps([asdict(check) for check in checks]))

    def _devices(self, ranks: Ranks, device: torch.device) -> Check:
        def look() -> tuple[bool, str]:
            if device.type == "cuda":
                card = driver.first_card()
                version = f", driver {card.driver}" if card else ""
                return True, f"{driver.torch_build()}; {torch.cuda.get_device_name()}{version}."
            if self.wants_gpu and visible_gpus() and (problem := driver.why_no_gpu()):
                return False, problem
            reason = "no GPU is visible" if self.wants_gpu else "trainer.accelerator=cpu"
            return True, f"{driver.torch_build()}; on the CPU, because {reason}."

        found = dict.fromkeys(ranks.on_each(look))
        return Check(GPUS, all(ok for ok, _ in found), " ".join(detail for _, detail in found))


def _give_up(minutes: float) -> None:
    log.error(
        "%s: their first collective did not end in %g minutes. On GPUs, NCCL_DEBUG=INFO shows "
        "where it waits: try NCCL_SOCKET_IFNAME, NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1.",
        NOT_MET,
        minutes,
    )
    os._exit(1)


def _all_reduce(ranks: Ranks, device: torch.device) -> Check:
    """Over the backend that training uses. The rate is the bus bandwidth of `nccl-tests`."""
    count = ranks.layout.world_size
    if count == 1:
        return Check(RANKS, True, "One rank, which has no other to meet.")
    values, seconds = torch.empty(_REDUCED_BYTES[device.type] // 4, device=device), []
    for _ in range(1 + _REPEATS):  # the first opens the connections
        values.fill_(ranks.layout.rank + 1)[0].item()  # reading a value waits for a GPU
        ranks.all_reduce_max(0)  # so that they begin together
        began = time.monotonic()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.monotonic() - began)
    met = f"{count} ranks on {ranks.layout.nodes} node(s) met over {_backend(device)}"
    met += f", on the interface {os.environ.get('GLOO_SOCKET_IFNAME', 'that gloo chose')}"
    if ranks.all_reduce_max(bool((values != count * (count + 1) // 2).any()))[0]:
        advice = "Do not train here: report it to the administrators. NCCL_P2P_DISABLE=1 may help."
        return Check(RANKS, False, f"{met}, but an all-reduce gave a wrong sum. {advice}")
    rate = 2 * (count - 1) / count * values.nbytes / min(seconds[1:])
    settings = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("NCCL_"))
    shown = f", with {' '.join(settings)}" if settings and device.type == "cuda" else ""
    return Check(RANKS, True, f"{met}. All-reduce: {rate / 1e9:.2f} GB/s{shown}.")


def _backend(device: torch.device) -> str:
    if device.type == "cuda":
        return "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    return "gloo"


class Interrupt(Callback):
    """Sends USR1 during `step`: in a batch job through SLURM, to every process, as a warning is."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if (trainer.global_step + 1, trainer.global_rank + 1) != (self.step, trainer.world_size):
            return
        if job := slurm.batch_job_id():
            slurm.run("scancel", "--signal=USR1", job)
        else:
            os.kill(os.getpid(), signal.SIGUSR1)
        deadline = time.monotonic() + _SIGNAL_SECONDS
        while not signals.received() and time.monotonic() < deadline:
            time.sleep(0.05)
