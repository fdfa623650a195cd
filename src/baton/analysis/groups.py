"""Groups of runs that differ only in their seed: what tells them apart, and which is best."""

import json
import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from baton.analysis.run_summary import RunSummary
from baton.analysis.sources import callback_settings, content_columns
from baton.analysis.validation import pinned_content
from baton.branches.changes import KEYS_OF_A_COOLDOWN
from baton.config.identity import movable_paths, result_values
from baton.config.schema import Config

# The attributes of a `RunSummary` that say what the run cost.
COSTS = ("parameters", "tokens", "flops", "device_hours")

# Words in a metric's name that say which way is better.
_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "bits", "error", "stderr", "ter", "brier"}
_HIGHER_IS_BETTER = {
    *("tasks", "acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "match"),
    *("bleu", "rouge", "score", "reward", "mfu", "throughput"),
}

_VOCABULARY = "model.vocab_size"
_TOKENIZER = "datamodule.tokenizer"
_ORDER = "datamodule.order"
_OWN_DATAMODULE = "datamodule._target_"

Settings = dict[str, Any]  # by dotted key
StagedSettings = dict[RunSummary, list[Settings]]  # for each run, the settings of each stage


@dataclass
class SeedGroup:
    """Runs with the same settings. `changes` has those that differ between groups."""

    changes: Settings
    members: list[RunSummary]

    @property
    def averaged(self) -> list[RunSummary]:
        return [member for member in self.members if not member.left_out]

    def mean_of(self, attribute: str) -> float | None:
        """Return the mean of a `RunSummary` attribute over the averaged runs that have it."""
        # A model's size is known before its run finishes.
        members = self.members if attribute == "parameters" else self.averaged
        values = [getattr(member, attribute) for member in members]
        known = [value for value in values if value is not None]
        return statistics.mean(known) if known else None

    @property
    def std(self) -> float | None:
        values = [member.value for member in self.averaged if member.value is not None]
        return statistics.stdev(values) if len(values) > 1 else None

    @property
    def validations(self) -> list[str]:
        return sorted({member.validation for member in self.members if member.validation})


def higher_is_better(metric: str) -> bool:
    """Guess from a metric's name whether it should rise. A name that says nothing should fall."""
    snake_case = re.sub("(?<=[a-z])(?=[A-Z])", "_", metric).lower()
    words = set(re.split(r"[^a-z0-9]+", snake_case))
    is_speed = re.search(r"per_s(ec(ond)?)?$", metric)
    return bool(words & _HIGHER_IS_BETTER or is_speed) and not words & _LOWER_IS_BETTER


def ranked_groups(runs: list[RunSummary], highest_first: bool) -> list[SeedGroup]:
    """Group the runs by their settings, and return the groups with the best mean first.

    Groups with no finished run come last, in the order of their best values so far.
    """
    groups: dict[str, SeedGroup] = {}
    for run, changes in _distinguishing_settings(runs).items():
        groups.setdefault(_hashable(changes), SeedGroup(changes, [])).members.append(run)
    for group in groups.values():
        _leave_out_repeated_seeds(group)
    sign = -1 if highest_first else 1

    def rank(group: SeedGroup) -> tuple[bool, float]:
        mean = group.mean_of("value")
        if mean is not None:
            return False, sign * mean
        values = [member.value for member in group.members if member.value is not None]
        return True, min((sign * v for v in values if math.isfinite(v)), default=math.inf)

    return sorted(groups.values(), key=rank)


def changed_keys(groups: list[SeedGroup]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.changes))


def have_different_validations(groups: list[SeedGroup]) -> bool:
    return len({letter for group in groups for letter in group.validations}) > 1


def _leave_out_repeated_seeds(group: SeedGroup) -> None:
    """A copy of a run adds no information, and would narrow the group's spread."""
    originals: dict[tuple[int, ...], RunSummary] = {}
    for member in group.averaged:
        seeds = tuple(stage.config.seed for stage in member.stages)
        if seeds in originals:
            member.left_out = f"the same seed as {originals[seeds].run}"
        else:
            originals[seeds] = member


