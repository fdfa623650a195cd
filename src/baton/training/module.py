"""The LightningModule. One Lightning batch is one optimizer step, micro-batches and all."""

import copy
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from baton.config.schema import Config
from baton.data.batches import Batch, ValidationBatch
from baton.data.tokenizer import Tokenizer
from baton.engine import signals
from baton.errors import InputError
from baton.inference.prediction import predict
from baton.inference.pretrained import Pretrained, open_pretrained
from baton.inference.request import Completion
from baton.models import cost, network
from baton.models.gpt import GPT
from baton.models.hf.settings import ModelSettings
from baton.models.loss import IGNORE, Loss
from baton.parallel import parallelize
from baton.parallel.ddp import averaging_gradients
from baton.runs.checkpoints import PROGRESS
from baton.training import classes
from baton.training.batches import inputs_and_targets, mean_targets, micro_batches, positions_of
from baton.training.gradients import StepMeasures, clip, skip_unless_finite
from baton.training.optim.optimizers import build_optimizer, build_scheduler, with_scaled_rates

_COMPILED_METHODS = {"forward", "through_blocks"}


class GPTModule(LightningModule):
    """Trains any network from tokens to logits, which is `model`."""

    model: nn.Module
    validation_can_restart = True  # so a signal may cut one short

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        model: nn.Module | None = None,
        settings: ModelSettings | None = None,
    ) -> None:
        """Without `model`, no weights are allocated until `configure_model`."""
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.settings = settings or ModelSettings(config.datamodule.seq_len)
        self.resuming = False
        self.source: Pretrained | None = None  # what `init_from` named
        self.stored: Path | None = None  # the config of a model of `transformers`
        self.gathered_for_a_sample = 0  # how many sharded weights there is room for
        self.unsharded = cost.Unsharded()  # what FSDP keeps between a step's micro-batches
        self.tokens = self.skipped_in_a_row = 0
        self.last_step: dict[str, Any] = {}  # its metrics
        self._is_built, self._shards = model is not None, 1
        self._is_replicated, self._is_last_pass = False, True
        self._accumulation = parallelize.Accumulation()
        self._compile_pending, self._has_checked_ids = False, False
        if model is None and config.model.is_stock:
            with torch.device("meta"):
                model = GPT(config.model)
        if model is not None:
            self.model = model

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device = "cpu",
        *,
        trust_code: bool = False,
    ) -> "GPTModule":
        """One whole model from a run directory, a checkpoint or a Hugging Face model."""
        source = open_pretrained(str(checkpoint_path), trust_code=trust_code)
        return cls.of(source).to(map_location)

    @classmethod
    def of(cls, source: Pretrained, dtype: torch.dtype | None = None) -> "GPTModule":
        model, tokenizer = source.load(dtype), source.load_tokenizer()
        return cls(source.config(), tokenizer, model, source.settings(tokenizer))

    def configure_model(self) -> None:
        if self._is_built:
            return
        config, trainer, self._is_built = self.config, self.trainer, True
        settings = replace(config.trainer, precision=str(trainer.precision))
        ranks = trainer.world_size, trainer.num_devices
        device = trainer.strategy.root_device
        placement = parallelize.Placement.of(settings, device, *ranks, config.model.is_stock)
        self._shards, self._compile_pending = settings.shards(*ranks), placement.compiled
        self._is_replicated = trainer.world_size > 1 and placement.mesh is None
        source = None if self.resuming else self.source  # the run's own checkpoint wins
        if config.model.node:
            self.model = placement.network(classes.own_network(config, source, self.stored))
        else:
            is_new = not (self.resuming or source)
            self.model = placement.new_gpt(config.model, config.seed, initialised=is_new)
        self._accumulation = parallelize.Accumulation.of(self.model, self.unsharded)
        if source and not source.loads_when_built:
            source.load_into(self.model, parallelize.local_rows)

    def configure_optimizers(self) -> Any:
        config, settings = self.config, with_scaled_rates(self.config)
        optimizer = build_optimizer(self.model, settings, config.model.vocab_size or 0)
        scheduler = build_scheduler(optimizer, config.scheduler, config.trainer.max_steps)
        stepping = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            stepping["monitor"] = "train/loss"
        return {"optimizer": optimizer, "lr_scheduler": stepping}

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.config.loss and not hasattr(self, "own_loss"):
            self.own_loss = classes.own_loss(self.config.loss)  # if a module, its buffers are saved

    @cached_property
    def _loss(self) -> Loss:
        return classes.training_loss(getattr(self, "own_loss", None), self._compile_pending)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Logits, or with `targets` the summed cross-entropy."""
        if targets is None:
            return network.logits_and_extra_loss(self.model, tokens, positions)[0]
        # A mask's kernel is compiled even for validation.
        with nullcontext() if positions is None else signals.sparing_children():
            return network.summed_loss(self.model, tokens, targets, positions=positions)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if self.trainer.predicting and not isinstance(batch, tuple | list):
            return batch  # a `Request`, which holds no tensor
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Backpropagates each micro-batch but the last, whose loss it leaves to Lightning."""
        inputs, targets = inputs_and_targets(batch)
        accumulated, ranks = self.trainer.accumulate_grad_batches, self.trainer.world_size
        size, is_ours = self.config.datamodule.micro_batch_size, isinstance(batch, Batch)
        # FSDP averages over the ranks, so each divides by their mean count, and not by its own.
        scored = mean_targets(batch, ranks) if is_ours else self._count(inputs, targets)
        is_all_scored = is_ours and batch.scored is None
        most_rows = batch.most_rows if is_ours else self._most_rows(inputs)
        passes = micro_batches(inputs, targets, positions_of(batch), size, most_rows)
        total = torch.zeros((), device=self.device)
        for number, (tokens, wanted, positions) in enumerate(passes, 1):
            is_last, is_idle = number == len(passes), (number - 1) * (size or 0) >= len(inputs)
            loss = replace(self._loss, masked=is_idle or not is_all_scored)
            self._is_last_pass = is_last
            with self._accumulation.forward_pass(self.model, is_last):
                share = network.summed_loss(self.model, tokens, wanted, loss, positions) / scored
            if not is_last:
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(share / accumulated, None)
                total += share.detach()
        self._tokens_in_step += round(inputs.numel() * ranks / (batch.weight if is_ours else 1))
        self._local_loss += (total + share.detach()) / accumulated
        self.last_step = {"batch_digest": batch.digest} if is_ours else {}
        return total + share

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        is_averaged = self._is_replicated and self._is_last_pass
        with averaging_gradients(self.model) if is_averaged else nullcontext():
            super().backward(loss, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._begin_gradients()

    def _begin_gradients(self) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()
        self._local_loss, self._tokens_in_step = torch.zeros((), device=self.device), 0

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Lightning calls this after `training_step`, whose first gradients it would erase."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        lr, passes = float(optimizer.param_groups[0]["lr"]), 0

        def closure() -> Any:
            nonlocal passes
            if (passes := passes + 1) > 1:  # an optimizer such as L-BFGS asks again
                self._begin_gradients()
            return optimizer_closure()

        with ExitStack() as stack:
            compiles_flex = self.config.uses_flex_attention and not self.last_step
            if self._compile_pending or compiles_flex:
                stack.enter_context(signals.sparing_children())
            optimizer.step(closure=closure)
        if not passes:
            raise InputError("optimizer: its `step` must call the closure that it is given.")
        loss, grad_norm, is_finite = self._measures.read()  # only now that the update is queued
        del self._measures
        vars(optimizer.optimizer).pop("found_inf", None)  # `skip_unless_finite` set it for one step
        if not is_finite:
            optimizer.zero_grad()
        self._compile_pending = False
        self.tokens += self._tokens_in_step
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1
        self.last_step |= {
            "train/loss": loss,
            "grad_norm": grad_norm,
            "skipped": int(not is_finite),
        }
        self.last_step |= {"tokens": self.tokens, "lr": lr}
        self.trainer.callback_metrics["train/loss"] = torch.tensor(loss)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Also has the optimizer skip a step whose loss or gradient is not finite."""
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        measures = StepMeasures(self._local_loss, gradients, self.trainer.world_size, self._shards)
        if limit := gradient_clip_val or self.config.trainer.gradient_clip_val:
            clip(gradients, measures.norm, limit, by_value=gradient_clip_algorithm == "value")
        skip_unless_finite(optimizer, measures)
        self._measures = measures

    def _count(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The targets of a user's batch, as a mean over the ranks."""
        size = self.config.model.vocab_size or 0
        if not (self._has_checked_ids or self.config.model.node) and inputs.max() >= size:
            raise InputError(
                f"The datamodule gave the id {int(inputs.max())}, and the model has {size} tokens. "
                "Give +datamodule.tokenizer= or model.vocab_size=."
            )
        self._has_checked_ids = True
        count = self.trainer.strategy.reduce((targets != IGNORE).sum().float(), reduce_op="mean")
        return torch.where(count > 0, count, 1)

    def _most_rows(self, inputs: Tensor) -> int:
        """Of a user's batches on all ranks. Asking waits for the device, so only if it matters."""
        if self.trainer.world_size == 1 or not self.config.datamodule.micro_batch_size:
            return len(inputs)
        return int(self.trainer.strategy.reduce(inputs.new_full((), len(inputs)), reduce_op="max"))

    def on_validation_epoch_start(self) -> None:
        self._shares = self.config.datamodule.shares()[1]  # the first phase's, for all the run
        self._val_sums = torch.zeros(len(self._shares), 2, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, targets = inputs_and_targets(batch)
        source = [*self._shares].index(batch.source) if isinstance(batch, ValidationBatch) else 0
        with torch.compiler.set_stance("force_eager"):  # too brief to repay compiling
            total = self(inputs, targets, positions_of(batch))
            self._val_sums[source] += torch.stack([total, (targets != IGNORE).sum()])
        parallelize.reshard(self.model)

    def on_validation_epoch_end(self) -> None:
        sums = self.trainer.strategy.reduce(self._val_sums, reduce_op="sum").tolist()
        losses = {
            source: total / max(1, tokens)
            for source, (total, tokens) in zip(self._shares, sums, strict=True)
        }
        mean = sum(share * losses[source] for source, share in self._shares.items() if share)
        by_source = {f"val/loss/{source}": loss for source, loss in losses.items() if source}
        # Already the same on every rank, which "max" keeps exact.
        self.log_dict({"val/loss": mean, **by_source}, sync_dist=True, reduce_fx="max")

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[Completion]:
        with (
            parallelize.gathered(self.model, self.gathered_for_a_sample),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            context, stop_ids = self.settings.context, self.settings.stop_ids
            return predict(self.model, self.tokenizer, batch, context, stop_ids)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        counts = {"tokens": self.tokens, "skipped_in_a_row": self.skipped_in_a_row}
        checkpoint.setdefault(PROGRESS, {}).update(counts)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        counts = checkpoint.get(PROGRESS, {})
        self.tokens, self.skipped_in_a_row = (
            counts.get("tokens", 0),
            counts.get("skipped_in_a_row", 0),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "GPTModule":
        """As `WeightAveraging` needs. FSDP refuses to be copied, so the network is made anew."""
        compiled: list[tuple[str, str]] = []
        if isinstance(self.model, FSDPModule):
            memo[id(self.model)] = classes.twin_of(self.model, self.config, self.stored)
        else:
            for path, module in self.model.named_modules():
                compiled += [(path, name) for name in vars(module).keys() & _COMPILED_METHODS]
        for path, name in compiled:  # each is bound to the original
            memo[id(getattr(self.model.get_submodule(path), name))] = None
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        for path, name in compiled:
            delattr(twin.model.get_submodule(path), name)
        return twin
