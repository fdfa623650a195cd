"""Distillation on the device: in bf16, sharded and compiled."""

from pathlib import Path

import pytest

from tests.models.tiny import save_tiny
from tests.support import column

pytestmark = pytest.mark.gpu


def test_a_sharded_teacher_and_student_follow_the_cpu(gpus, several, baton):
    save_tiny(Path("teacher"), "gemma2", head_dim=8, final_logit_softcapping=0.7)
    argv = ["experiment=debug", "trainer.max_steps=2", "datamodule.val_tokens=512"]
    argv += ["model.n_layers=1", "trainer.sample_tokens=0", "objective=distill"]
    argv += ["objective.teacher=teacher", "objective.temperature=2"]
    assert baton(*argv, "run_dir=cpu").code == 0
    gpus.baton(*argv, f"trainer.devices={several}", "trainer.compile=true", "run_dir=gpu")
    for name in ("train/loss", "train/divergence", "grad_norm", "val/divergence"):
        found, expected = ([float(x) for x in column(run, name) if x] for run in ("gpu", "cpu"))
        assert found == pytest.approx(expected, rel=0.03), name
