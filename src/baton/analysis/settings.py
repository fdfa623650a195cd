"""Which settings tell a sweep's runs apart, less the seed and what nobody chose."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from baton.analysis.run_summary import RunSummary
from baton.analysis.validation import contents
from baton.branches.changes import KEYS_OF_A_COOLDOWN
from baton.branches.lineage import Stage
from baton.config.identity import movable_paths, result_values

Values = dict[str, Any]
_VOCABULARY, _ORDER = "model.vocab_size", "datamodule.order"


def frozen(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def distinguishing(members: list[RunSummary]) -> dict[RunSummary, Values]:
    """Runs with equal values are one group. A run with no config is known by its folder."""
    known = [member for member in members if member.stages]
    chains = {member: [*map(_values, member.stages)] for member in known}
    stages = [pair for m in known for pair in zip(m.stages, chains[m], strict=True)]
    _unify_moved_files(stages)
    _settle_filled_in(chains)
    _hide_what_cooldowns_imply(chains)
    shown = _differing([chain[-1] for chain in chains.values()])
    changes = {member: {key: chains[member][-1].get(key) for key in shown} for member in known}
    for label, values in _ancestry(chains).items():
        for member in known:
            changes[member][label] = values.get(member)
    return {member: changes.get(member, {"run_dir": str(member.run)}) for member in members}


def _values(stage: Stage) -> Values:
    values = result_values(stage.config)
    return {key: value for key, value in values.items() if key != "seed" and value is not None}


def _sets(pairs: Iterable[tuple[Hashable, Any]]) -> dict[Hashable, set[Any]]:
    found = defaultdict(set)
    for key, value in pairs:
        found[key].add(value)
    return found


def _unify_moved_files(stages: list[tuple[Stage, Values]]) -> None:
    """Paths that held the same content become the first of them."""
    places = [
        (values, key, stage.pin and contents(stage.pin, key))
        for stage, values in stages
        for key in movable_paths(stage.config).keys() & values.keys()
    ]
    held = _sets(((key, values[key]), content) for values, key, content in places if content)
    paths = _sets(((key, content), values[key]) for values, key, content in places if content)
    for values, key, content in places:
        # A run with no checkpoint is taken to read what the others found at its path.
        if content := content or min(held.get((key, values[key]), [""])):
            values[key] = min(paths[key, content])


def _settle_filled_in(chains: dict[RunSummary, list[Values]]) -> None:
    """A run fills in its order and vocabulary when it starts, so a queued one has neither."""
    stages = [values for chain in chains.values() for values in chain]
    for member, chain in chains.items():
        for values in chain if member.run.has_work() else ():
            values.setdefault(_ORDER, 1)  # release 1 stored none
    newest = max((v.get(_ORDER, 0) for v in stages if "datamodule._target_" not in v), default=0)
    sizes = _sets(
        (v.get("datamodule.tokenizer"), v[_VOCABULARY]) for v in stages if _VOCABULARY in v
    )
    is_chosen = any(len(each) > 1 for each in sizes.values())
    for values in stages:
        values.setdefault(_ORDER, newest)
        if "datamodule._target_" in values:
            del values[_ORDER]
        if not is_chosen:
            values.pop(_VOCABULARY, None)
        elif of_its_tokenizer := sizes.get(values.get("datamodule.tokenizer")):
            values.setdefault(_VOCABULARY, min(of_its_tokenizer))


def _hide_what_cooldowns_imply(chains: dict[RunSummary, list[Values]]) -> None:
    """A cooldown shows the schedule that it left, unless only its own tells it from another."""
    hidden = {}
    for member, chain in chains.items():
        hidden[member] = shown = chain[:1]
        for values in chain[1:]:
            if "branch.cooldown" in values:
                values = {k: v for k, v in values.items() if not k.startswith(KEYS_OF_A_COOLDOWN)}
                values |= {k: v for k, v in shown[-1].items() if k.startswith(KEYS_OF_A_COOLDOWN)}
            shown.append(values)
    behind = _sets((frozen(hidden[member]), frozen(chain)) for member, chain in chains.items())
    chains |= {member: chain for member, chain in hidden.items() if len(behind[frozen(chain)]) == 1}


def _differing(runs: list[Values]) -> list[str]:
    """That a class differs says it all of the arguments which only come and go with it."""
    runs = [*{frozen(values): values for values in runs}.values()]
    keys = sorted({key for values in runs for key in values})
    classes = [key for key in keys if key.endswith("._target_")]

    def differs(key: str) -> bool:
        having, lacking = [v for v in runs if key in v], [v for v in runs if key not in v]
        if len({frozen(values[key]) for values in having}) > 1:
            return True
        return bool(lacking) and not any(
            {v.get(name) for v in having}.isdisjoint(v.get(name) for v in lacking)
            for name in classes
            if name != key and key.startswith(name.removesuffix("_target_"))
        )

    return [*filter(differs, keys)]


def _ancestry(chains: dict[RunSummary, list[Values]]) -> dict[str, dict[RunSummary, Any]]:
    """What branches had before they left their parents, where that is not the same for all."""
    earlier: dict[int | None, dict[RunSummary, Values]] = defaultdict(dict)
    changed = set()
    for member, chain in chains.items():
        for stage, values in zip(member.stages[:-1], chain, strict=False):
            earlier[stage.last_step].setdefault(member, values)  # a second has no steps
            # A stage's own `branch` keys matter, and their absence does not.
            own = {key: value for key, value in chain[-1].items() if not key.startswith("branch.")}
            keys = (key for key in own | values if own.get(key) != values.get(key))
            changed |= {(stage.last_step, key) for key in keys}
    columns = {}
    for step, key in sorted(changed):
        then = (earlier[step].get(member, chain[0]) for member, chain in chains.items())
        if len({frozen(values.get(key)) for values in then}) > 1:
            columns[f"{key} until {step}"] = {m: v.get(key) for m, v in earlier[step].items()}
    return columns
