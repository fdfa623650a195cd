"""Small Lightning projects that are no language models. `python -m` runs one by its name."""

import json
import os
import random
import signal
import sys
from collections import defaultdict, deque
from pathlib import Path

import lightning
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule, callbacks
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset
from torchmetrics import Metric

from baton.api import Trainer

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
ITEMS, BATCH = 28, 4


def augmented(index):
    """With a draw from each of the three global generators."""
    x = torch.full((3,), index / ITEMS) + torch.rand(3) + np.random.rand() + random.random()
    return x, x.sum(0, keepdim=True).sin()


class Points(Dataset):
    def __len__(self):
        return ITEMS

    def __getitem__(self, index):
        return augmented(index)


class Flow(IterableDataset):
    def __iter__(self):
        return map(augmented, random.sample(range(ITEMS), ITEMS))


class CountingSampler(Sampler):
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __len__(self):
        return ITEMS

    def __iter__(self):
        return iter(self.rng.permutation(ITEMS).tolist())


class Place:
    """A loader that keeps its own place."""

    def __init__(self):
        self.epoch = self.position = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(ITEMS), ITEMS)
        while self.position < ITEMS:
            self.position += BATCH
            indices = order[self.position - BATCH : self.position]
            yield [*map(torch.stack, zip(*map(augmented, indices), strict=True))]
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class SizedPlace(Place):
    def __len__(self):
        return ITEMS // BATCH


class PlaceModule(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.place = Place()

    def train_dataloader(self):
        return type("Batches", (), {"__iter__": lambda _: iter(self.place)})()

    def val_dataloader(self):
        return DataLoader(Points(), 14)

    def state_dict(self):
        return self.place.state_dict()

    def load_state_dict(self, state):
        self.place.load_state_dict(state)


class LatePlace(Place):
    """Counts a batch only when the next is asked for, so its state lags."""

    def __iter__(self):
        order = random.sample(range(ITEMS), ITEMS)
        for start in range(self.position, ITEMS, BATCH):
            yield [*map(torch.stack, zip(*map(augmented, order[start:][:BATCH]), strict=True))]
            self.position += BATCH
        self.position = 0


class SavesItsSampler(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.sampler, self.batches = CountingSampler(), 0

    def train_dataloader(self):
        return DataLoader(Points(), BATCH, sampler=self.sampler)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += 1
        return batch[0], batch[1] + self.batches / 100

    def state_dict(self):
        return {"rng": self.sampler.rng.get_state(), "batches": self.batches}

    def load_state_dict(self, state):
        self.sampler.rng.set_state(state["rng"])
        self.batches = state["batches"]


class Redrawn(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Subset(Points(), torch.randperm(ITEMS)), BATCH)


class MeanSquaredError(Metric):
    """The stock one would cost each process of these tests the import of all torchmetrics."""

    def __init__(self):
        super().__init__()
        self.add_state("sum_squared_error", torch.zeros(1), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, prediction, target):
        self.sum_squared_error += (prediction - target).square().sum()
        self.total += target.numel()

    def compute(self):
        return self.sum_squared_error / self.total


class Regressor(LightningModule):
    def __init__(self, schedule="step"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.error = MeanSquaredError()
        self.register_buffer("seen", torch.zeros((), dtype=torch.int32), persistent=False)
        self.register_buffer("flags", torch.zeros(2, dtype=torch.bool))

    @property
    def synced(self):
        return {"sync_dist": self.device.type == "cpu"}  # the pretend NCCL cannot average a count

    def loss(self, batch):
        x, y = batch["a"] if isinstance(batch, dict) else batch
        return F.mse_loss(self.net(x), y + 1e-3 * self.seen + self.flags[0])

    def training_step(self, batch, batch_idx):
        self.seen += 1
        self.flags[0] = random.random() < 0.1
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=BATCH, **self.synced)
        self.error(loss.detach(), torch.zeros_like(loss))
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), **self.synced)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        if self.hparams.schedule == "step":
            steps = self.trainer.estimated_stepping_batches
            stepping = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps)}
            stepping["interval"] = "step"
        elif self.hparams.schedule == "epoch":
            stepping = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)}
        else:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            stepping = {"scheduler": plateau, "monitor": "train_loss_epoch"}
        return {"optimizer": optimizer, "lr_scheduler": stepping}


