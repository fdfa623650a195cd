"""Training on pretend GPUs that SLURM hands out, and the doctor as a job."""

import json
import shlex
import signal

import pytest

from baton.runs.attempts import History
from tests.gpu.machine import SHORT, pretend_gpus
from tests.gpu.watchers import SURROUNDINGS, recorded
from tests.slurm.cluster import SUBMIT, spelt_out
from tests.support import RUN_PY, assert_same_run, fault, started, wait_for

pytestmark = pytest.mark.slurm


def test_two_nodes_of_gpus_are_requeued_with_nothing_exported(gpu_cluster, base, workdir):
    """Four pretend GPUs under HSDP, asked for by task. The job runs the code that was submitted."""
    cluster, run = gpu_cluster, workdir / "run"
    argv = [*base, *SHORT, "trainer.strategy=hsdp", "optimizer=muon"]
    pretend_gpus(4).ranks(2, 2, *argv, "run_dir=whole")

    (workdir / "mine.py").write_text("from lightning.pytorch import Callback")
    exported = {k: v for k, v in pretend_gpus().variables.items() if k != "CUDA_VISIBLE_DEVICES"}
    setup = shlex.join(["export", "OMP_NUM_THREADS=1", *(f"{k}={v}" for k, v in exported.items())])
    argv += spelt_out("trainer.num_nodes=2 trainer.devices=2 L.gpus_per_task=1 A.export=NONE")
    argv += [f'hydra.launcher.setup=["{setup}"]', "+callbacks.mine._target_=mine.Callback"]
    (job,) = cluster.submit(*argv, "run_dir=run", fault("backward@3@gate"), SURROUNDINGS)
    (workdir / "mine.py").write_text("raise SystemExit('the edited module ran')")
    cluster.until(job, (run / ".fault_backward_3_gate_0").exists)
    script = cluster.ask("scontrol", "write", "batch_script", job, "-")
    assert "--gpu-bind=none" in script and "export BATON_CACHE=" in script
    cluster.ask("scancel", "--signal=USR1", job)

    assert (cluster.final_state(job), cluster.restarts(job)) == ("COMPLETED", 1)
    assert [attempt.cause for attempt in History(run).read()] == ["SIGUSR1", "finished"]
    devices = [found["devices"] for found in recorded(run, "surroundings")]
    assert devices == [["cuda:0"], ["cuda:1"]] * 2
    assert_same_run(run, "whole")


def test_a_node_whose_cuda_does_not_start_is_avoided(gpu_cluster, base, workdir):
    """CUDA is broken on the node that the job comes back to after a warning."""
    cluster = gpu_cluster
    exported = {k: v for k, v in pretend_gpus().variables.items() if k != "CUDA_VISIBLE_DEVICES"}
    exported["PATH"] = f"{cluster.folder}/bin:{exported['PATH']}"
    (workdir / "setup.sh").write_text(
        shlex.join(["export", *(f"{k}={v}" for k, v in exported.items())])
        + '\n[ "$SLURM_RESTART_COUNT" = 1 ] && echo $SLURMD_NODENAME >broken'
        + '\ngrep -qsx $SLURMD_NODENAME broken && export PRETEND_CUDA_ERROR="Error 802"\n'
    )
    argv = [*base, *SHORT, "run_dir=run", "hydra.launcher.setup=['. ./setup.sh']"]
    (job,) = cluster.submit(*argv, fault("backward@3@SIGUSR1"))
    assert cluster.final_state(job) == "COMPLETED"
    _, broken, last = attempts = History(workdir / "run").read()
    assert [attempt.cause for attempt in attempts] == ["SIGUSR1", "node fault", "finished"]
    assert "Error 802" in broken.message and broken.left_out == [broken.nodes] != [last.nodes]


def test_the_doctor_as_a_job(gpu_cluster, workdir):
    variables = pretend_gpus().variables
    variables["PATH"] = f"{gpu_cluster.folder}/bin:{variables['PATH']}"
    argv = ["doctor", "--json", "--quick", *SUBMIT[:2], "experiment=debug", "trainer.num_nodes=2"]
    printed = gpu_cluster.ask(*RUN_PY, *argv, "datamodule.seq_len=8", **variables)
    details = {check["check"]: check["detail"] for check in json.loads(printed)}
    assert "2 ranks on 2 node(s) met over NCCL" in details["ranks"]
    assert "requeued by SLURM" in details["exact resume"]
    assert not list(workdir.iterdir())


def test_the_doctor_finds_a_job_that_cannot_be_requeued(gpu_cluster, baton, monkeypatch):
    for name, value in gpu_cluster.variables.items():
        monkeypatch.setenv(name, value)
    options = spelt_out("--quick trainer.accelerator=cpu A.no-requeue=true")
    result = baton("doctor", "--json", SUBMIT[1], "experiment=debug", *options)
    (failed,) = (check for check in json.loads(result.out) if not check["ok"])
    assert (result.code, failed["check"]) == (1, "exact resume")
    assert "ask the administrators" in failed["detail"] and "disabled" in failed["detail"]


def test_the_doctor_begins_with_a_refusal_of_its_job(gpu_cluster, baton, monkeypatch):
    for name, value in gpu_cluster.variables.items():
        monkeypatch.setenv(name, value)
    result = baton("doctor", "--json", SUBMIT[1], "experiment=debug", *spelt_out("L.partition=no"))
    first = json.loads(result.out)[0]
    assert (first["check"], first["ok"]) == ("short run", False) and "partition" in first["detail"]


def test_an_interrupted_doctor_takes_its_job_and_its_files_along(gpu_cluster, workdir):
    argv = ["doctor", SUBMIT[1], "experiment=debug", *spelt_out("A.hold=true")]
    with started(*RUN_PY, *argv, **gpu_cluster.variables) as doctor:
        wait_for(lambda: "is queued" in doctor.stderr.readline(), pause=0)
        doctor.send_signal(signal.SIGTERM)
        assert doctor.wait(60) == 143
    assert not gpu_cluster.ask("squeue", "-h") and not list(workdir.iterdir())