def _hashable(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _distinguishing_settings(runs: list[RunSummary]) -> dict[RunSummary, Settings]:
    """Return each run's values of the keys in which some of the runs differ.

    The seed does not count, nor does a difference that nobody chose, such as a moved corpus.
    """
    staged = {run: [_settings_of(each.config) for each in run.stages] for run in runs if run.stages}
    every_stage = [settings for stages in staged.values() for settings in stages]
    _unify_moved_files(staged)
    _fill_in_data_orders(every_stage)
    _settle_vocabulary_sizes(every_stage)
    _hide_what_cooldowns_imply(staged)
    keys = _differing_keys([stages[-1] for stages in staged.values()])
    columns = _differences_in_ancestry(staged) | content_columns(list(staged))

    changes: dict[RunSummary, Settings] = {}
    for run in runs:
        if run not in staged:  # with no config, a run is a group of its own
            changes[run] = {"run_dir": str(run.run)}
            continue
        changes[run] = {key: staged[run][-1].get(key) for key in keys}
        for heading, values in columns.items():
            changes[run][heading] = values.get(run)
    return changes


def _settings_of(config: Config) -> Settings:
    values = result_values(config) | callback_settings(config)
    return {key: value for key, value in values.items() if key != "seed" and value is not None}


def _unify_moved_files(staged: StagedSettings) -> None:
    """Replace all the paths that held the same content with the first of them."""
    uses = []
    contents_at_path = defaultdict(set)
    paths_of_content = defaultdict(set)
    for run, stages in staged.items():
        for stage, settings in zip(run.stages, stages, strict=True):
            for key in movable_paths(stage.config).keys() & settings.keys():
                content = pinned_content(stage.pin or {}, key)
                uses.append((settings, key, content))
                if content:
                    contents_at_path[key, settings[key]].add(content)
                    paths_of_content[key, content].add(settings[key])
    for settings, key, content in uses:
        # A run with no checkpoint is taken to read what the other runs found at its path.
        content = content or min(contents_at_path[key, settings[key]], default=None)
        if content:
            settings[key] = min(paths_of_content[key, content])


def _fill_in_data_orders(every_stage: list[Settings]) -> None:
    """A run gets its data order when it starts, so expect a queued run to take the newest."""
    orders = [each.get(_ORDER, 0) for each in every_stage if _OWN_DATAMODULE not in each]
    newest = max(orders, default=0)
    for settings in every_stage:
        settings.setdefault(_ORDER, newest)
        if _OWN_DATAMODULE in settings:
            del settings[_ORDER]


def _settle_vocabulary_sizes(every_stage: list[Settings]) -> None:
    """A run gets its vocabulary size from its tokenizer, so show only a size that was chosen."""
    sizes_by_tokenizer = defaultdict(set)
    for settings in every_stage:
        if _VOCABULARY in settings:
            sizes_by_tokenizer[settings.get(_TOKENIZER)].add(settings[_VOCABULARY])
    is_chosen = any(len(sizes) > 1 for sizes in sizes_by_tokenizer.values())
    for settings in every_stage:
        sizes = sizes_by_tokenizer[settings.get(_TOKENIZER)]
        if not is_chosen:
            settings.pop(_VOCABULARY, None)
        elif sizes:  # a queued run will take its tokenizer's own size, which is the smallest
            settings.setdefault(_VOCABULARY, min(sizes))


def _hide_what_cooldowns_imply(staged: StagedSettings) -> None:
    """Show a cooldown with its parent's schedule, unless two different runs would then merge."""
    shown = {run: _with_parents_schedules(stages) for run, stages in staged.items()}
    settings_behind = defaultdict(set)
    for run, stages in staged.items():
        settings_behind[_hashable(shown[run])].add(_hashable(stages))
    for run, stages in shown.items():
        if len(settings_behind[_hashable(stages)]) == 1:
            staged[run] = stages


def _with_parents_schedules(stages: list[Settings]) -> list[Settings]:
    shown = stages[:1]
    for settings in stages[1:]:
        if "branch.cooldown" in settings:
            own = {k: v for k, v in settings.items() if not k.startswith(KEYS_OF_A_COOLDOWN)}
            schedule = {k: v for k, v in shown[-1].items() if k.startswith(KEYS_OF_A_COOLDOWN)}
            settings = own | schedule
        shown.append(settings)
    return shown


def _differing_keys(runs: list[Settings]) -> list[str]:
    """Return the keys that differ, except arguments that merely come and go with a class."""
    runs = list({_hashable(settings): settings for settings in runs}.values())
    keys = sorted({key for settings in runs for key in settings})
    class_keys = [key for key in keys if key.endswith("._target_")]

    def differs(key: str) -> bool:
        having = [settings for settings in runs if key in settings]
        lacking = [settings for settings in runs if key not in settings]
        if len({_hashable(settings[key]) for settings in having}) > 1:
            return True
        if not lacking:
            return False
        for class_key in class_keys:
            if class_key != key and key.startswith(class_key.removesuffix("_target_")):
                classes_with_key = {settings.get(class_key) for settings in having}
                classes_without_key = {settings.get(class_key) for settings in lacking}
                if classes_with_key.isdisjoint(classes_without_key):
                    return False
        return True

    return [key for key in keys if differs(key)]


def _differences_in_ancestry(staged: StagedSettings) -> dict[str, dict[RunSummary, Any]]:
    """Return a column, such as `optimizer.lr until 100`, for each way that ancestors differ."""
    settings_until: dict[int | None, dict[RunSummary, Settings]] = defaultdict(dict)
    changed_later = set()
    for run, stages in staged.items():
        # An ancestor's `branch` keys tell it apart, but its lack of the run's own does not.
        final = {key: value for key, value in stages[-1].items() if not key.startswith("branch.")}
        for stage, settings in zip(run.stages[:-1], stages[:-1], strict=True):
            # Of two stages that end at the same step, the second has made no steps.
            settings_until[stage.last_step].setdefault(run, settings)
            for key in final.keys() | settings.keys():
                if final.get(key) != settings.get(key):
                    changed_later.add((stage.last_step, key))

    columns = {}
    for step, key in sorted(changed_later):
        ancestors = settings_until[step]
        values = [ancestors.get(run, stages[0]).get(key) for run, stages in staged.items()]
        if len({_hashable(value) for value in values}) > 1:
            columns[f"{key} until {step}"] = {
                run: settings.get(key) for run, settings in ancestors.items()
            }
    return columns
