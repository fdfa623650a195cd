"""What a researcher might write."""

import logging
import random

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset

from baton.models.gpt import Attention, Block, SwiGLU

given = {}


class SameMLP(SwiGLU):
    pass


class TanhMLP(SwiGLU):
    """It keeps the stock weights' names."""

    def forward(self, x):
        return self.out(self.gate(x).tanh() * self.up(x))


class BusyBlock(Block):
    """One of each kind of tensor, and a look at the token before."""

    def __init__(self, config, layer, gain=0.5):
        super().__init__(config, layer)
        self.places = nn.Embedding(64, config.dim)
        self.mixer = nn.Parameter(torch.randn(2, 1, config.dim) * 0.1)
        self.bias = nn.Parameter(torch.full((config.dim,), 0.25))
        self.gain = nn.Parameter(torch.tensor(gain))
        self.register_buffer("signs", torch.rand(config.dim) < 0.5)
        self.register_buffer("ramp", torch.linspace(0, 0.1, config.dim), persistent=False)
        nn.init.zeros_(self.mlp.out.weight)

    def forward(self, x, rope, cache=None):
        before = F.pad(x, (0, 0, 1, -1))
        extra = self.places.weight[: x.shape[1]] + self.mixer.sum(0) * before + self.bias
        x = x + (0.1 * self.gain * extra * self.signs + self.ramp).to(x.dtype)
        return super().forward(x, rope, cache)


class DoubledAttention(Attention):
    def forward(self, x, rope, cache):
        return 2 * super().forward(x, rope, cache)


class Norm(nn.LayerNorm):
    def __init__(self, config):
        super().__init__(config.dim)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.drop = nn.Linear(width, width), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.drop(self.mix(F.pad(x, (0, 0, 1, -1)) + x).tanh())


class Net(nn.Module):
    def __init__(self, vocab_size, seq_len, width=8, **more):
        super().__init__()
        given["model"] = {"vocab_size": vocab_size, "seq_len": seq_len, "width": width} | more
        self.tokens, self.places = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(2))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.1 + np.random.rand() / 10)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]] / 10
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Regularised(Net):
    """Its own loss is a mean over the tokens that it is given, so padding would show."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, logits.square().mean()


class Whole(LightningModule):
    def __init__(self, vocab_size, seq_len):
        super().__init__()
        self.model = Net(vocab_size, seq_len)

    def forward(self, tokens):
        return self.model(tokens)

    def loss(self, batch):
        inputs, targets = batch
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True, reduce_fx="max")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def plain_loss(logits, targets):
    given["loss"] = (logits.shape[1], int(targets.min()))
    return F.cross_entropy(logits, targets, reduction="none")


class OddTypes(torch.optim.Optimizer):
    """Its state appears at its first step, and is not in its parameters' dtype."""

    def __init__(self, params, lr=0.1, **more):
        given["optimizer"] = {"lr": lr} | more
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                old = state.get("sum", torch.zeros_like(weight, dtype=torch.bfloat16))
                state["sum"] = old + weight.grad.to(old.dtype)
                state["count"] = state.get("count", 0) + 1
                weight.detach().sub_(state["sum"].float(), alpha=group["lr"] / state["count"])


class Rows(Dataset):
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return 24

    def __getitem__(self, index):
        tokens = (torch.arange(13) * random.randint(1, 3) + index) % 200
        labels = torch.where(torch.arange(13) < index % 7, -100, tokens)
        forms = {"tokens": tokens, "pair": (tokens[:-1], labels[1:]), "floats": tokens.float()}
        return forms.get(self.form, {"input_ids": tokens, "labels": labels})


class Data(LightningDataModule):
    def __init__(self, form="pair", batch_size=4):
        super().__init__()
        given["datamodule"] = {"form": form, "batch_size": batch_size}
        self.rows, self.batch_size = Rows(form), batch_size

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, 12)


class UnequalData(Data):
    """Each batch has five rows, of which a second rank gets one."""

    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        tokens = torch.arange(8 * 5 * 13).view(8, 5, 13) ** 2 % 200
        shares = tokens.split(4 if self.trainer.world_size > 1 else 5, dim=1)
        return iter(shares[self.trainer.global_rank])

    def val_dataloader(self):
        return DataLoader(torch.arange(4 * 13).view(4, 13), 2)


class Meddler(Callback):
    """Draws in a hook, logs, and keeps its state under a key of its own."""

    def __init__(self, size=0.01):
        self.size, self.total = size, 0.0

    def on_train_batch_start(self, trainer, module, *args):
        self.total += float(torch.rand(())) + np.random.rand() + random.random()
        next(module.parameters()).detach().add_(self.size * self.total / 100)
        self.log("mine", trainer.global_step + 1.0)
        logging.info("meddled in step %d", trainer.global_step + 1)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["meddler"] = self.total

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.total = checkpoint["meddler"]
