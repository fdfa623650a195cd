"""Runs that wait in the queue."""

import shutil

import pytest

from tests.support import ROOT, RUN_PY, assert_same_run, fault, saved, wait_for

pytestmark = pytest.mark.slurm

HELD = "+hydra.launcher.additional_parameters.hold=true"


def test_a_queued_run_is_taken_and_a_cancelled_one_can_be_resumed(
    cluster, base, reference, workdir
):
    done = cluster.baton(*base, "seed=0,1,2", "run_dir=seed${seed}", HELD, "hydra.launcher.wait=0")
    cancelled, queued, _ = (line.split()[2].rstrip(":") for line in done.stdout.splitlines())
    for by_hand in ([*base, "seed=1", "run_dir=seed1"], ["resume", "seed1", "trainer.devices=2"]):
        refused = cluster.run(*RUN_PY, *by_hand)
        assert refused.returncode == 2 and f"`scancel {queued}`" in refused.stderr
    shutil.copytree("seed1", "copy")
    assert cluster.run(*RUN_PY, "resume", "copy", "trainer.max_steps=1").returncode == 0
    cluster.ask("scontrol", "release", queued)
    assert cluster.final_state(queued) == "COMPLETED" and saved("seed1")[-1] == 16

    cluster.ask("scancel", cancelled)
    cluster.ask(*RUN_PY, "resume", "seed0")
    assert_same_run("seed0", reference())


def test_retry_finds_a_run_in_log_dir_which_stays_taken_between_attempts(cluster, base, workdir):
    argv = [*base, "log_dir=disk", fault("backward@6@SIGKILL")]
    job = cluster.ask("sbatch", "--parsable", ROOT / "examples" / "srun.sbatch", *argv)
    # Not `cluster.until`, which would let the job start again before it can be held.
    wait_for(lambda: cluster.restarts(job) and cluster.field(job, "State") == "PENDING", 240, 0.4)
    cluster.ask("scontrol", "hold", job)
    assert f"as SLURM job {job}." in cluster.run(*RUN_PY, *argv).stderr
    assert "queued" in cluster.ask(*RUN_PY, "status") and not (workdir / "logs").exists()


def test_a_fixed_sweep_dir_gets_each_submissions_own_code(cluster, base, workdir):
    for seed, code in ((1, "code"), (2, "code_2")):
        (job,) = cluster.submit(*base, f"seed={seed}", "hydra.sweep.dir=jobs", HELD)
        script = cluster.ask("scontrol", "write", "batch_script", job, "-")
        assert f"PYTHONPATH={workdir}/jobs/{code}$" in script
