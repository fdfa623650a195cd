"""An objective: learn a trained model's distribution over each next token, and the text itself.

baton --config-dir examples/conf experiment=quickstart objective=distil objective.teacher=RUN
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from baton.api import Network, Objective, Scores, Tokens


class Distil(Objective):
    def __init__(self, teacher: str, alpha: float = 0.5) -> None:
        super().__init__()
        self.teacher_name = teacher
        self.alpha = alpha

    def setup(self, load_frozen: Callable[..., Network]) -> None:
        self.teacher = load_frozen(self.teacher_name)

    def score(self, network: Network, batch: Tokens) -> Scores:
        with torch.no_grad():
            wanted = self.teacher.logits(batch.inputs, batch.positions).float().log_softmax(dim=2)
        found = network.logits(batch.inputs, batch.positions).float().log_softmax(dim=2)
        divergences = F.kl_div(found, wanted, reduction="none", log_target=True).sum(dim=2)
        divergence = (divergences * (batch.targets != -100)).sum()
        cross_entropy = F.nll_loss(found.flatten(0, 1), batch.targets.flatten(), reduction="sum")
        loss = self.alpha * divergence + (1 - self.alpha) * cross_entropy
        return Scores(loss, {"divergence": divergence, "cross_entropy": cross_entropy})
