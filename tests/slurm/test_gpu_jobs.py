"""What is asked of a real SLURM whose nodes have 4 CPUs, 16 GiB and two GPUs to hand out."""

import json
import math
import re
import shlex
import signal

import pytest

from baton.runs.attempts import History
from tests.gpu.machine import SHORT, pretend_gpus
from tests.gpu.watchers import SURROUNDINGS, recorded
from tests.support import RUN_PY, assert_same_run, fault, started, wait_for

pytestmark = pytest.mark.slurm

SUBMIT = ("-m", "hydra/launcher=submitit_slurm", "hydra.launcher.wait=false", "experiment=debug")


def spelt_out(overrides):
    """`L.` is the launcher, and `A.` its additional parameters."""
    overrides = overrides.replace("A.", "+L.additional_parameters.")
    return overrides.replace("L.", "hydra.launcher.").split()


@pytest.fixture
def request_for(gpu_cluster, baton, monkeypatch):
    """Submit a held job. Returns what was said, and the job as SLURM understood it."""
    for name, value in gpu_cluster.variables.items():
        monkeypatch.setenv(name, value)

    def submit(overrides):
        result = baton(*SUBMIT, *spelt_out(f"A.hold=true L.prepare=false {overrides}"))
        assert result.code == 0, result.err
        shown = gpu_cluster.ask("scontrol", "show", "job", result.out.split()[2].rstrip(":"))
        job = dict(re.findall(r"(\S+?)=(\S+)", shown))
        gpus = [job[key] for key in ("TresPerNode", "TresPerTask") if key in job]
        memory = job.get("MemPerTres") or job.get("MinMemoryNode") or job["MinMemoryCPU"] + "/CPU"
        asked = job["NumTasks"], ",".join(gpus), job["CPUs/Task"], memory
        return result.err, " ".join(asked).replace("gres:", "")

    return submit


@pytest.mark.parametrize(
    ("overrides", "expected"),  # tasks, GPUs, CPUs a task, memory
    [
        ("", "1 gpu:1 2 6G"),
        ("trainer.devices=2 trainer.num_nodes=2", "4 gpu:2 2 11G"),
        ("L.gpus_per_node=2", "2 gpu:2 2 11G"),
        ("L.gpus_per_node=h100:2", "2 gpu:h100:2 2 11G"),
        ("L.gres=gpu:h100:2", "2 gpu:h100:2 2 11G"),
        ("L.gres=gpu:h100", "1 gpu:h100 2 6G"),
        ("L.gres=lscratch:100", "1 gpu:1,lscratch:100 2 6G"),
        ("L.gres='lscratch:100,gpu:2'", "2 lscratch:100,gpu:2 2 11G"),
        ("L.gpus_per_task=1 trainer.devices=2", "2 gpu:1 2 11G"),
        ("A.gres=gpu:2", "2 gpu:2 2 11G"),
        ("A.gpus-per-node=h100:2", "2 gpu:h100:2 2 11G"),
        ("A.gpus_per_node=2 trainer.devices=auto", "2 gpu:2 2 11G"),
        ("A.gpus=4 trainer.num_nodes=2", "4 gpu:2 2 11G"),
        ("A.ntasks-per-node=2 A.nodes=2", "4 gpu:2 2 11G"),
        # What the user states wins.
        ("L.cpus_per_task=3 L.mem_gb=1", "1 gpu:1 3 1G"),
        ("A.cpus-per-task=1 L.mem_per_cpu=2G", "1 gpu:1 1 2G/CPU"),
        ("A.gpus-per-node=2 trainer.devices=1", "1 gpu:2 2 6G"),
        ("A.mem=null A.cpus-per-task=null", "1 gpu:1 1 100M/CPU"),
        ("L.gpus_per_node=0", "1  1 100M/CPU"),
        ("trainer.accelerator=cpu", "1  1 100M/CPU"),
        # No less than the site would have given, and no more than it allows. A held job shows
        # the cluster's default: SLURM puts DefMemPerGPU in its place when the job starts.
        ("L.partition=capped", "1 gpu:1 1 100M/CPU"),
        ("L.partition=thin", "1 gpu:1 2 2000M"),
        ("L.partition=capped experiment=fineweb_1b model.vocab_size=300", "1 gpu:1 1 12000M"),
        ("L.partition=roomy L.cpus_per_task=1", "1 gpu:1 1 6G"),
        ("L.partition=roomy L.cpus_per_gpu=2", "1 gpu:1 1 4000M/CPU"),
        ("L.partition=roomy L.cpus_per_task=1 A.exclusive=true", "1 gpu:1 1 4000M/CPU"),
    ],
)
def test_the_request(request_for, overrides, expected):
    said, asked = request_for(overrides)
    assert asked == expected
    assert len(re.findall("^Requesting --nodes=", said, re.MULTILINE)) == 1


