"""Runs that differ only in their seed, with their mean and spread, best first."""

import difflib
import math
import re
import statistics
from dataclasses import dataclass

from baton.analysis.labels import plain
from baton.analysis.run_summary import RunSummary
from baton.analysis.settings import Values, distinguishing, frozen
from baton.errors import InputError

COSTS = ("parameters", "tokens", "flops", "device_hours")
_FALLS = {"loss", "perplexity", "ppl", "bits", "error", "stderr", "ter", "brier"}
_RISES = {
    *("tasks", "acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "match"),
    *("bleu", "rouge", "score", "reward", "mfu", "throughput"),
}


@dataclass
class SeedGroup:
    changes: Values
    members: list[RunSummary]

    @property
    def averaged(self) -> list[RunSummary]:
        return [member for member in self.members if not member.left_out]

    def mean_of(self, name: str) -> float | None:
        members = self.members if name == "parameters" else self.averaged  # known from the start
        values = [getattr(member, name) for member in members]
        known = [value for value in values if value is not None]
        return statistics.mean(known) if known else None

    @property
    def std(self) -> float | None:
        values = [member.value for member in self.averaged if member.value is not None]
        return statistics.stdev(values) if len(values) > 1 else None

    @property
    def validations(self) -> list[str]:
        return sorted({member.validation for member in self.members} - {""})


def changed_keys(groups: list[SeedGroup]) -> list[str]:
    return [*dict.fromkeys(key for group in groups for key in group.changes)]


def higher_is_better(metric: str) -> bool:
    words = set(re.split(r"[^a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", metric).lower()))
    return not words & _FALLS and bool(words & _RISES or re.search(r"per_s(ec(ond)?)?$", metric))


def require_logged(members: list[RunSummary], metric: str) -> None:
    headers = (member.logged.names for member in members if "step" in member.logged.names)
    names = sorted({name for header in headers for name in header} - {"", "batch_digest"})
    if names and not any(member.metric in names for member in members):
        hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(metric, names, 1))
        raise InputError(plain(f"No run logged {metric}.{hint} --metric takes {', '.join(names)}."))


def ranked(members: list[RunSummary], highest_first: bool) -> list[SeedGroup]:
    """Groups with no finished run come last, by the best value that they have so far."""
    groups: dict[str, SeedGroup] = {}
    for member, changes in distinguishing(members).items():
        groups.setdefault(frozen(changes), SeedGroup(changes, [])).members.append(member)
    for group in groups.values():
        _count_each_seed_once(group)
    sign = -1 if highest_first else 1

    def rank(group: SeedGroup) -> tuple[bool, float]:
        mean = group.mean_of("value")
        values = [member.value for member in group.members] if mean is None else [mean]
        finite = (sign * value for value in values if value is not None and math.isfinite(value))
        return mean is None, min(finite, default=math.inf)

    return sorted(groups.values(), key=rank)


def _count_each_seed_once(group: SeedGroup) -> None:
    """A copy would narrow the spread, and say nothing new."""
    first: dict[tuple[int, ...], RunSummary] = {}
    for member in group.averaged:
        seeds = tuple(stage.config.seed for stage in member.stages)
        if (original := first.setdefault(seeds, member)) is not member:
            member.left_out = f"the same seed as {original.run}"
