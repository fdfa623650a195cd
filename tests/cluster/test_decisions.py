"""The rules that need no cluster to check. `tests/slurm` checks them on one."""

import os

import pytest

from baton.cluster import jobs, slurm
from baton.cluster.gpus import peak_flops
from baton.cluster.layout import Layout, launched_layout
from baton.cluster.requeue import check_budget
from baton.config.schema import RequeueConfig, TrainerConfig
from baton.errors import BatonError, InputError
from baton.runs.attempts import Attempt, History, goodput

LIMITS = RequeueConfig(max_timeouts=4, max_crashes=2, max_stalls=2)
WARNED = {"cause": "SIGUSR1", "saved_step": 1}
STALLED = {"cause": "SIGUSR1"}


@pytest.mark.parametrize(
    ("attempts", "refusal"),
    [
        ([WARNED] * 4, None),
        ([WARNED] * 5, "max_timeouts"),
        ([{"cause": "SIGTERM", "preempted": True}] * 9, None),
        ([{"cause": "killed", "got_sigterm": True}] * 9, None),
        ([{"cause": "killed"}, {"cause": "watchdog"}], None),
        ([{"cause": "killed"}, {"cause": "lost rank"}, {"cause": "watchdog"}], "max_crashes"),
        ([STALLED, WARNED, STALLED], None),
        ([WARNED, STALLED, {"cause": "outage"}], "max_stalls"),
        ([STALLED | {"job_id": "an earlier job"}] * 9, None),
    ],
)
def test_the_budget(tmp_path, attempts, refusal):
    history = History(tmp_path)
    for number, fields in enumerate(attempts, 1):
        history.write(Attempt(number, 0, **{"job_id": "7"} | fields))
    if refusal:
        with pytest.raises(BatonError, match=refusal):
            check_budget(history, "7", LIMITS)
    else:
        assert check_budget(history, "7", LIMITS) is None


def test_goodput_leaves_out_steps_that_were_redone():
    killed = Attempt(1, 0, 100, step=10, saved_step=5, seconds_training=80)
    resumed = Attempt(2, 500, 600, start_step=5, step=15, saved_step=15, seconds_training=80)
    assert goodput([killed, resumed], running=False) == pytest.approx((40 + 80) / 200)


def test_an_srun_task_finds_its_place(monkeypatch):
    step = {"ID": "0", "NUM_TASKS": "12", "NUM_NODES": "3", "TASKS_PER_NODE": "4(x3)"}
    variables = {f"SLURM_STEP_{name}": value for name, value in step.items()}
    variables |= {"SLURM_STEP_NODELIST": "gpu[07-08,11]-a,cpu2", "SLURM_JOB_ID": "5"}
    monkeypatch.setattr(os, "environ", variables | {"SLURM_NODEID": "2", "SLURM_LOCALID": "1"})
    assert launched_layout(TrainerConfig()) == Layout(nodes=3, devices=4, rank=9, local_rank=1)
    assert os.environ["MASTER_ADDR"] == "gpu07-a"
    with pytest.raises(InputError, match="num_nodes=2"):
        launched_layout(TrainerConfig(num_nodes=2))
    os.environ["SLURM_PTY_PORT"] = "1"
    assert launched_layout(TrainerConfig()) is None


def test_a_gpu_is_requested_for_each_task_where_the_partition_has_them(monkeypatch):
    """The sandbox has no GPUs, so a fixed answer stands in for sinfo."""
    monkeypatch.setattr(slurm, "run", lambda *command: "cpu* (null)\nbig gpu:h100:8(S:0-1)\n")
    settings = {"timeout_min": 4, "additional_parameters": {}, "srun_args": [], "partition": "big"}
    asked = jobs.slurm_parameters(TrainerConfig(devices=4), settings)
    assert (asked["gpus_per_node"], asked["tasks_per_node"]) == (4, 4)
    assert asked["slurm_additional_parameters"]["signal"] == "USR1@60"
    assert "gpus_per_node" not in jobs.slurm_parameters(
        TrainerConfig(), settings | {"partition": None}
    )
    assert "gpus_per_node" not in jobs.slurm_parameters(
        TrainerConfig(), settings | {"gres": "gpu:1"}
    )


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("trainer.devices=2 hydra.launcher.tasks_per_node=4", "tasks_per_node=4"),
        ("trainer.devices=2 hydra.launcher.gres=gpu:a100:4", "gres=4"),
        ("+callbacks.mine._target_=my_modul.B", "my_modul"),
        ("seed=1,2 run_dir=one", "would share"),
        ("trainer.devices=1,2", "would share"),
        ("model.n_heads=4,5", "model.n_heads=5"),
        ("hydra.launcher.timeout_min=1 hydra.launcher.signal_delay_s=60", "no time to train"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_queued(baton, workdir, overrides, named):
    result = baton("experiment=debug", "-m", "hydra/launcher=submitit_slurm", *overrides.split())
    assert result.code == 2 and named in result.err
    assert not (workdir / "logs" / "debug").exists()


def test_an_unknown_gpu_gets_no_peak_rate():
    assert peak_flops("NVIDIA H100 80GB HBM3") == 989e12
    assert peak_flops("NVIDIA H100 NVL") is peak_flops("NVIDIA L40") is None
