"""Branches on GPUs: in bf16, compiled and sharded."""

import pytest

from tests.gpu.machine import SHORT
from tests.support import assert_same_run

pytestmark = pytest.mark.gpu


def test_a_replayed_cooldown_is_the_run_that_was_planned(gpus, several, base, workdir):
    argv = [*base, *SHORT, "trainer.compile=null", f"trainer.devices={several}", "optimizer=muon"]
    argv += ["scheduler.warmup_steps=1", "trainer.max_steps=4"]
    gpus.baton(*argv, "scheduler=constant", "run_dir=parent")
    gpus.baton(*argv, "scheduler=wsd", "scheduler.decay_fraction=0.25", "run_dir=planned")
    said = gpus.baton("branch", "parent", "branch.step=3", "branch.cooldown=0.3", "run_dir=run")
    assert "Replaying steps 3 to 3" in said.stderr and "bf16-mixed, compiled" in said.stderr
    assert "bit for bit" not in said.stderr
    assert_same_run("run", "planned")
