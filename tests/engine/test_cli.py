"""`LightningCLI(trainer_class=baton.api.Trainer)`."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from baton.api import Trainer
from tests.support import rows

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


class Net(LightningModule):
    stop_at = None

    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if self.global_step + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        return loss

    def test_step(self, batch):
        self.log("test_loss", self.layer(batch).square().mean())

    def train_dataloader(self):
        return DataLoader(torch.arange(64.0).view(16, 4) / 64, 4, shuffle=True)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@pytest.fixture
def cli(workdir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # which LightningCLI sets
        monkeypatch.setenv(name, "0")

    def call(command, run, *options, stop_at=None):
        monkeypatch.setattr(Net, "stop_at", stop_at)
        args = [command, f"--trainer.default_root_dir={run}", *QUIET, *options]
        return LightningCLI(Net, trainer_class=Trainer, seed_everything_default=1, args=args)

    return call


@pytest.mark.parametrize(
    ("logger", "config"), [("true", "run/tensorboard/config.yaml"), ("false", "run/config.yaml")]
)
def test_it_takes_both_trainers_options_and_resumes(cli, logger, config):
    options = ["--trainer.max_epochs=2", "--trainer.log_every_n_steps=1", "--trainer.seed=5"]
    options.append(f"--trainer.logger={logger}")
    whole = cli("fit", "whole", *options)
    with pytest.raises(SystemExit, match="143"):
        cli("fit", "run", *options, stop_at=3)
    resumed = cli("fit", "run", *options)
    assert resumed.trainer.attempt.record.start_step == 3
    assert torch.equal(resumed.model.layer.weight, whole.model.layer.weight)
    assert rows("run") == rows("whole") and len(rows("run")) == 8

    cli("fit", "run", *options, "--trainer.max_epochs=3")
    assert yaml.safe_load(Path(config).read_text())["trainer"]["max_epochs"] == 3


def test_another_command_loads_the_run_and_leaves_its_config(cli):
    fitted = cli("fit", "run", "--trainer.max_steps=2")
    config = Path("run/tensorboard/config.yaml").read_text()
    tested = cli("test", "run", "--ckpt_path=last")
    assert torch.equal(tested.model.layer.weight, fitted.model.layer.weight)
    assert Path("run/tensorboard/config.yaml").read_text() == config


def test_a_config_that_is_the_users_own_is_never_replaced(cli):
    Path("config.yaml").write_text("mine: 1\n")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="to NOT exist"):
            cli("fit", ".", "--trainer.max_steps=1", "--trainer.logger=false")
    assert Path("config.yaml").read_text() == "mine: 1\n"
