"""The LightningModule. One Lightning batch is one optimizer step, micro-batches and all."""

import math
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from baton.config.schema import Config
from baton.data.datamodule import Batch
from baton.data.tokenizer import Tokenizer
from baton.inference.prediction import predict
from baton.inference.pretrained import Pretrained, open_pretrained
from baton.inference.request import Completion
from baton.models.gpt import GPT
from baton.models.init import derive_seed
from baton.models.loss import IGNORE
from baton.resilience import signals
from baton.runs.checkpoints import Progress
from baton.training import sharding
from baton.training.optimizers import build_optimizer, lr_factor


class GPTModule(LightningModule):
    def __init__(self, config: Config, tokenizer: Tokenizer, model: GPT | None = None) -> None:
        """Without `model`, the weights stay on the meta device until `configure_model`."""
        super().__init__()
        self.automatic_optimization = False
        self.config = config
        self.tokenizer = tokenizer
        self.progress = Progress()
        self.resuming = False
        self.source: Pretrained | None = None  # what `init_from` named
        self.shards = 1
        self._compile_pending = False
        if model is None:
            with torch.device("meta"):
                model = GPT(config.model)
        self.model = model

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: str | torch.device = "cpu"
    ) -> "GPTModule":
        """One whole model from a run directory, a checkpoint or a Hugging Face model."""
        source = open_pretrained(str(checkpoint_path))
        return cls(source.config(), source.load_tokenizer(), source.load()).to(map_location)

    def configure_model(self) -> None:
        """Shard first and allocate second, so that no rank ever holds the whole model."""
        if not self.model.embedding.is_meta:
            return
        settings, trainer = self.config.trainer, self.trainer
        device = trainer.strategy.root_device
        sharding.transform_blocks(
            self.model,
            compiled=bool(settings.compile),
            recomputed=settings.activation_checkpointing,
        )
        self._compile_pending = bool(settings.compile)
        if trainer.world_size > 1:
            self.shards = settings.shards(trainer.world_size, trainer.num_devices)
            mesh = sharding.make_mesh(device.type, trainer.world_size, self.shards)
            sharding.set_timeout(mesh, settings.collective_timeout)
            sharding.shard(self.model, mesh, bf16=trainer.precision == "bf16-mixed")
        self.model.to_empty(device=device)
        if self.resuming:
            return  # the run's own checkpoint wins over `init_from`
        if self.source:
            self.source.load_into(self.model)
        else:
            sharding.initialise(self.model, self.config.seed)

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer(self.model, self.config.optimizer)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        output: Tensor = self.model(tokens, targets)
        return output

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Batch):
            batch.tokens = batch.tokens.to(device, non_blocking=True)
            return batch
        if isinstance(batch, tuple | list):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return batch

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        progress, step = self.progress, self.progress.step + 1
        # Seeded afresh at each step, so that there is no generator state to save or lose.
        seed = derive_seed(self.config.seed, step, self.global_rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with signals.sparing_children() if self._compile_pending else nullcontext():
            local_loss = self._accumulate_gradients(batch.tokens)
        self._compile_pending = False
        with torch.autocast(self.device.type, enabled=False):
            loss, grad_norm = self._measure(local_loss)
            skipped = not (math.isfinite(loss) and math.isfinite(grad_norm))
            lr = self._update(step, grad_norm, skipped)

        progress.step = step
        progress.tokens += self.config.datamodule.batch_size * self.config.datamodule.seq_len
        progress.epoch, progress.ends_epoch = batch.epoch, batch.ends_epoch
        progress.position = batch.position
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        progress.open_row = {
            "step": step,
            "epoch": batch.epoch,
            "tokens": progress.tokens,
            "train/loss": loss,
            "lr": lr,
            "grad_norm": grad_norm,
            "skipped": int(skipped),
            "batch_digest": batch.digest,
        }
        self.trainer.callback_metrics["train/loss"] = shared_loss = torch.tensor(loss)
        return shared_loss

    def _accumulate_gradients(self, tokens: Tensor) -> Tensor:
        """Backpropagate this rank's mean loss, and return it. FSDP averages over ranks."""
        micro_batches = tokens.split(self.config.datamodule.micro_batch_size or len(tokens))
        total = torch.zeros((), device=self.device)
        for rows in micro_batches:
            if isinstance(self.model, FSDPModule):
                # Shards are reduced every time, to stay small; replicas need agree only once.
                self.model.set_requires_all_reduce(rows is micro_batches[-1])
            loss = self.model(rows[:, :-1], rows[:, 1:]) / tokens[:, 1:].numel()
            with torch.autocast(self.device.type, enabled=False):
                self.manual_backward(loss)
            total += loss.detach()
        return total

    def _gradients(self) -> list[Tensor]:
        return [sharding.local(p.grad) for p in self.model.parameters() if p.grad is not None]

    def _measure(self, local_loss: Tensor) -> tuple[float, float]:
        """The global loss and gradient norm: the one time in a step that the host waits."""
        world_size = self.trainer.world_size
        squares = torch.nn.utils.get_total_norm(self._gradients(), foreach=True).square()
        sums = torch.stack([local_loss / world_size, squares * self.shards / world_size])
        if world_size > 1:
            dist.all_reduce(sums)
        loss, squared_norm = sums.tolist()
        return loss, math.sqrt(squared_norm)

    def _update(self, step: int, grad_norm: float, skipped: bool) -> float:
        """Clip and step. Returns the learning rate."""
        optimizer, limit = self.trainer.optimizers[0], self.config.trainer.gradient_clip_val
        factor = lr_factor(self.config.scheduler, step, self.config.trainer.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
        if skipped:
            optimizer.zero_grad()  # the step below then changes nothing, but Lightning counts it
        elif limit and grad_norm > limit:
            torch._foreach_mul_(self._gradients(), limit / grad_norm)
        self.optimizers().step()  # type: ignore[union-attr]
        optimizer.zero_grad()
        return float(optimizer.param_groups[0]["lr"])

    def on_validation_epoch_start(self) -> None:
        self._val_sums = torch.zeros(2, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        inputs, targets = batch
        with torch.compiler.set_stance("force_eager"):  # too brief to repay compiling
            self._val_sums += torch.stack([self.model(inputs, targets), (targets != IGNORE).sum()])

    def on_validation_epoch_end(self) -> None:
        total, tokens = self.trainer.strategy.reduce(self._val_sums, reduce_op="sum").tolist()
        alone = self.trainer.state.fn != "fit"  # in `fit`, it is logged with the step's row
        with warnings.catch_warnings():
            # `Trainer.validate` returns only what is meant for a logger, even if it has none.
            warnings.filterwarnings("ignore", ".*but have no logger configured")
            # Already the same on every rank, which "max" keeps exact.
            self.log("val/loss", total / tokens, logger=alone, sync_dist=True, reduce_fx="max")
        self._reshard()

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[Completion]:
        if isinstance(self.model, FSDPModule):
            self.model.unshard()  # sampling calls the blocks, but not the root's `forward`
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            completions = predict(self.model, self.tokenizer, batch, self.config.datamodule.seq_len)
        self._reshard()
        return completions

    def _reshard(self) -> None:
        """FSDP leaves some weights gathered for a backward pass that is not coming."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
