"""What is asked of a real SLURM whose nodes have 4 CPUs, 16 GiB and two GPUs to hand out."""

import math
import re

import pytest

from tests.slurm.cluster import SUBMIT, spelt_out

pytestmark = pytest.mark.slurm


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
