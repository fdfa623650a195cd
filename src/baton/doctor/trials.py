"""The doctor's short runs: the user's model and layout, through `baton resume` or the launcher."""

import copy
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from baton.cluster.slurm import client as slurm
from baton.cluster.submit import sweep
from baton.cluster.submit.resources import Settings
from baton.config.schema import CheckpointConfig, Config, DataConfig, RequeueConfig
from baton.doctor.verdicts import STEPS, STOP_STEP, Outcome
from baton.engine.layout import RankLayout
from baton.errors import BatonError
from baton.launch.preflight import transformers_folder
from baton.models.cost import ENOUGH_TOKENS
from baton.runs.directory import Run
from baton.runs.stored_config import store_config

# Python's library, which the runs read, holds a few batches of this size.
_MOST_TOKENS = 2**22
# Without these a run is no task of an enclosing job, and cannot requeue it.
_JOB_VARIABLES = ("ENVIRONMENT", "SLURM_STEP_ID", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES")


def shortened(config: Config, layout: RankLayout, on_gpu: bool, cache: Path) -> Config:
    """The same model, optimizer and layout for a few steps, on text that needs no network."""
    data, ranks = config.datamodule, layout.world_size
    tokens = min(ENOUGH_TOKENS["cuda" if on_gpu else "cpu"], _MOST_TOKENS // ranks)
    batch_size = min(data.batch_size, ranks * max(1, tokens // data.seq_len))
    model = replace(config.model, vocab_size=max(config.model.vocab_size or 0, 257))
    if model.node and (folder := transformers_folder(config)):
        model.node = model.node | {"name": str(folder)}
    return replace(
        config,
        init_from=None,
        model=model,
        # A user's own data stays, since their model may take no other.
        datamodule=data
        if data.node
        else DataConfig(
            mask_documents=bool(data.masked_by),
            seq_len=data.seq_len,
            batch_size=batch_size,
            micro_batch_size=data.micro_batch_size,
            val_tokens=data.seq_len,
            cache_dir=str(cache),
        ),
        trainer=replace(
            config.trainer,
            devices=layout.devices,
            num_nodes=layout.nodes,
            deterministic=True,
            max_steps=STEPS,
            max_epochs=None,
            max_time=None,
            log_every_n_steps=1,
            val_check_interval=STEPS,
            sample_tokens=min(config.trainer.sample_tokens, 2),
            rendezvous_minutes=min(config.trainer.rendezvous_minutes, 5),
            profile=False,
        ),
        checkpoint=CheckpointConfig(every_n_steps=None, every_n_minutes=None, keep_last=1),
        requeue=RequeueConfig(max_crashes=0),
        logger={},
        callbacks={},
    )


@dataclass
class Trials:
    config: Config
    settings: Settings | None  # of the SLURM launcher, or None to run here
    scratch: Path

    def run(self, name: str, trainer: dict[str, Any] | None = None, **callbacks: Any) -> Outcome:
        """`trainer` holds the keys that differ from the user's."""
        config = copy.deepcopy(self.config)
        config.run_dir, config.callbacks = str(self.scratch / name), callbacks
        config.trainer = replace(config.trainer, **trainer or {})
        if "interrupt" in callbacks:  # a background save too, in the run that is not timed
            config.checkpoint.every_n_steps = STOP_STEP - 1
        run = Run.of(config)
        output = self._submit(config, self.settings) if self.settings else _run_here(config)
        outcome = Outcome.of(run, output)
        shutil.rmtree(run.checkpoints, ignore_errors=True)
        return outcome

    def _submit(self, config: Config, settings: Settings) -> str:
        run = Run.of(config)
        ours = {"submitit_folder": str(run.path / "jobs"), "wait": True, "prepare": False}
        member = sweep.SweepMember(
            config, settings | ours | {"max_num_timeout": 3, "min_nodes": None}
        )
        try:
            with redirect_stdout(io.StringIO()):  # which is for the report alone
                sweep.submit([member], "slurm", str(self.scratch))
        except BatonError as error:
            return f"error: {' '.join(str(error).split())}"
        finally:
            _cancel(run.submitted_job())
        logs = sorted(run.path.glob("jobs/*_log.*"))
        return "".join(path.read_text(encoding="utf-8", errors="replace") for path in logs)


def _cancel(job: str | None) -> None:
    """If the doctor is interrupted, its job must end before its folder can go."""
    with suppress(BatonError):
        if job and slurm.is_under_way(job):
            slurm.run("scancel", job)
            deadline = time.monotonic() + 120
            while slurm.is_under_way(job) and time.monotonic() < deadline:
                time.sleep(1)


def _run_here(config: Config) -> str:
    """Start the run, and once more if USR1 stops it. Returns what it printed last."""
    run = Run.of(config)
    run.path.mkdir()
    store_config(config)
    command = [sys.executable, "-P", "-m", "baton", "resume", str(run.path)]
    env = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
    with tempfile.TemporaryDirectory() as temporary:  # where compilers leave their files
        output = _output_of(command, env | {"TMPDIR": temporary})
        if [attempt.cause for attempt in run.history.read()] == ["SIGUSR1"]:
            output = _output_of(command, env | {"TMPDIR": temporary})
    return output


def _output_of(command: list[str], env: dict[str, str]) -> str:
    process = psutil.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        return str(process.communicate()[0].decode(errors="replace"))
    except BaseException:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family, timeout=5)
        raise
