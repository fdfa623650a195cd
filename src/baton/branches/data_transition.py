"""Where a branch goes on in its data, when that data is configured otherwise than its parent's.

A corpus that the parent read goes on from its place, under any name. A new one begins at its start.
Throughout, `old` and `pin` are the parent's config and manifest, and `new` is the branch's config.
A corpus that is not a mixture counts as one source, whose name is empty.
"""

import copy
import glob
from contextlib import suppress
from dataclasses import fields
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

_CORPUS_KEYS = (*(field.name for field in fields(CorpusConfig)), "open_files")
# These keys say only where the text lies. The manifest says what the text is.
_LOCATION_KEYS = (*PATH_KEYS, "revision", "train_split", "val_split", "test_split")

_PinnedSource = tuple[DataConfig, CorpusManifest]


def repin(
    old: DataConfig,
    pin: CorpusManifest,
    new: DataConfig,
    tokenizer: Tokenizer,
    *,
    preparing: bool = False,
) -> CorpusManifest:
    """Return the manifest of `new`. A source of the parent keeps its revision and held-out text."""
    if new.mixture:
        refuse_leaks(new)
    earlier = list(_pinned_sources(old, pin).values())
    pins = {}
    for name, source in new.sources().items():
        with naming(name):
            known = _pin_if_unchanged(source, earlier, pin["version"])
            source_pin = pin_corpus(source, tokenizer, known, preparing=preparing)
        pins[name] = _with_earlier_hold_out(source, source_pin, earlier)
    if not new.mixture:
        return pins[""]
    version = max(source_pin["version"] for source_pin in pins.values())
    return {"version": version, "tokenizer": tokenizer.fingerprint, "sources": pins}


def _pinned_sources(config: DataConfig, pin: CorpusManifest) -> dict[str, _PinnedSource]:
    pins = pins_by_source(pin)
    return {name: (source, pins[name]) for name, source in config.sources().items()}


def _pin_if_unchanged(
    source: DataConfig, earlier: list[_PinnedSource], parents_order: int
) -> CorpusManifest | None:
    """Return the manifest of an earlier source with the same settings, or the same files moved."""
    for old_source, old_pin in earlier:
        if (source.order or parents_order) != old_pin["version"]:
            continue
        changed = {key for key in _CORPUS_KEYS if getattr(source, key) != getattr(old_source, key)}
        if not changed:
            return old_pin
        may_have_moved = changed <= set(PATH_KEYS) and not old_pin.get("hub")
        if may_have_moved and is_same_corpus(source, old_pin):
            return old_pin
    return None


def _with_earlier_hold_out(
    source: DataConfig, pin: CorpusManifest, earlier: list[_PinnedSource]
) -> CorpusManifest:
    """Hold out as much as the parent did of the same text, or the branch would train on it."""
    for old_source, old_pin in earlier:
        if _training_text(old_source, old_pin) == _training_text(source, pin):
            return pin | {key: value for key, value in old_pin.items() if key == "val_tokens"}
    return pin


def relocated(old: DataConfig, pin: CorpusManifest | None, new: DataConfig) -> DataConfig:
    """Return `old` with the paths of `new` for its missing files, if the content there is equal."""
    candidate = copy.deepcopy(old)
    new_corpora = new.corpora()
    for prefix, corpus in candidate.corpora().items():
        for key in PATH_KEYS:
            new_path = getattr(new_corpora.get(prefix), key, None)
            if new_path and _is_missing(getattr(corpus, key)):
                setattr(corpus, key, new_path)
    with suppress(InputError):  # the new paths cannot be read either
        if candidate == old or not pin or is_same_corpus(candidate, pin):
            return candidate
    return old


def _is_missing(path: str | None) -> bool:
    """Only an absolute path is local. Any other names a dataset on the Hub."""
    if not path or not Path(path).is_absolute():
        return False
    return not Path(path).exists() and not glob.glob(path)  # noqa: PTH207


def continued_sources(
    old: DataConfig, pin: CorpusManifest, new: DataConfig, new_pin: CorpusManifest
) -> dict[str, str]:
    """Map each source of `new` whose training text the parent had to its name in the parent."""
    old_texts = {name: _training_text(*each) for name, each in _pinned_sources(old, pin).items()}
    old_names = {}
    for name, (source, source_pin) in _pinned_sources(new, new_pin).items():
        text = _training_text(source, source_pin)
        alike = [old_name for old_name, old_text in old_texts.items() if old_text == text]
        if alike:
            old_names[name] = name if name in alike else alike[0]
    return old_names


def carry_over(
    old: DataConfig,
    pin: CorpusManifest,
    new: DataConfig,
    new_pin: CorpusManifest,
    position: DataPosition | None,
    step: int,
) -> DataPosition | None:
    """Translate the parent's `position` after `step` into a position in `new`.

    Returns None if `new` is a single corpus that is to be read from its start.
    """
    old_names = continued_sources(old, pin, new, new_pin)
    old_places = {"": position}
    if position and old.mixture:
        old_places = position["sources"]

    places = {}
    for name, old_name in old_names.items():
        old_place = old_places.get(old_name)
        if old_place is None:  # the parent has not read this source yet
            continue
        place = {key: value for key, value in old_place.items() if key != mixture.COUNTED_EPOCH}
        held_out_before = _holds_out(pins_by_source(pin)[old_name])
        holds_out_now = _holds_out(pins_by_source(new_pin)[name])
        if old.seq_len != new.seq_len or held_out_before != holds_out_now:
            # The current window would be cut into other sequences, and so repeat some text.
            place = past_its_window(place)
        if not new.mask_documents:
            place = without_marks(place)
        places[name] = place
    if not new.mixture:
        return places.get("")

    carried: DataPosition = mixture.first_position(new) | {"step": step, "sources": places}
    carried["epochs_before"] |= {name: place["epoch"] for name, place in places.items()}
    if position and old.mixture:
        for name, old_name in old_names.items():
            tokens = position["sequences"][old_name] * old.seq_len
            carried["sequences"][name] = tokens // new.seq_len
            carried["epochs_before"][name] = position["epochs_before"][old_name]
        carried["epoch"] = position["epoch"]
        if old.mixture.keys() == new.mixture.keys():
            carried["owed"] = position["owed"]
    return carried


def validation_text(config: DataConfig, pin: CorpusManifest) -> Any:
    """Return a value that is equal for two configs whose `val/loss` means the same."""
    pins = pins_by_source(pin)
    scored = [(pins[name], share) for name, share in config.shares()[1].items() if share]
    return scored, config.seq_len, config.val_tokens, config.mask_documents


def _training_text(source: DataConfig, pin: CorpusManifest) -> Any:
    """Return a value that is equal for two sources in which a position means the same."""
    if "train" in pin.get("hub", {}):
        files = source.path, pin["revision"], [tuple(file) for file in pin["hub"]["train"]]
    else:
        files = pin["local"].get("train", {}).get("digest")
    settings = [getattr(source, key) for key in _CORPUS_KEYS if key not in _LOCATION_KEYS]
    return pin["version"], files, settings


def _holds_out(pin: CorpusManifest) -> bool:
    """A corpus with no validation split holds that text out of its training split."""
    return "validation" not in pin["local"] and "validation" not in pin.get("hub", {})
