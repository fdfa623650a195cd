"""Post-training as a job on a real SLURM."""

import pytest

from tests.support import RUN_PY, assert_same_run, causes, fault

pytestmark = pytest.mark.slurm


def test_a_sharded_adapter_with_a_teacher_is_requeued_exactly(cluster, base, reference, workdir):
    argv = [word for word in base if "dropout" not in word]
    argv += [f"init_from={reference()}", "adapter=lora", "trainer.max_steps=6", "trainer.devices=2"]
    argv += ["objective=distill", f"objective.teacher={reference('seed=1')}"]
    cluster.ask(*RUN_PY, *argv, "run_dir=whole")
    (job,) = cluster.submit(*argv, "run_dir=run", fault("backward@3@SIGUSR1"))
    assert cluster.final_state(job) == "COMPLETED"
    assert causes("run") == ["SIGUSR1", "finished"]
    assert "fsdp" in (workdir / "run" / "train.log").read_text()
    assert_same_run("run", "whole")
