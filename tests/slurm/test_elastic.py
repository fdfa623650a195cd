"""`hydra.launcher.min_nodes`."""

import pytest

from baton.runs.attempts import History
from tests.support import RUN_PY, column, fault, gates, losses, wait_for

pytestmark = pytest.mark.slurm

ONE_OR_TWO = ["trainer.num_nodes=2", "hydra.launcher.min_nodes=1", "model.dropout=0"]


def assert_same_batches(run, reference):
    assert column(run, "batch_digest") == column(reference, "batch_digest")
    assert losses(run) == pytest.approx(losses(reference), abs=1e-4)


def test_each_attempt_takes_the_nodes_that_are_free(cluster, base, reference, workdir):
    run = workdir / "run"
    (job,) = cluster.submit(*base, *ONE_OR_TWO, "trainer.devices=2", "run_dir=run", gates(3, 9))
    cluster.reach_gate(job, run, 3)
    other = cluster.occupy("n1")
    cluster.reach_gate(job, run, 9)
    cluster.ask("scancel", other)
    assert cluster.final_state(other) == "CANCELLED"
    cluster.ask("scancel", "--signal=USR1", job)
    assert cluster.final_state(job) == "COMPLETED"
    taken = [(attempt.nodes, attempt.world_size) for attempt in History(run).read()]
    assert taken == [("n[1-2]", 4), ("n2", 2), ("n[1-2]", 4)]
    assert_same_batches(run, reference("model.dropout=0"))


def test_a_node_that_crashed_is_left_out_and_may_return(cluster, base, reference, workdir):
    harm = fault("backward@6@SIGKILL*@n2", "backward@9@SIGUSR1")
    (job,) = cluster.submit(*base, *ONE_OR_TWO, "run_dir=run", harm)
    assert cluster.final_state(job) == "COMPLETED"
    taken = [(attempt.nodes, attempt.crashed_on) for attempt in History(workdir / "run").read()]
    assert taken == [("n[1-2]", "n2"), ("n1", ""), ("n[1-2]", "")]
    assert "left out" not in cluster.ask(*RUN_PY, "status", "run")
    assert_same_batches("run", reference("model.dropout=0"))


def test_the_advice_to_a_job_whose_other_nodes_went_down_works(own_cluster, base, workdir):
    cluster, harm = own_cluster, fault("backward@3@SIGKILL", "backward@9@gate")
    (job,) = cluster.submit(*base, "run_dir=run", harm)
    cluster.reach_gate(job, workdir / "run", 9)
    assert "left out after a failure: n1" in cluster.ask(*RUN_PY, "status", "run")
    cluster.crash("n2")

    def advice():
        return cluster.ask(*RUN_PY, "status", "run").partition("to allow all: ")[2].split("\n")[0]

    wait_for(advice, seconds=120, pause=2)
    cluster.ask(*advice().split())
    assert cluster.final_state(job) == "COMPLETED"


def test_the_advice_to_a_cancelled_job_of_two_nodes_works(cluster, base, reference, workdir):
    site = ["hydra.launcher.partition=grace", "hydra.launcher.setup=['echo $SLURM_JOB_ID >>ran']"]
    (job,) = cluster.submit(*base, *ONE_OR_TWO, *site, "run_dir=run", gates(3))
    cluster.reach_gate(job, workdir / "run", 3)
    cluster.ask("scancel", job)
    assert cluster.final_state(job) == "CANCELLED"
    advice = (workdir / "run" / "train.log").read_text().partition("again, or: ")[2].splitlines()[0]
    cluster.occupy("n1")
    again = cluster.ask(*advice.split()).split()[2].rstrip(":")
    assert (cluster.field(again, "Partition"), cluster.final_state(again)) == ("grace", "COMPLETED")
    assert (workdir / "ran").read_text().split() == [job, again]
    assert_same_batches("run", reference("model.dropout=0"))


def test_the_request_for_gpus_and_a_minimum_that_is_too_small(gpu_cluster, base, workdir):
    held = ["+hydra.launcher.additional_parameters.hold=true", "hydra.launcher.wait=false"]
    done = gpu_cluster.baton(*base, *ONE_OR_TWO, "trainer.devices=2", *held)
    assert "--nodes=1-2 --gpus-per-node=2 --cpus-per-task=4 " in done.stderr
    per_gpu = ["+hydra.launcher.additional_parameters.cpus-per-gpu=2", "seed=1", held[0]]
    (job,) = gpu_cluster.submit(*base, *ONE_OR_TWO, "trainer.devices=2", *per_gpu)
    assert "--cpus-per-task" not in gpu_cluster.ask("scontrol", "write", "batch_script", job, "-")
    large = ["model=llama_8b", "model.vocab_size=131072", "trainer.activation_checkpointing=true"]
    done = gpu_cluster.baton(*base, *ONE_OR_TWO, "trainer.devices=2", *large, *held)
    assert done.returncode == 2 and "It fits from 2 nodes up" in done.stderr
    assert len(gpu_cluster.ask("squeue", "-h").splitlines()) == 2
