"""Three replicas, which is where the order of a sum begins to matter."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.end_to_end.test_ranks import PORTABLE, assert_close_run
from tests.own_code.mine import Net
from tests.support import assert_same_run, fault, saved, weights

pytestmark = pytest.mark.usefixtures("workdir")


class Freezer(Callback):
    """One block is frozen after the first step, and the other has a weight that is not used."""

    def on_train_batch_start(self, trainer, module, *args):
        module.model.blocks[0].requires_grad_(trainer.global_step == 0)
        module.model.blocks[1].unused = nn.Parameter(module.model.norm.weight.detach().clone())

    def on_train_batch_end(self, trainer, module, *args):
        del module.model.blocks[1].unused


@pytest.mark.slow
def test_they_learn_what_one_rank_does_and_resume_exactly(stoppable, base, reference):
    shared = (*PORTABLE, "trainer.max_steps=5", f"+callbacks.mine._target_={__name__}.Freezer")
    argv = [*base, *shared, "trainer.devices=3", "trainer.strategy=ddp"]
    assert stoppable(*argv, "run_dir=whole").code == 0
    assert_close_run("whole", reference(*shared))
    stop = fault("backward@2@SIGTERM@2")
    assert (stoppable(*argv, "run_dir=run", stop).code, saved("run")) == (143, [2])
    assert stoppable(*argv, "run_dir=run", stop).code == 0
    assert_same_run("run", "whole")


class Looped(Net):
    """Each layer runs twice under reentrant checkpointing, so its gradient comes in two parts.

    `places` is never used.
    """

    def forward(self, tokens):
        x = self.tokens(tokens)
        for layer in [*self.layers] * 2:
            x = checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)
        return self.head(x)


@pytest.mark.slow
def test_a_gradient_that_comes_twice_is_averaged_whole(baton):
    argv = ["experiment=debug", "trainer.max_steps=3", f"+model._target_={__name__}.Looped"]
    assert baton(*argv, "run_dir=one").code == 0
    assert baton(*argv, "run_dir=two", "trainer.devices=2", "trainer.strategy=ddp").code == 0
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=1e-5)
