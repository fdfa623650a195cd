"""Baton's Trainer beside Lightning's: the same hooks, the same values, the same habits."""

import inspect
from contextlib import suppress
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import checkpoint_connector
from torch.utils.data import DataLoader, TensorDataset

from baton.api import HpcCheckpoint, RequeueEnvironment, Trainer
from baton.errors import InputError
from tests.engine.projects import QUIET, Regressor, fit, fit_through, outcome, project
from tests.support import rows, saved

# Baton saves at other moments than ModelCheckpoint does.
SAVING = ("state_dict", "on_save_checkpoint")
HOOKS = [name for name, _ in inspect.getmembers(Callback, inspect.isfunction) if name[0] != "_"]


def recorder(calls):
    def noting(name):
        def hook(self, trainer, *args, **kwargs):
            calls.append((name, trainer.global_step, trainer.current_epoch, trainer.is_last_batch))

        return hook

    hooks = {name: noting(name) for name in HOOKS if name not in (*SAVING, "load_state_dict")}
    return type("Recorder", (Callback,), hooks)()


class Plain(LightningModule):
    """Draws nothing, so that the two Trainers must agree to the bit."""

    def __init__(self, calls):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        for name, hook in inspect.getmembers_static(LightningModule, inspect.isfunction):
            if name.startswith(("on_", "configure_gradient")) and name not in SAVING:
                setattr(self, name, self._noting(calls, name, hook))

    def _noting(self, calls, name, hook):
        def noted(*args, **kwargs):
            calls.append(f"module {name}")
            return hook(self, *args, **kwargs)

        return noted

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch[0]).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layer(batch[0]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_epochs": 2},
        {"max_steps": 5, "accumulate_grad_batches": 2, "val_check_interval": 3},
        {"max_epochs": 3, "check_val_every_n_epoch": 2, "gradient_clip_val": 0.1},
        {"max_steps": 9, "check_val_every_n_epoch": None, "val_check_interval": 4},
    ],
)
def test_hooks_come_in_lightnings_order_with_its_counters(workdir, arguments):
    def through(kind):
        lightning.seed_everything(0, verbose=False)
        calls, loader = [], DataLoader(TensorDataset(torch.randn(10, 3)), 2)
        module = Plain(calls)
        hooks = {"callbacks": [recorder(calls)], "enable_checkpointing": False}
        trainer = kind(default_root_dir=kind.__module__, **QUIET, **hooks, **arguments)
        trainer.fit(module, loader, loader)
        return calls, module.layer.weight.tolist(), trainer.callback_metrics

    ours, theirs = through(Trainer), through(lightning.Trainer)
    assert len(ours[0]) > 100 and ours == theirs


def test_the_checkpoint_is_a_model_checkpoint_whose_paths_load(workdir):
    saver = HpcCheckpoint(monitor="val_loss", mode="max", keep_last=1)
    trainer = fit("by epoch", "run", callbacks=[saver], max_epochs=4)
    assert trainer.checkpoint_callback is saver and isinstance(saver, ModelCheckpoint)
    scores = {int(row["step"]): float(row["val_loss"]) for row in rows("run") if row["val_loss"]}
    best = max(scores, key=scores.get)
    assert best < 20 and saved("run") == [best, 20] and saver.best_model_score == scores[best]
    assert Path("run/hpc_ckpt_3.ckpt").resolve() == Path(saver.last_model_path)

    last = Regressor.load_from_checkpoint(saver.last_model_path)
    assert torch.equal(last.net[0].weight, trainer.lightning_module.net[0].weight)
    for name, path in (("best", saver.best_model_path), ("last", saver.last_model_path)):
        trainer.validate(ckpt_path=name, dataloaders=project("by epoch")[1][1], verbose=False)
        expected = Regressor.load_from_checkpoint(path).net[0].weight
        assert torch.equal(trainer.lightning_module.net[0].weight, expected)