def test_sbatchs_own_variables_count_as_stated(request_for, monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:2")
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "3G")
    said, asked = request_for("")
    assert asked == "2 gpu:2 2 3G"
    assert "--ntasks-per-node=2 --gres=gpu:2 --cpus-per-task=2 --mem=3G --time=60\n" in said
    assert "warning" not in said
    said, asked = request_for("L.gres=gpu:h100:2 seed=1")
    assert asked == "2 gpu:2 2 3G" and said.count("over your --gres=gpu:h100:2") == 1


def test_the_memory_is_what_plan_shows_and_a_shortfall_is_said(request_for, baton):
    model = "experiment=fineweb_124m model.vocab_size=50257"
    plan = baton("plan", *model.split()).out
    gibibytes = float(re.search(r"Host memory a node +(\S+) GB", plan)[1]) * 1e9 / 2**30
    assert request_for(model)[1] == f"1 gpu:1 2 {math.ceil(gibibytes)}G" and gibibytes > 8
    said, asked = request_for("experiment=fineweb_1b model.vocab_size=50257")
    assert asked == "1 gpu:1 2 16G" and "may need 20 GiB" in said


def test_a_refusal_of_memory_that_baton_added_gives_the_way_out(request_for, baton):
    """Only sbatch reads `--part`: the job lands elsewhere, as where a site chooses partitions."""
    large = "experiment=fineweb_1b model.vocab_size=300 trainer.accelerator=cuda A.part=capped"
    refused = baton(*SUBMIT, *spelt_out(f"L.prepare=false {large}"))
    assert refused.code == 2 and "Memory required by task" in refused.err
    way_out = refused.err.split()[-1].rstrip(".")
    assert request_for(f"{large} {way_out}")[1].endswith("100M/CPU")


def test_gpus_that_no_node_has_are_pointed_out(request_for, baton):
    said = baton(*SUBMIT, *spelt_out("A.hold=true L.prepare=false L.gres=gpu:a100:2 seed=1")).err
    assert "--cpus-per-task=2" in said and "CPU count" not in said
    assert (
        "they have gpu:h100:2" in request_for("trainer.devices=4 L.cpus_per_task=1 L.mem_gb=1")[0]
    )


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
    argv = ["doctor", "--json", *SUBMIT[:2], "experiment=debug", "trainer.num_nodes=2"]
    printed = gpu_cluster.ask(*RUN_PY, *argv, "datamodule.seq_len=8", **variables)
    details = {check["check"]: check["detail"] for check in json.loads(printed)}
    assert "2 ranks on 2 node(s) met over NCCL" in details["ranks"]
    assert "requeued by SLURM" in details["exact resume"]
    assert "MFU 0.0%" in details["speed, deterministic"]
    assert not list(workdir.iterdir())


def test_the_doctor_finds_a_job_that_cannot_be_requeued(gpu_cluster, baton, monkeypatch):
    for name, value in gpu_cluster.variables.items():
        monkeypatch.setenv(name, value)
    options = spelt_out("trainer.accelerator=cpu A.no-requeue=true")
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
