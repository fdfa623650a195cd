"""Branches on GPUs: in bf16, compiled and sharded."""

import pytest

from tests.gpu.machine import SHORT
from tests.support import assert_same_run

pytestmark = pytest.mark.gpu


def test_a_replayed_cooldown_is_the_run_that_was_planned(gpus, several, base):
    """The parent planned to decay over its last two steps, and the branch decides so at step 3."""
    argv = [*base, *SHORT, "trainer.compile=null", f"trainer.devices={several}", "optimizer=muon"]
    argv += ["scheduler=wsd", "scheduler.warmup_steps=1", "scheduler.decay_fraction=0.4"]
    gpus.baton(*argv, "trainer.max_steps=5", "checkpoint.keep_last=3", "run_dir=planned")
    said = gpus.baton("branch", "planned", "branch.step=3", "branch.cooldown=0.67", "run_dir=run")
    assert "Replaying steps 3 to 3" in said.stderr and "bf16-mixed, compiled" in said.stderr
    assert "decays linearly until step 5" in said.stderr and "bit for bit" not in said.stderr
    assert_same_run("run", "planned")
