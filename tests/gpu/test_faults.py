"""Old drivers, hidden GPUs and a failing NCCL. The pretend device stands in for each."""

import json
import re

import pytest
import torch

from baton.runs.attempts import History
from tests.gpu.watchers import SURROUNDINGS, recorded

pytestmark = pytest.mark.gpu

RELEASE = torch.__version__.split("+")[0]
PIP_LINE = f"pip install torch=={RELEASE}+cu126 --index-url https://download.pytorch.org/whl/cu126"
OLD_DRIVER = {"PRETEND_DRIVER": "535.104.05"}
BROKEN = {"PRETEND_CUDA": "12.8", "PRETEND_CUDA_ERROR": "Error 802: system not yet initialized"}
ONE_STEP = ("trainer.max_steps=1", "run_dir=run")
NCCL_ERROR = "NCCL error in: NCCLUtils.cpp:77, {}, NCCL version 2.28.9\nLast error:\n{}"


def names_the_remedy(text):
    return all(words in text for words in ("535.104.05", "built for CUDA 13.0", PIP_LINE))


def test_an_old_driver_is_named_before_the_cpu_takes_over(pretend, base):
    said = pretend.baton(*base, *ONE_STEP, **OLD_DRIVER).stderr
    assert names_the_remedy(said) and said.index("Training on the CPU") < said.index("1 x cpu")
    assert names_the_remedy(pretend.baton("generate", "run", "--max_tokens=1", **OLD_DRIVER).stderr)


def test_a_job_that_was_given_gpus_does_not_fall_back(pretend, base, workdir):
    argv = [*base, *ONE_STEP]
    said = pretend.ranks(
        1, 2, *argv, code=2, each=lambda _: OLD_DRIVER | {"SLURM_GPUS_ON_NODE": "2"}
    )
    assert names_the_remedy(said.stderr) and "Traceback" not in said.stderr
    assert names_the_remedy(History(workdir / "run").read()[-1].message)


def test_a_gpu_that_the_build_has_no_kernels_for(pretend, base):
    argv = [*base, *ONE_STEP, "trainer.accelerator=cuda"]
    assert PIP_LINE in pretend.baton(*argv, code=2, PRETEND_CAPABILITY="7.0").stderr


def test_a_build_that_fits_is_not_blamed(pretend, base):
    said = pretend.baton(*base, *ONE_STEP, "trainer.accelerator=cuda", code=2, **BROKEN).stderr
    assert "They fit, but torch says: Error 802" in said and "pip install" not in said


def test_more_ranks_than_gpus(pretend, base):
    said = pretend.baton(*base, *ONE_STEP, "trainer.devices=2", code=2, PRETEND_GPUS="1").stderr
    assert "needs 2 GPU(s) a node, and torch sees 1" in said


def test_a_node_that_has_lost_a_gpu_is_blamed_by_every_rank(pretend, base, workdir):
    def place(rank):
        node = {"SLURM_GPUS_ON_NODE": "2", "SLURMD_NODENAME": f"n{rank // 2}"}
        return node | {"CUDA_VISIBLE_DEVICES": "0" if rank > 1 else None}

    said = pretend.ranks(2, 2, *base, *ONE_STEP, code=1, each=place).stderr
    assert "torch sees 1 of the 2 that SLURM gave" in said
    failures = History(workdir / "run").failures(1)
    assert [(failure.cause, failure.node) for failure in failures] == [("node fault", "n1")] * 4


def test_tasks_that_each_see_only_their_own_gpu(pretend, base):
    """As under `--gpus-per-task` or `--gpu-bind`, here with the GPUs dealt out backwards."""
    argv = [*base, *ONE_STEP, SURROUNDINGS]
    done = pretend.ranks(1, 2, *argv, each=lambda rank: {"CUDA_VISIBLE_DEVICES": str(1 - rank)})
    assert "--gpu-bind=none" in done.stderr
    found = [(f["devices"], f["NCCL_P2P_DISABLE"]) for f in recorded("run", "surroundings")]
    assert found == [(["cuda:0"], "1")] * 2


@pytest.mark.parametrize(
    ("kind", "words", "advice"),
    [
        ("unhandled cuda error", "Cuda failure 2 'out of memory'", "micro_batch_size"),
        ("internal error", "Bootstrap : no socket interface found", "NCCL_DEBUG"),
    ],
)
def test_nccl_fails_in_its_own_words(pretend, base, workdir, kind, words, advice):
    error = {"PRETEND_NCCL_ERROR": NCCL_ERROR.format(kind, words)}
    said = pretend.baton(*base, *ONE_STEP, "trainer.devices=2", code=1, **error).stderr
    assert words in said and advice in said
    assert "lost contact" not in said and "Traceback" not in said
    (attempt,) = History(workdir / "run").read()
    assert attempt.cause == "error" and words in attempt.message


def test_the_doctor_blames_the_driver(pretend):
    argv = ["doctor", "--json", "experiment=debug", "trainer.accelerator=cuda"]
    checks = {c["check"]: c for c in json.loads(pretend.baton(*argv, code=1, **OLD_DRIVER).stdout)}
    assert not checks["torch and GPUs"]["ok"] and names_the_remedy(
        checks["torch and GPUs"]["detail"]
    )
    assert checks["run folder: locks"]["ok"] and "cache: locks" not in checks
    assert "Not checked" in checks["exact resume"]["detail"]


def test_the_doctor_does_not_wait_for_an_nccl_that_hangs(pretend):
    argv = ["doctor", "experiment=debug", "trainer.devices=2", "trainer.rendezvous_minutes=0.2"]
    report = pretend.baton(*argv, code=1, PRETEND_NCCL_ERROR="hang").stdout
    assert re.search(r"^FAIL +ranks .*their\s+first\s+collective", report, re.MULTILINE)
