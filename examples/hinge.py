"""A loss on preference pairs: SLiC's hinge, plus the cross-entropy of the chosen reply.

baton --config-dir examples/conf experiment=dpo objective=hinge datamodule.path=examples/pairs
"""

from typing import Any

from torch import Tensor

from baton.api import DPO, Replies


class Hinge(DPO):
    def __init__(self, imitation: float, **settings: Any) -> None:
        super().__init__(**settings)
        self.imitation = imitation

    def pair_loss(self, chosen: Replies, rejected: Replies) -> Tensor:
        margin = self.beta * (chosen.log_ratio - rejected.log_ratio)
        return (1 - margin).relu() - self.imitation * chosen.log_prob / chosen.length
