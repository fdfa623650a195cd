"""Each block's gradient norm before clipping, in metrics.csv and TensorBoard.

baton --config-dir examples/conf experiment=quickstart callbacks=gradient_norms
"""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer


class GradientNorms(Callback):
    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Optimizer
    ) -> None:
        for layer, block in enumerate(module.model.blocks):
            # A frozen weight has no gradient.
            gradients = [weight.grad for weight in block.parameters() if weight.grad is not None]
            norm = get_total_norm(gradients)
            if isinstance(norm, DTensor):  # each rank has seen its own shard
                norm = norm.full_tensor()
            module.log(f"grad_norm/block_{layer}", norm)
