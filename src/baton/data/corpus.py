"""Pinning a corpus, so that every attempt of a run reads the same text."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from baton import hub
from baton.config.schema import DataConfig
from baton.data.cache import Cache, cache_root, fingerprint
from baton.data.files import File, is_local
from baton.data.splits import find_splits
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

log = logging.getLogger(__name__)

# Raise it with any change to blocks or order: old runs are then refused, not silently reordered.
FORMAT_VERSION = 1
MOST_FILES_IN_A_PIN = 2000
Pin = dict[str, Any]


@dataclass
class Split:
    files: list[File]
    digest: str


def pin_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    previous: Pin | None = None,
    *,
    preparing: bool = False,
) -> Pin:
    """Identify a run's data, or check that it is still what the pin `previous` identified.

    A pin holds the Hub's commit and files under `revision` and `hub`, and the content hashes of
    local files under `local`.
    """
    pin: Pin = {"version": FORMAT_VERSION, "tokenizer": tokenizer.fingerprint}
    if previous and previous["version"] != FORMAT_VERSION:
        raise InputError(
            f"The run's data order has format {previous['version']}, and this Baton has "
            f"{FORMAT_VERSION}. Resume it with the version that started it."
        )
    if previous and previous["tokenizer"] != tokenizer.fingerprint:
        raise InputError(
            f"The tokenizer {config.tokenizer} is not the one that the run started with. "
            "Restore that one (each checkpoint holds a copy), or start another run."
        )
    pin["local"] = _identify(find_splits(config), config)
    if previous:
        _refuse_changes(previous["local"], pin["local"], config)
        return previous
    if config.source == "huggingface" and not is_local(str(config.path)):
        pin |= _list_on_hub(config, _records(config), preparing)
    return pin


def open_splits(config: DataConfig, pin: Pin) -> dict[str, Split]:
    """The files of `train`, and of `validation` where there is one, as found from here."""
    splits = {name: hub_split(config, pin, name) for name in pin.get("hub", {}) if name != "test"}
    found = find_splits(config)
    _refuse_changes(pin["local"], _identify(found, config), config)
    return splits | {name: Split(found[name], of["digest"]) for name, of in pin["local"].items()}


def hub_split(config: DataConfig, pin: Pin, name: str) -> Split:
    dataset, commit, listing = str(config.path), pin["revision"], pin["hub"][name]
    files = [File(path, hub.file_url(dataset, commit, path), size) for path, size in listing]
    return Split(files, fingerprint(dataset, commit, listing))


def _records(config: DataConfig) -> Cache:
    return Cache(cache_root(config) / "listings")


def _list_on_hub(config: DataConfig, records: Cache, preparing: bool) -> Pin:
    splits = (config.train_split, config.val_split, config.test_split)
    key = fingerprint(config.path, config.config, config.revision, splits)
    known = records.get_json(key)
    # What was prepared is used without asking, because the job may have no network.
    if known and known["prepared"] and not preparing:
        return dict(known["listing"])
    try:
        listing = hub.list_dataset(config)
    except hub.HubUnreachable:
        if not known:
            raise
        listing = known["listing"]
        log.info(
            "The Hub cannot be reached; using the revision %s from the cache", listing["revision"]
        )
    if known != (record := {"listing": listing, "prepared": preparing}):
        records.put_json(key, record)
    return listing


def _identify(splits: dict[str, list[File]], config: DataConfig) -> dict[str, Any]:
    """Each split's digest and, to name what changes, its files' hashes."""
    records, identities = _records(config), {}
    for split in sorted(splits.keys() - {"test"}):
        hashes = _hash_files(splits[split], records)
        identity: dict[str, Any] = {"digest": fingerprint(hashes)}
        if len(hashes) <= MOST_FILES_IN_A_PIN:
            identity["files"] = hashes
        elif records.get(identity["digest"]) is None:
            records.put_json(identity["digest"], hashes)
        identities[split] = identity
    return identities


def _hash_files(files: list[File], records: Cache) -> dict[str, str]:
    """Content hashes by name. A file with the size and time that it had before is not read."""
    key = fingerprint(files[0].location, files[-1].location)
    known: dict[str, str] = records.get_json(key) or {}
    stamps = [fingerprint(file.location, file.size, file.modified) for file in files]
    unread = sum(file.size for file, stamp in zip(files, stamps, strict=True) if stamp not in known)
    if unread > 5e9:
        log.info("Reading %.0f GB once, to identify the corpus", unread / 1e9)
    # A file written this instant could be written again with the same time stamp.
    settled = time.time_ns() - 50_000_000
    hashes, remembered = {}, {}
    for file, stamp in zip(files, stamps, strict=True):
        hashes[file.name] = file.digest = known.get(stamp) or file.hash_content()
        if file.modified < settled:
            remembered[stamp] = hashes[file.name]
    if remembered != known:
        records.put_json(key, remembered)
    return hashes


def _pinned_hashes(pinned: dict[str, Any], config: DataConfig) -> dict[str, str]:
    if not pinned:
        return {}
    return pinned.get("files") or _records(config).get_json(pinned["digest"]) or {}


def _refuse_changes(pinned: dict[str, Any], found: dict[str, Any], config: DataConfig) -> None:
    for split in sorted(pinned.keys() | found.keys()):
        then, now = pinned.get(split, {}), found.get(split, {})
        if then.get("digest") == now.get("digest"):
            continue
        old, new = _pinned_hashes(then, config), _pinned_hashes(now, config)
        changes = [f"{name} was edited" for name in old if new.get(name, old[name]) != old[name]]
        changes += [f"{name} was removed" for name in old if name not in new]
        changes += [f"{name} was added" for name in new if name not in old]
        if then and not old:
            changes = ["its files differ"]
        more = f", and {len(changes) - 5} more" if len(changes) > 5 else ""
        raise InputError(
            f"The {split} data has changed since the run started: {', '.join(changes[:5])}{more}. "
            "Restore it. To use it as it is now, give another run_dir=, or `baton eval` --data."
        )
