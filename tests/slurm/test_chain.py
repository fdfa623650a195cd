"""A run that can go on does, and one that cannot says why."""

import time

import pytest

from baton.runs import lock
from baton.runs.attempts import History
from tests.support import (
    ROOT,
    RUN_PY,
    assert_same_run,
    causes,
    fault,
    gates,
    rewound,
    saved,
    wait_for,
)

pytestmark = pytest.mark.slurm

# SLURM may warn 30 s early, and a start on a busy machine must come before that.
SHORT = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=10"]


def test_what_outlasts_the_limit_is_requeued_within_the_bounds(cluster, base, reference, workdir):
    """All at once, since each takes a job's whole time."""
    hung = [*base, fault("backward@7@freeze@0"), "trainer.devices=2", "run_dir=hung"]
    staging = "hydra.launcher.setup=['[ -e staged ] || { touch staged; sleep 999 & wait; }']"
    never = [*base, fault("start@0@hang*"), "requeue.max_stalls=1", "run_dir=never"]
    (workdir / "job.sh").write_text('#!/bin/sh\nsrun "$@"\n')
    own_script = ["job.sh", *RUN_PY, *base, fault("backward@7@hang"), "run_dir=own"]
    jobs = {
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
    assert_same_run("own", reference())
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


def test_a_refused_requeue_keeps_the_cause_and_adds_the_refusal(cluster, base, workdir):
    forbidden = "+hydra.launcher.additional_parameters.no-requeue=true"
    (job,) = cluster.submit(*base, "run_dir=run", fault("backward@3@SIGUSR1"), forbidden)
    assert cluster.final_state(job) == "FAILED"
    (summary,) = cluster.status("run")
    assert (summary["state"], summary["cause"], summary["step"]) == ("failed", "SIGUSR1", 3)
    assert "disabled" in summary["gave_up"]


def test_a_suspension_is_no_hang(cluster, base, reference, workdir):
    argv = [*base, "trainer.devices=2", "trainer.watchdog_minutes=0.15"]
    argv.append(fault("backward@5@gate@0"))  # so that rank 1 waits in a collective
    (job,) = cluster.submit(*argv, "trainer.rendezvous_minutes=0.5", "run_dir=run")
    cluster.reach_gate(job, workdir / "run", 5)
    cluster.ask("scontrol", "suspend", job)
    time.sleep(42)  # past the watchdog, and past its allowance for a frozen interpreter
    (workdir / "run" / "open_5").touch()
    cluster.ask("scontrol", "resume", job)
    assert cluster.final_state(job) == "COMPLETED"
    (attempt,) = History(workdir / "run").read()
    assert attempt.cause == "finished" and attempt.seconds_training < 30
    assert_same_run("run", reference("trainer.devices=2"))


def test_a_job_that_was_preempted_ends_when_it_has_finished(cluster, base, workdir):
    """From 24.05 SLURM would queue it once more. Its script's next run may still be requeued."""
    second = " ".join(f'"{word}"' for word in ("run_dir=second", fault("backward@2@SIGUSR1")))
    script = f'#!/bin/sh\nsrun "$@" "{gates(3)}" run_dir=first || exit\nsrun "$@" {second}\n'
    (workdir / "job.sh").write_text(script)
    job = cluster.ask("sbatch", "--parsable", "-p", "grace", "job.sh", *RUN_PY, *base)
    cluster.reach_gate(job, workdir / "first", 3)
    cluster.ask("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    assert (cluster.final_state(job), cluster.restarts(job)) == ("COMPLETED", 2)
    assert (causes("first"), causes("second")) == (["SIGTERM", "finished"], ["SIGUSR1", "finished"])
    assert cluster.field(job, "Requeue") == "0"


def test_a_node_that_a_job_needs_is_not_left_out(cluster, base, workdir):
    argv = ["--nodes=2", ROOT / "examples" / "srun.sbatch", *base, "run_dir=logs/run"]
    harm = [fault("backward@2@SIGKILL*@n2"), "requeue.max_crashes=2"]
    job = cluster.ask("sbatch", "--parsable", "-o", "out", *argv, *harm)
    assert (cluster.final_state(job), cluster.restarts(job)) == ("FAILED", 2)
    assert "failed on n2, but the job needs that node" in (workdir / "out").read_text()
    (summary,) = cluster.status("logs/run")
    assert summary["left_out"] == [] and "failed 3 time(s)" in summary["gave_up"]


def test_a_job_that_fails_before_its_attempt_begins_says_why(cluster, base, reference, workdir):
    rewound(reference(), "rotten", 8)
    (shard,) = workdir.glob("rotten/checkpoints/step_8/model/*.distcp")
    shard.write_bytes(shard.read_bytes()[::-1])  # which its size does not show at submission
    no_way = "hydra.launcher.setup=['export GLOO_SOCKET_IFNAME=nonesuch']"
    apart = ["trainer.num_nodes=2", "requeue.max_crashes=1", no_way, "run_dir=apart"]
    (workdir / "job.sh").write_text(
        '#!/bin/sh\nsrun "$@" ${SLURM_RESTART_COUNT:+sead=1} || baton retry $? edited\n'
    )
    edited = ["job.sh", *RUN_PY, *base, fault("backward@2@SIGUSR1"), "run_dir=edited"]
    jobs = {
        "rotten": cluster.submit(*base, "run_dir=rotten")[0],
        "apart": cluster.submit(*base, *apart)[0],
        "edited": cluster.ask("sbatch", "--parsable", "-o", "out", *edited),
    }
    why = {"rotten": "is whole", "apart": "could not meet", "edited": f"see {workdir}/out"}
    for (name, job), restarts in zip(jobs.items(), (1, 1, 2), strict=True):
        assert (cluster.final_state(job), cluster.restarts(job)) == ("FAILED", restarts)
        (summary,) = cluster.status(name)
        assert summary["state"] == "failed" and why[name] in summary["cause"]
    ends = [(attempt.cause, attempt.crashed_on) for attempt in History(workdir / "apart").read()]
    assert ends == [("no meeting", "")] * 2


def test_a_finished_run_does_not_bring_back_the_job_that_its_successor_failed(
    cluster, base, workdir
):
    harm = fault("backward@2@SIGUSR1", "backward@3@raise*")
    (workdir / "job.sh").write_text(
        '#!/bin/sh\nsrun "$@" run_dir=logs/first && '
        f'srun "$@" run_dir=logs/second "{harm}" || baton retry $?\n'
    )
    job = cluster.ask("sbatch", "--parsable", "job.sh", *RUN_PY, *base)
    assert (cluster.final_state(job), cluster.restarts(job)) == ("FAILED", 2)
    assert causes("logs/first") == ["finished"]
    assert causes("logs/second") == ["SIGUSR1", "error", "error"]
