"""`objective=dpo`: Direct Preference Optimization, of a chosen reply over a rejected one.

A row holds whole pairs. Each is a document that forks: the prompt and the chosen reply, and then
the rejected reply, whose positions go on from the prompt's. Shapes: B rows of T tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.config.schema import Config
from baton.errors import InputError
from baton.models.adapters import adapter_off, base_names
from baton.models.loss import IGNORE
from baton.models.mask import falls_back, seen_until
from baton.parallel.parallelize import reshard
from baton.training.objectives import Network, Objective, Scores, Tokens

LOSSES = ("sigmoid", "sigmoid_norm", "ipo")  # as TRL names them


@dataclass(frozen=True)
class Replies:
    """The chosen or the rejected replies of a micro-batch, with one number for each pair."""

    log_prob: Tensor  # under the model that trains, summed over the reply's tokens
    log_ratio: Tensor  # `log_prob`, less the same sum under the reference
    length: Tensor  # in tokens


class DPO(Objective):
    """For another loss on pairs, subclass this and write `pair_loss`."""

    reads_pairs = True

    def __init__(
        self, beta: float = 0.1, loss: str = "sigmoid", config: Config | None = None
    ) -> None:
        """Baton supplies `config`, which is the run's."""
        super().__init__()
        if not (type(beta) in (int, float) and 0 < beta < math.inf):
            raise InputError(f"objective.beta={beta} must be a number above 0.")
        if loss not in LOSSES:
            raise InputError(f"objective.loss={loss} is not one of: {', '.join(LOSSES)}.")
        if config:
            _check_settings(config)
        self.beta = beta
        self.loss = loss
        self._has_adapter = bool(config and config.adapter.name)

    def setup(self, load_frozen: Callable[..., Network]) -> None:
        self.reference = None if self._has_adapter else load_frozen()

    def pair_loss(self, chosen: Replies, rejected: Replies) -> Tensor:
        """Return each pair's loss. It must work element by element, since some are padding."""
        if self.loss == "sigmoid":
            return -F.logsigmoid(self.beta * (chosen.log_ratio - rejected.log_ratio))
        per_token = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
        if self.loss == "ipo":
            return (per_token - 1 / (2 * self.beta)).square()
        return -F.logsigmoid(self.beta * per_token)

    def score(self, network: Network, batch: Tokens) -> Scores:
        if network.module.training:
            network.module.eval()  # a published config's dropout would be noise in every log-ratio
            if self.reference is None:
                _check_base_is_frozen(network)
        reference = self._reference_log_probs(network, batch)
        log_probs = reply_log_probs(network, batch)
        lengths = _by_reply(batch, batch.targets != IGNORE)
        sums = _by_reply(batch, log_probs)
        ratios = _by_reply(batch, log_probs - reference)
        chosen, rejected = map(Replies, sums, ratios, lengths.clamp(min=1))

        def over_pairs(values: Tensor) -> Tensor:
            return torch.where(lengths[0] > 0, values, 0).sum().float()

        losses = self.pair_loss(chosen, rejected)
        if getattr(losses, "shape", None) != chosen.length.shape:
            raise InputError("objective: `pair_loss` must return one loss for each pair.")
        margins = self.beta * (chosen.log_ratio - rejected.log_ratio)
        metrics = {
            "chosen_reward": self.beta * chosen.log_ratio,
            "rejected_reward": self.beta * rejected.log_ratio,
            "margin": margins,
            "accuracy": (margins > 0).float(),
            "chosen_log_prob": chosen.log_prob,
            "rejected_log_prob": rejected.log_prob,
        }
        totals = {name: over_pairs(values.detach()) for name, values in metrics.items()}
        return Scores(over_pairs(losses), totals)

    def count(self, batch: Tokens) -> Tensor:
        chosen_lengths, _ = _by_reply(batch, batch.targets != IGNORE)
        return torch.count_nonzero(chosen_lengths)

    def validate(self, network: Network, batch: Tokens) -> tuple[Scores, Tensor]:
        return self.score(network, batch), self.count(batch)

    @torch.no_grad()
    def _reference_log_probs(self, network: Network, batch: Tokens) -> Tensor:
        if self.reference is None:
            with adapter_off(network):
                return reply_log_probs(network, batch)
        log_probs = reply_log_probs(self.reference, batch)
        reshard(self.reference)
        return log_probs


def reply_log_probs(network: Network, batch: Tokens) -> Tensor:
    """Return each target's log-probability (B, T), given only its prompt and its own reply."""
    if network.follows_forks:
        return network.log_probs(batch)
    assert batch.positions is not None
    # Any other network knows only whole documents. So each row becomes two: one with the prompts
    # and the chosen replies, and one with the prompts and the rejected ones.
    stretches = falls_back(batch.positions).cumsum(1)
    is_rejected = stretches % 2 == 1
    last_to_see = stretches.gather(1, seen_until(batch.positions) - 1)
    is_prompt = last_to_see > stretches
    is_kept = torch.cat([~is_rejected, is_prompt | is_rejected])
    columns = is_kept.byte().argsort(dim=1, descending=True, stable=True)  # the kept ones first

    def moved(values: Tensor) -> Tensor:
        return values.repeat(2, 1).gather(1, columns)

    # What is left of a row is padding, and a document of its own.
    past_end = torch.arange(columns.shape[1], device=columns.device) - is_kept.sum(1, keepdim=True)
    targets = torch.where(past_end < 0, moved(batch.targets), IGNORE)
    positions = torch.where(past_end < 0, moved(batch.positions), past_end)
    counted = None if batch.scored_count is None else (targets, batch.scored_count)
    found = network.log_probs(Tokens(moved(batch.inputs), targets, positions, counted=counted))
    of_chosen, of_rejected = torch.zeros_like(found).scatter(1, columns, found).chunk(2)
    return of_chosen + of_rejected


def _by_reply(batch: Tokens, values: Tensor) -> Tensor:
    """Sum the tokens' values (B, T) for each chosen and each rejected reply, as (2, pairs).

    There is a place for as many pairs as could fit, since counting them would wait for the device.
    """
    assert batch.positions is not None
    rows, length = values.shape
    stretches = falls_back(batch.positions).cumsum(1)  # chosen and rejected take turns
    sums = values.new_zeros(rows, length + length % 2, dtype=torch.float64)
    return sums.scatter_add(1, stretches, values.double()).view(-1, 2).T


def _check_base_is_frozen(network: Network) -> None:
    for weight, name in base_names(network.module).items():
        if weight.requires_grad:
            raise InputError(
                f"{name} trains beside the adapter, so the model with its adapter off cannot be "
                "the reference of objective=dpo. Leave it frozen, or train with no adapter."
            )


def _check_settings(config: Config) -> None:
    if not config.init_from:
        raise InputError(
            "objective=dpo compares the model with the one that it started from. "
            "Name that with init_from=MODEL."
        )
    rates = {"model.dropout": config.model.dropout, "adapter.dropout": config.adapter.dropout}
    for name, value in (config.model.node or {}).items():
        if name.endswith(("dropout", "pdrop")):
            rates[f"model.{name}"] = value
    for key, rate in rates.items():
        if rate:
            raise InputError(
                f"{key}={rate} would go unused: objective=dpo trains without dropout, which the "
                f"reference does not have either. Set {key}=0."
            )
