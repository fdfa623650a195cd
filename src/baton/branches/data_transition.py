"""Where a branch goes on in its data, when that is not configured as its parent's was.

A corpus that the parent read goes on from its place, under any name. Another begins at its start.
"""

import copy
import glob
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from baton.config.parse import PATH_KEYS
from baton.config.schema import CorpusConfig, DataConfig
from baton.data.corpus.manifest import (
    CorpusManifest,
    is_same_corpus,
    naming,
    pin_corpus,
    pins_by_source,
    refuse_leaks,
)
from baton.data.sampling import mixture
from baton.data.sampling.order import DataPosition
from baton.data.sampling.packing import past_its_window, without_marks
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

_CORPUS_KEYS = (*(declared.name for declared in fields(CorpusConfig)), "open_files")
# They say where text lies, and the pin says what it is.
_WHERE = (*PATH_KEYS, "revision", "train_split", "val_split", "test_split")


def repin(
    old: DataConfig,
    pin: CorpusManifest,
    new: DataConfig,
    tokenizer: Tokenizer,
    *,
    preparing: bool = False,
) -> CorpusManifest:
    """The pin of `new`. What it shares with `old` keeps its revision and its held-out text."""
    before = [(source, pins_by_source(pin)[name]) for name, source in old.sources().items()]

    def is_unchanged(source: DataConfig, earlier: DataConfig, its_pin: CorpusManifest) -> bool:
        differing = {k for k in _CORPUS_KEYS if getattr(source, k) != getattr(earlier, k)}
        has_moved = differing <= {*PATH_KEYS} and not its_pin.get("hub")
        if (source.order or pin["version"]) != its_pin["version"]:
            return False
        return not differing or (has_moved and is_same_corpus(source, its_pin))

    def pin_of(source: DataConfig) -> CorpusManifest:
        known = next((each for then, each in before if is_unchanged(source, then, each)), None)
        found = pin_corpus(source, tokenizer, known, preparing=preparing)
        alike = (each for then, each in before if _text(then, each) == _text(source, found))
        return found | {k: v for k, v in next(alike, {}).items() if k == "val_tokens"}

    if new.mixture:
        refuse_leaks(new)
    pins = {}
    for name, source in new.sources().items():
        with naming(name):
            pins[name] = pin_of(source)
    version = max(each["version"] for each in pins.values())
    return pins.get("") or {"version": version, "tokenizer": tokenizer.fingerprint, "sources": pins}


def relocated(old: DataConfig, pin: CorpusManifest | None, new: DataConfig) -> DataConfig:
    """`old`, with files that are gone looked for where `new` reads, if they are the same there."""
    found = copy.deepcopy(old)
    for prefix, corpus in found.corpora().items():
        for key in PATH_KEYS:
            place, other = getattr(corpus, key), getattr(new.corpora().get(prefix), key, None)
            is_local = place and other and Path(place).is_absolute()
            if is_local and not (Path(place).exists() or glob.glob(place)):  # noqa: PTH207
                setattr(corpus, key, other)
    with suppress(InputError):
        return found if found == old or not pin or is_same_corpus(found, pin) else old
    return old


def origins(
    old: DataConfig, pin: CorpusManifest, new: DataConfig, new_pin: CorpusManifest
) -> dict[str, str]:
    """For each source of `new` whose training text `old` has too, its name there."""
    before = {k: _text(source, pins_by_source(pin)[k]) for k, source in old.sources().items()}
    found = {}
    for name, source in new.sources().items():
        text = _text(source, pins_by_source(new_pin)[name])
        if alike := [each for each in before if before[each] == text]:
            found[name] = name if name in alike else alike[0]
    return found


def carry_over(
    old: DataConfig,
    pin: CorpusManifest,
    new: DataConfig,
    new_pin: CorpusManifest,
    position: DataPosition | None,
    step: int,
) -> DataPosition | None:
    """The position in `new` after `step`, from that in `old`."""
    places, renamed = {}, origins(old, pin, new, new_pin)
    before = position["sources"] if position and old.mixture else {"": position}
    for name, origin in renamed.items():
        if (place := before.get(origin)) is None:
            continue  # it has not been read yet
        place = {key: value for key, value in place.items() if key != mixture.COUNTED_EPOCH}
        pins = pins_by_source(pin)[origin], pins_by_source(new_pin)[name]
        if old.seq_len != new.seq_len or _holds_out(pins[0]) != _holds_out(pins[1]):
            place = past_its_window(place)  # which would now be cut into other sequences
        places[name] = place if new.mask_documents else without_marks(place)
    if not new.mixture:
        return places.get("")
    start: DataPosition = mixture.first_position(new) | {"step": step, "sources": places}
    start["epochs_before"] |= {name: place["epoch"] for name, place in places.items()}
    if not (position and old.mixture):
        return start
    for name, origin in renamed.items():
        start["sequences"][name] = position["sequences"][origin] * old.seq_len // new.seq_len
        start["epochs_before"][name] = position["epochs_before"][origin]
    owed = position["owed"] if old.mixture.keys() == new.mixture.keys() else start["owed"]
    return start | {"epoch": position["epoch"], "owed": owed}


def validation_text(config: DataConfig, pin: CorpusManifest) -> Any:
    """Equal for two configs whose `val/loss` means the same."""
    weights, pins = config.shares()[1], pins_by_source(pin)
    scored = [(pins[name], share) for name, share in weights.items() if share]
    return scored, config.seq_len, config.val_tokens, config.mask_documents


def _text(source: DataConfig, pin: CorpusManifest) -> Any:
    """Equal for two sources in which a position means the same."""
    keys = replace(source, **dict.fromkeys(_WHERE))  # type: ignore[arg-type]
    files = pin["local"].get("train", {}).get("digest")
    if "train" in pin.get("hub", {}):
        files = source.path, pin["revision"], [tuple(file) for file in pin["hub"]["train"]]
    return pin["version"], files, [getattr(keys, name) for name in _CORPUS_KEYS]


def _holds_out(pin: CorpusManifest) -> bool:
    return "validation" not in pin["local"] | pin.get("hub", {})
