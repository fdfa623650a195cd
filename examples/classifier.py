"""A Lightning project that is no language model. Only the Trainer's import is Baton's.

python examples/classifier.py logs/classifier    # stop it, and run it again
sbatch examples/classifier.sbatch logs/classifier
"""

import sys

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split

from baton.api import Trainer


class Spirals(Dataset):
    """Points on three arms, jittered anew at each reading."""

    def __init__(self, count: int) -> None:
        self.labels, radius = torch.randint(3, (count,)), torch.rand(count)
        angle = 4 * radius + 2 * torch.pi * self.labels / 3
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index] + 0.02 * torch.randn(2), self.labels[index]


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        hidden = nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 3))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


if __name__ == "__main__":
    lightning.seed_everything(0)
    training, held_out = random_split(Spirals(4096), [0.9, 0.1])
    trainer = Trainer(default_root_dir=sys.argv[1], max_epochs=20, log_every_n_steps=10)
    trainer.fit(
        Classifier(),
        DataLoader(training, batch_size=64, shuffle=True, num_workers=1),
        DataLoader(held_out, batch_size=512),
    )
