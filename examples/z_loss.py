"""Cross-entropy with a z-loss, which keeps the logits from drifting. From the repository's root:

baton --config-dir examples/conf experiment=quickstart loss=z_loss loss.weight=1e-3
"""

import torch.nn.functional as F
from torch import Tensor


def z_loss(logits: Tensor, targets: Tensor, weight: float) -> Tensor:
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    return cross_entropy + weight * logits.logsumexp(dim=1).square()
