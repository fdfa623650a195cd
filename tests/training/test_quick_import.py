import sys

from tests.support import run_process

AFTER_A_RUN = """
import sys
from baton.cli import dispatch

dispatch(["experiment=debug", "trainer.max_steps=2"])
unneeded = {"transformers", "scipy", "torchmetrics.functional"} & set(sys.modules)
assert not unneeded, unneeded

import torch
from lightning.pytorch.core import module
from torchmetrics.classification import BinaryAccuracy
from torchmetrics import Accuracy, Metric

accuracy = Accuracy("binary")
assert type(accuracy) is BinaryAccuracy and module.Metric is Metric and isinstance(accuracy, Metric)
assert accuracy(torch.tensor([1, 0]), torch.tensor([1, 1])) == 0.5
"""


def test_a_run_imports_no_metrics_and_a_user_still_can(workdir):
    done = run_process(sys.executable, "-c", AFTER_A_RUN)
    assert done.returncode == 0, done.stderr