class Rivals(Regressor):
    """Two optimizers, of which one gathers the gradients of three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        loss = self.loss(batch) + self.critic(torch.randn(1, device=self.device)).square().sum()
        self.manual_backward(loss)
        first.step()
        first.zero_grad()
        self.lr_schedulers().step()
        if batch_idx % 3 == 2:
            second.step()
            second.zero_grad()
        self.log("train_loss", loss)

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net.parameters(), 0.05)
        second = torch.optim.SGD(self.critic.parameters(), 0.05, momentum=0.9)
        return [first, second], [lr_scheduler.ExponentialLR(first, 0.9)]


class Grows(Regressor):
    """Its hooks add a submodule, and later a group of parameters."""

    def on_fit_start(self):
        self.teacher = nn.Linear(1, 1)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[1:].parameters(), 0.05)


class ShardsItself(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


class Nudge(Callback):
    """Resets its state at each start, as much code does, and draws numbers in its hooks."""

    def on_train_start(self, trainer, module):
        self.window, self.counts = deque(maxlen=3), defaultdict(int)

    def on_train_epoch_start(self, trainer, module):
        self.counts["epochs"] += 1
        self.counts["batches"] = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.counts["batches"] += 1
        self.window.append(np.random.rand(2) + random.random() + float(torch.rand(())))
        module.net[0].bias.data += 0.01 * float(sum(self.window).sum() / sum(self.counts.values()))

    def state_dict(self):
        return {"window": self.window, "counts": self.counts, "where": Path("here")}

    def load_state_dict(self, state):
        self.window, self.counts = state["window"], state["counts"]


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[0])


class SignalAt(Callback):
    """Signals the last rank, and its loader's workers as SLURM would, in the given batches."""

    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_start(self, trainer, *args):
        is_last_rank = trainer.global_rank + 1 == trainer.world_size
        if trainer.fit_loop.total_batch_idx + 1 in self.batches and is_last_rank:
            os.kill(os.getpid(), signal.SIGUSR1)


def shuffled(**options):
    return DataLoader(Points(), BATCH, shuffle=True, **options)


def project(name):
    """A module, what it is fitted on, and the Trainer's arguments."""
    lightning.seed_everything(1, verbose=False)
    held_out = DataLoader(Points(), 14)
    ema, every_third = callbacks.EMAWeightAveraging(decay=0.5), {"val_check_interval": 3}
    module, loader, arguments = {
        "workers": lambda: (Regressor(), shuffled(num_workers=2), {}),
        "persistent": lambda: (Regressor(), shuffled(num_workers=1, persistent_workers=True), {}),
        "own generator": lambda: (Regressor(), shuffled(generator=torch.Generator()), {}),
        "own sampler": lambda: (
            Regressor(),
            DataLoader(Points(), BATCH, None, CountingSampler()),
            {},
        ),
        "accumulating": lambda: (
            Regressor(),
            shuffled(),
            {"accumulate_grad_batches": 2} | every_third,
        ),
        "by epoch": lambda: (Regressor("epoch"), shuffled(), {"limit_train_batches": 5}),
        "plateau": lambda: (Regressor("plateau"), shuffled(), {"max_steps": 18}),
        "manual": lambda: (Rivals(), shuffled(), {}),
        "stateful": lambda: (Regressor("epoch"), Place(), {}),
        "sized stateful": lambda: (Regressor("epoch"), SizedPlace(), {}),
        "datamodule": lambda: (Regressor("epoch"), PlaceModule(), {}),
        "iterable": lambda: (Regressor("epoch"), DataLoader(Flow(), BATCH, num_workers=1), {}),
        "two loaders": lambda: (Regressor(), {"a": shuffled(), "b": shuffled()}, {}),
        "hooks": lambda: (Regressor(), shuffled(), {"callbacks": [Nudge(), Unfreeze(), ema]}),
        "late state": lambda: (Regressor("epoch"), LatePlace(), {}),
        "saved sampler": lambda: (Regressor(), SavesItsSampler(), {}),
        "reloaded": lambda: (Regressor(), Redrawn(), {"reload_dataloaders_every_n_epochs": 1}),
        "grows": lambda: (Grows(), shuffled(), {}),
        "fsdp": lambda: (ShardsItself(), shuffled(), {"strategy": ModelParallelStrategy(2, 1)}),
        "fsdp by epoch": lambda: (
            ShardsItself("epoch"),
            shuffled(),
            {"strategy": ModelParallelStrategy(2, 1)},
        ),
    }[name]()
    data = (loader,) if isinstance(loader, LightningDataModule) else (loader, held_out)
    return module, data, QUIET | {"max_epochs": 3} | arguments


def fit(name, run, stops=(), **more):
    module, data, arguments = project(name)
    hooks = [*arguments.pop("callbacks", []), *more.pop("callbacks", []), SignalAt(stops)]
    trainer = Trainer(default_root_dir=run, callbacks=hooks, **arguments | more)
    trainer.fit(module, *data)
    return trainer


def fit_through(name, run, stops, **more):
    """Run it again after each stop."""
    for _ in range(len(stops) + 1):
        try:
            return fit(name, run, stops, **more)
        except SystemExit as stop:
            assert stop.code == 138
    raise AssertionError("it never finished")


def outcome(trainer):
    module = trainer.lightning_module
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}
    return {name: tensor.tolist() for name, tensor in whole.items()}


def main(name, run, stops, arguments):
    trainer = fit(name, run, json.loads(stops), **json.loads(arguments))
    Path(run, f"outcome_{trainer.global_rank}.json").write_text(json.dumps(outcome(trainer)))


if __name__ == "__main__":
    main(*sys.argv[1:])
