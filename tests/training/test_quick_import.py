import sys

import pytest

from tests.support import run_process

AFTER_A_RUN = """
import sys
from baton.cli import dispatch

dispatch(["experiment=debug", "trainer.max_steps=2"])
unneeded = {"transformers", "scipy", "matplotlib", "torchmetrics.functional"} & set(sys.modules)
assert not unneeded, unneeded
"""
A_METRIC = """
import torch
from lightning.pytorch.core import module
from torchmetrics.classification import BinaryAccuracy
from torchmetrics import Accuracy, Metric

accuracy = Accuracy("binary")
assert type(accuracy) is BinaryAccuracy and module.Metric is Metric and isinstance(accuracy, Metric)
assert accuracy(torch.tensor([1, 0]), torch.tensor([1, 1])) == 0.5
assert accuracy.plot()[1].lines[0].get_ydata() == 0.5
"""
# Nothing here asks for the rest of torchmetrics.
AN_OWN_METRIC = """
import torch
from torchmetrics import Metric

class Half(Metric):
    def update(self): ...
    def compute(self): ...

assert Half()._plot(torch.tensor(0.5))[1].lines[0].get_ydata() == 0.5
"""


@pytest.mark.slow
@pytest.mark.parametrize("use", [A_METRIC, AN_OWN_METRIC], ids=["stock", "own"])
def test_a_run_imports_no_metrics_and_a_user_still_can(workdir, use):
    done = run_process(sys.executable, "-c", AFTER_A_RUN + use)
    assert done.returncode == 0, done.stderr