@pytest.mark.parametrize(("monitor", "warnings"), [("val_los", 1), ("train_loss_epoch", 0)])
def test_a_monitor_that_is_never_logged_gets_one_warning(workdir, capsys, monitor, warnings):
    fit("accumulating", "run", callbacks=[HpcCheckpoint(monitor=monitor)])
    assert capsys.readouterr().err.count(f"no finite value of {monitor} ") == warnings


def test_a_resume_is_announced_once(workdir, monkeypatch):
    said = []
    monkeypatch.setattr(checkpoint_connector, "rank_zero_info", said.append)
    fit_through("hooks", "run", [4])
    assert sum("Restored all states" in line for line in said) == 1


def test_a_users_model_checkpoint_keeps_its_place_and_its_best(workdir):
    def best(run, stops):
        own = {"callbacks": [ModelCheckpoint(monitor="val_loss")]}
        return Path(fit_through("by epoch", run, stops, **own).checkpoint_callback.best_model_path)

    assert best("run", [4, 12]).name == best("whole", []).name
    assert len(list(Path("run").rglob("epoch=*.ckpt"))) == 1


def test_ckpt_path_gives_the_start_and_then_gives_way(workdir):
    module, data, arguments = project("by epoch")
    stock = lightning.Trainer(default_root_dir="stock", **arguments | {"max_epochs": 1})
    stock.fit(module, *data)

    def go_on(run, **limit):
        module, data, arguments = project("by epoch")
        trainer = Trainer(default_root_dir=run, **arguments | limit)
        trainer.fit(module, *data, ckpt_path=stock.checkpoint_callback.best_model_path)
        return outcome(trainer)

    go_on("run", max_epochs=2)
    assert go_on("run") == go_on("whole")
    assert [int(row["step"]) for row in rows("run")] == list(range(6, 16))


def test_under_slurm_the_environment_is_batons(workdir, monkeypatch):
    assert Trainer().requeue_environment is None
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for plugins in (None, SLURMEnvironment(auto_requeue=False)):
        environment = Trainer(plugins=plugins).requeue_environment
        assert isinstance(environment, RequeueEnvironment)
        assert isinstance(environment, SLURMEnvironment)
        assert environment.auto_requeue == (plugins is None)


def test_the_checkpoint_refuses_a_trainer_that_would_never_ask_it(workdir):
    module, data, arguments = project("by epoch")
    with pytest.raises(InputError, match="only under"):
        lightning.Trainer(callbacks=[HpcCheckpoint()], **arguments).fit(module, *data)


def test_fast_dev_run_leaves_nothing(workdir):
    assert fit("by epoch", "run", fast_dev_run=True).global_step == 1
    assert not Path("run").exists()


def test_a_validation_may_come_first_and_each_fit_has_a_folder_and_weights_of_its_own(workdir):
    _, (loader, held_out), _ = project("by epoch")
    first_weights = []
    for _ in range(3):
        module, trainer = Regressor("epoch"), Trainer(seed=5, max_steps=1, **QUIET)
        first_weights.append(module.net[0].weight.sum().item())
        trainer.validate(module, held_out, verbose=False)
        trainer.fit(module, loader)
    assert len(set(first_weights)) == len(list(Path("logs").iterdir())) == 3


def test_a_users_best_outlives_a_logger_that_begins_a_new_version(workdir):
    def best(run, stops):
        for stop in (*stops, 0):
            own = {"callbacks": [ModelCheckpoint(monitor="epoch")], "logger": CSVLogger(run)}
            with suppress(SystemExit):
                return fit("by epoch", run, [stop], **own).checkpoint_callback.best_model_path
        return None

    assert Path(best("run", [7])).name == Path(best("whole", [])).name == "epoch=0-step=5.ckpt"


def test_a_layer_that_the_script_has_unfrozen_stays_so(workdir):
    for epochs, is_trained in ((1, False), (2, True)):
        module, data, arguments = project("by epoch")
        module.net[0].requires_grad_(is_trained)
        Trainer(default_root_dir="run", **arguments | {"max_epochs": epochs}).fit(module, *data)
        assert module.net[0].weight.requires_grad == is_trained
