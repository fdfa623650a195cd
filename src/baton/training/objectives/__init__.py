"""What a run learns. An `Objective` turns a micro-batch into a summed loss and metrics."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from baton.models.loss import IGNORE
from baton.models.network import Network, Tokens

__all__ = ["Network", "Objective", "Scores", "Tokens"]


@dataclass
class Scores:
    """Sums over a micro-batch. Baton divides each by the count of the whole step, on all ranks."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Objective(nn.Module):
    """Subclass this, write `score`, and name the class with `objective._target_`.

    Its buffers and attributes are saved. It may have no parameters, since nothing would train them.
    """

    # True lets the network attend to the whole sequence, as a masked language model does.
    sees_later_tokens = False
    # True takes the batches of `datamodule.rows=preference`, and no others.
    reads_pairs = False

    def setup(self, load_frozen: Callable[..., Network]) -> None:
        """Called on every rank, once the student is built.

        `load_frozen(name, trust_code=False)` opens any model that `baton eval` takes. It is
        sharded as the student is, and is never trained, counted, saved or exported. With no
        name, it gives the run's own network as it started, with the weights of `init_from`.
        """

    def score(self, network: Network, batch: Tokens) -> Scores:
        """Return the sums of the loss and of any metrics over one micro-batch."""
        raise NotImplementedError(f"{type(self).__name__} has no `score`")

    def count(self, batch: Tokens) -> Tensor | int:
        """Return how many things `score` sums over. The default is the scored targets.

        It is apart from `score` because a step must know its total before the first backward pass.
        """
        return (batch.targets != IGNORE).sum()

    def validate(self, network: Network, batch: Tokens) -> tuple[Scores, Tensor | int]:
        """Return a validation batch's sums, and their count.

        The default is the plain cross-entropy, so that `val/loss` compares across objectives.
        """
        return Scores(network.cross_entropy(batch)), Objective.count(self, batch)
