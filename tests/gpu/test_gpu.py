"""`make test-gpu`: what only a GPU can show. With no GPU these fail, and do not skip."""

import pytest
import torch

from baton.config.schema import ModelConfig
from baton.model.gpt import GPT
from tests.support import RUN_PY, assert_same_run, column, fault, losses, run_process

pytestmark = pytest.mark.gpu

# Heads of a width that flash attention takes.
ON_GPU = ["trainer.accelerator=cuda", "trainer.compile=null", "model.dim=128", "model.n_heads=2"]


def train(*argv, code=0):
    done = run_process(*RUN_PY, *argv, *ON_GPU)
    assert done.returncode == code, done.stderr
    return done.stderr


def test_bf16_is_the_default_and_follows_fp32(base, workdir):
    assert "bf16-mixed, compiled" in train(*base, "model.dropout=0", "run_dir=fast")
    train(*base, "model.dropout=0", "run_dir=exact", "trainer.precision=32")
    assert losses("fast") == pytest.approx(losses("exact"), abs=0.05)


def test_the_output_head_gets_bf16():
    model = GPT(ModelConfig(n_layers=1, vocab_size=64)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert model.hidden(torch.zeros(1, 8, dtype=torch.long).cuda()).dtype == torch.bfloat16


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("devices", [1, 2])
def test_resume_is_exact(base, workdir, optimizer, devices):
    if devices > max(1, torch.cuda.device_count()):
        pytest.skip("needs two GPUs")
    argv = [*base, f"optimizer={optimizer}", f"trainer.devices={devices}"]
    train(*argv, "run_dir=whole")
    train(*argv, "run_dir=run", fault("backward@6@SIGUSR1"), code=138)
    train(*argv, "run_dir=run")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_nccl_gives_the_one_device_curve(base, workdir, strategy):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs")
    argv = [*base, "model.dropout=0", "trainer.precision=32"]
    train(*argv, "run_dir=one")
    train(*argv, "run_dir=two", "trainer.devices=2", f"trainer.strategy={strategy}")
    assert column("two", "batch_digest") == column("one", "batch_digest")
    assert losses("two") == pytest.approx(losses("one"), abs=1e-3)
