"""`objective=dpo` in bf16, through flex attention's mask for documents that fork."""

from functools import partial

import pytest

from tests.gpu.test_training import COMPILED, WITHIN_BUDGET
from tests.gpu.watchers import BUDGET, recorded
from tests.support import assert_same_run, losses, rewound
from tests.training.test_dpo import dpo_run

pytestmark = pytest.mark.gpu


def test_compiled_shards_follow_the_cpu_wait_once_and_resume_exactly(gpus, several, baton, workdir):
    argv = [*dpo_run(workdir), f"datamodule.batch_size={2 * several}"]
    assert baton(*argv, "run_dir=cpu").code == 0
    train = partial(gpus.baton, *argv, COMPILED, f"trainer.devices={several}")
    train("run_dir=whole", BUDGET)
    assert recorded("whole", "budget") == [WITHIN_BUDGET] * several
    assert losses("whole") == pytest.approx(losses("cpu"), abs=0.05)
    rewound("whole", "run", step=2)
    train("run_dir=run")
    assert_same_run("run", "whole")
