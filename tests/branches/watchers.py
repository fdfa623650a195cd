import json
from pathlib import Path

import torch
from lightning.pytorch import Callback


class Sequences(Callback):
    """Writes down each step's rows of tokens."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        file = Path(trainer.default_root_dir, f"rows_{trainer.progress.step}.json")
        file.write_text(json.dumps(batch.tokens.tolist()))

    def on_train_end(self, trainer, module):
        Path(trainer.default_root_dir, f"ended_{trainer.progress.step}").touch()


class Retune(Callback):
    """Changes a live optimizer after a step, as a branch should from that step on."""

    def __init__(self, step, **values):
        self.step, self.values = step, values

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for number, group in enumerate(trainer.optimizers[0].param_groups):
            if trainer.progress.step > self.step:
                decays = {} if number < 2 else {"weight_decay": 0}
                group.update(self.values | decays)


class Scaled(torch.nn.Module):
    """A loss with a buffer, which a checkpoint would put back."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, logits, targets):
        return self.scale * torch.nn.functional.cross_entropy(logits, targets, reduction="none")


SEQUENCES = "+callbacks.rows._target_=tests.branches.watchers.Sequences"


def sequences(run, first, last):
    files = (Path(run, f"rows_{step}.json") for step in range(first, last + 1))
    return [row for file in files for row in json.loads(file.read_text())]


def texts(run, first, last):
    return [bytes(t for t in row if t < 256).decode() for row in sequences(run, first, last)]
