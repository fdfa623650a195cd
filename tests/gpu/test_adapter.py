"""An adapter on the device: a base in 16 bits, compiled blocks, FSDP and exact resume."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from baton.models.adapters import adapter_off
from tests.models.tiny import random_tokens, save_tiny
from tests.support import assert_same_run, losses, rewound

pytestmark = pytest.mark.gpu

LORA = ["experiment=debug", "init_from=published", "adapter=lora", "optimizer.lr=0.01"]
LORA += ["trainer.max_steps=3", "checkpoint.every_n_steps=2", "scheduler.warmup_steps=0"]
LORA += ["datamodule.seq_len=32", "datamodule.val_tokens=64", "trainer.sample_tokens=2"]
ON_GPU = ["trainer.compile=true", f"+callbacks.base={{_target_:{__name__}.CheckBase}}"]


class CheckBase(Callback):
    """Before each step, the base has 16 bits, and gives the logits that it first gave."""

    def on_train_batch_start(self, trainer, module, *args):
        kinds = {(each.requires_grad, each.dtype) for each in module.parameters()}
        assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
        with trainer.precision_plugin.forward_context(), adapter_off(module.network):
            logits = module(random_tokens(1, 8).to(module.device)).cpu()
        first = Path(f"base_{trainer.global_rank}.pt")
        if not first.exists():
            torch.save(logits, first)
        assert torch.equal(logits, torch.load(first))


def test_one_gpu_follows_the_cpu_with_dora(gpus, baton):
    save_tiny(Path("published"))
    assert baton(*LORA, "adapter.dora=true", "run_dir=cpu").code == 0
    gpus.baton(*LORA, *ON_GPU, "adapter.dora=true", "run_dir=gpu")
    assert losses("gpu") == pytest.approx(losses("cpu"), abs=0.02)


def test_sharded_gpus_resume_exactly(gpus, several):
    save_tiny(Path("published"))
    sharded = [f"trainer.devices={several}", "trainer.activation_checkpointing=true"]
    train = partial(gpus.baton, *LORA, *ON_GPU, *sharded, "adapter.dropout=0.1")
    train("run_dir=whole")
    rewound("whole", "run", 2)
    assert "resuming from step 2" in train("run_dir=run").stderr
    assert_same_run("run", "whole")
