"""What each run was validated on, and a warning where that is not the same for all."""

import logging
from typing import Any

from baton.analysis.labels import plain
from baton.analysis.run_summary import RunSummary
from baton.branches.lineage import Stage
from baton.config.schema import DataConfig

log = logging.getLogger(__name__)

_READING = ("text_field", "rows", "encoding", "delimiter", "separator", "special_tokens")
# Each as the config says it, and as the pin does if there is one.
Aspects = dict[str, tuple[Any, Any]]


def contents(pin: dict[str, Any], key: str) -> str | None:
    """What the pin says of the local files that a config key names."""
    if key == "datamodule.tokenizer":
        return pin.get("tokenizer")
    source, _, leaf = key.removeprefix("datamodule.mixture.").rpartition(".")
    pin = pin.get("sources", {}).get(source, pin)
    splits = ["validation"] if leaf == "val_path" else ["train", "validation"]
    found = [_text(pin, split) for split in splits]
    return repr(found) if any(found) else None


def label_validations(members: list[RunSummary], metric: str) -> None:
    """Runs that were validated alike get the same letter."""
    aspects = {
        m: _aspects(m.stages[-1], metric) for m in members if m.stages and m.value is not None
    }
    pinned = {
        (name, repr(said)): found
        for each in aspects.values()
        for name, (said, found) in each.items()
        if found
    }
    kinds: dict[tuple[tuple[str, str], ...], list[RunSummary]] = {}
    for member, each in aspects.items():
        # Where the checkpoints are gone, another run with the same settings stands in.
        kind = tuple(
            (name, repr(found or pinned.get((name, repr(said)), said)))
            for name, (said, found) in each.items()
        )
        kinds.setdefault(kind, []).append(member)
    lines = []
    for number, alike in enumerate(kinds.values()):
        letter = chr(ord("A") + number % 26) + str(number // 26 or "")
        for member in alike:
            member.validation = letter
        more = f" and {len(alike) - 1} more" if alike[1:] else ""
        lines.append(f"\n  {letter}: {plain(str(alike[0].run))}{more}")
    if len(kinds) > 1:
        first, *others = map(dict, kinds)
        differing = [name for name in first if any(first[name] != each[name] for each in others)]
        log.warning(
            "These runs were validated on different text or tokenizers, so their losses are not "
            "comparable. They differ in: %s.%s",
            ", ".join(differing),
            "".join(lines),
        )


def _aspects(stage: Stage, metric: str) -> Aspects:
    data, pin = stage.config.datamodule, stage.pin
    shares = {name: round(share, 9) for name, share in data.shares()[1].items() if share}
    if (source := metric.removeprefix("val/loss/")) in data.mixture:
        shares = {source: 1.0}
    sources = {name: each for name, each in data.sources().items() if name in shares}
    said: Any = [_source_as_said(each) for each in sources.values()]
    found = pin and [
        _source_as_pinned(each, pin.get("sources", {}).get(name, pin), data.trains_on(name))
        for name, each in sources.items()
    ]
    if data.node:
        said = sorted((key, value) for key, value in data.node.items() if "batch" not in key)
    return {
        "the tokenizer": (data.tokenizer, pin and pin.get("tokenizer")),
        "the validation text": (said, found),
        "the mixture's first weights": ([*shares.values()], None),
        "datamodule.val_tokens": (data.val_tokens, None),
        "datamodule.seq_len": (data.seq_len, None),
    }


def _source_as_said(data: DataConfig) -> list[Any]:
    place = data.val_path or (data.source, data.path, data.config, data.revision, data.val_split)
    return [place, *(getattr(data, key) for key in _READING)]


def _source_as_pinned(data: DataConfig, pin: dict[str, Any], is_trained_on: bool) -> list[Any]:
    held_out = _text(pin, "train"), pin.get("version"), data.open_files, is_trained_on
    return [_text(pin, "validation") or held_out, *(getattr(data, key) for key in _READING)]


def _text(pin: dict[str, Any], split: str) -> Any:
    if local := pin.get("local", {}).get(split):
        return [*local.get("files", {}).values()] or local.get("digest")  # whatever their names
    listing = pin.get("hub", {}).get(split)
    return listing and (pin.get("revision"), listing)
