"""Tests that mostly wait for a clock. They start first, and the others run beside them."""

import time

import pytest

from baton.runs import lock
from baton.runs.attempts import History
from tests.slurm.cluster import UNFORKED
from tests.support import (
    RUN_PY,
    assert_same_run,
    causes,
    fault,
    gates,
    saved,
    wait_for,
)

pytestmark = pytest.mark.slurm

# SLURM may warn 30 s early, and a start on a busy machine must come before that.
SHORT = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=10"]


def test_the_time_limit_requeues_a_job_in_any_state(cluster, base, reference, workdir):
    """All at once, since each takes a job's whole time."""
    hung = [*base, fault("backward@7@freeze@0"), "trainer.devices=2", "run_dir=hung"]
    staging = "hydra.launcher.setup=['[ -e staged ] || { touch staged; sleep 999 & wait; }']"
    never = [*base, fault("start@0@hang*"), "requeue.max_stalls=1", "run_dir=never"]
    (workdir / "job.sh").write_text('#!/bin/sh\nsrun "$@"\n')
    own_script = ["job.sh", *RUN_PY, *base, fault("backward@7@hang"), "run_dir=own"]
    no_warning = "+hydra.launcher.additional_parameters.signal=CONT@1"
    jobs = {
        "warned": cluster.submit(*base, gates(6), "run_dir=warned", *SHORT)[0],
        "unwarned": cluster.submit(*base, gates(6), no_warning, "run_dir=unwarned", *SHORT)[0],
        "hung": cluster.submit(*hung, *SHORT)[0],
        "staging": cluster.submit(*base, staging, "run_dir=staging", *SHORT)[0],
        "never": cluster.submit(*never, *SHORT)[0],
        "own": cluster.ask("sbatch", "--parsable", "--time=2", *own_script),
    }
    states = {name: cluster.final_state(job) for name, job in jobs.items()}
    assert states == dict.fromkeys(jobs, "COMPLETED") | {"never": "TIMEOUT"}
    for name, words in (("hung", "stuck for"), ("own", "stuck for"), ("staging", "starting up")):
        assert causes(name) == ["time limit", "finished"]
        assert words in History(workdir / name).read()[0].message
    assert_same_run("hung", reference("trainer.devices=2"))
    assert causes("warned") == ["SIGUSR1", "finished"]
    assert causes("unwarned") == ["time limit", "finished"]
    for name in ("own", "warned", "unwarned"):
        assert_same_run(name, reference())
    shown = cluster.ask(*RUN_PY, "status", "never")
    assert "failed" in shown and "while starting up" in shown and "requeue.max_stalls" in shown


def test_a_requeue_outlasts_a_minute_without_the_controller(own_cluster, base, reference, workdir):
    cluster, faults = own_cluster, {"warned": "SIGUSR1", "crashed": "SIGKILL"}
    jobs = {}
    for name, signal in faults.items():
        harm = fault("backward@5@gate", f"backward@6@{signal}")
        (jobs[name],) = cluster.submit(*base, f"run_dir={name}", harm, "trainer.watchdog_minutes=2")
    for name, job in jobs.items():
        cluster.reach_gate(job, workdir / name, 5)
    cluster.stop_controller()
    for name in jobs:
        (workdir / name / "open_5").touch()
    wait_for(lambda: 6 in saved("warned") and not lock.is_held(workdir / "crashed"))
    wait_for(lambda: not lock.is_held(workdir / "warned"))  # it has left the waiting to its script
    assert [summary["state"] for summary in cluster.status(".")] == ["unknown"] * 2
    time.sleep(60)
    cluster.revive()
    for (name, job), cause in zip(jobs.items(), ("SIGUSR1", "killed"), strict=True):
        assert cluster.final_state(job) == "COMPLETED"
        assert causes(name) == [cause, "finished"]
        assert_same_run(name, reference())
    assert "To continue" not in (workdir / "warned" / "train.log").read_text()


def test_a_suspension_is_no_hang(cluster, base, reference, workdir):
    argv = [*base, "trainer.devices=2", "trainer.watchdog_minutes=0.15"]
    argv.append(fault("backward@5@gate@0"))  # so that rank 1 waits in a collective
    (job,) = cluster.submit(*argv, "trainer.rendezvous_minutes=0.5", "run_dir=run", **UNFORKED)
    cluster.reach_gate(job, workdir / "run", 5)
    cluster.ask("scontrol", "suspend", job)
    time.sleep(42)  # past the watchdog, and past its allowance for a frozen interpreter
    (workdir / "run" / "open_5").touch()
    cluster.ask("scontrol", "resume", job)
    assert cluster.final_state(job) == "COMPLETED"
    (attempt,) = History(workdir / "run").read()
    assert attempt.cause == "finished" and attempt.seconds_training < 30
    assert_same_run("run", reference("trainer.devices=2"))
