"""Pinning a corpus, so that every attempt of a run reads the same text."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from baton.config.schema import CorpusConfig, DataConfig
from baton.data.corpus.cache import DiskCache, cache_root, fingerprint
from baton.data.corpus.files import File, is_local
from baton.data.corpus.hashing import Hashes
from baton.data.corpus.splits import find_splits
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.storage import hub

log = logging.getLogger(__name__)

# A change to blocks or their order is a new order, and the runs of each earlier one keep theirs.
NEWEST_ORDER = 2
MOST_FILES_IN_A_PIN = 2000
CorpusManifest = dict[str, Any]


@dataclass
class Split:
    files: list[File]
    digest: str


def pin_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    previous: CorpusManifest | None = None,
    *,
    preparing: bool = False,
) -> CorpusManifest:
    """Identify a run's data, or check that it is still what the pin `previous` identified.

    A pin holds the order under `version`, the Hub's commit and files under `revision` and `hub`,
    and the content hashes of local files under `local`. A mixture's holds one such pin for each
    of its `sources`.
    """
    order = previous["version"] if previous else config.order or NEWEST_ORDER
    pin: CorpusManifest = {"version": order, "tokenizer": tokenizer.fingerprint}
    if order > NEWEST_ORDER:
        raise InputError(
            f"The run's data has order {order}, and this Baton knows {NEWEST_ORDER}. "
            "Resume it with the version that started it."
        )
    if previous and previous["tokenizer"] != tokenizer.fingerprint:
        raise InputError(
            f"The tokenizer {config.tokenizer} is not the one that the run started with. "
            "Restore that one (each checkpoint holds a copy), or start another run."
        )
    if config.mixture:
        before = previous["sources"] if previous else {}
        pin["sources"] = {}
        if not previous:
            refuse_leaks(config)
        for name, source in config.sources().items():
            with naming(name):
                pin["sources"][name] = pin_corpus(
                    source, tokenizer, before.get(name), preparing=preparing
                )
        return pin
    config = replace(config, order=order)
    if order > 1:  # what is held out follows it, and must not when a program scores less
        pin["val_tokens"] = config.val_tokens
    pin["local"] = _identify(find_splits(config), config, previous)
    if previous:
        _refuse_changes(previous["local"], pin["local"], config)
        return previous
    if config.rows == "chat":
        pin["splitting"] = tokenizer.chat_splitting
    if config.source == "huggingface" and not is_local(str(config.path)):
        pin |= _list_on_hub(config, _records(config), preparing)
    return pin


def refuse_leaks(config: DataConfig) -> None:
    """What one source of a mixture is scored on, another must not train on."""
    trained: dict[Path, str] = {}
    scored: dict[Path, str] = {}
    for name, source in config.sources().items():
        with naming(name):
            for split, files in find_splits(source).items():
                kind = trained if split == "train" and config.trains_on(name) else scored
                kind.update(
                    {Path(file.location).resolve(): name for file in files if split != "test"}
                )
    for path in sorted(trained.keys() & scored.keys()):
        raise InputError(
            f"The source {trained[path]} would train on {path}, which {scored[path]} validates on. "
            f"Move it, or leave it out with datamodule.mixture.{trained[path]}.test_path=."
        )


def pins_by_source(pin: CorpusManifest) -> dict[str, CorpusManifest]:
    return dict(pin.get("sources") or {"": pin})


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Make an error's advice name the keys of that source of a mixture."""
    try:
        yield
    except InputError as error:
        if source and "datamodule.mixture." not in str(error):
            own = "|".join(declared.name for declared in fields(CorpusConfig))
            words = re.sub(
                rf"datamodule\.({own})\b", rf"datamodule.mixture.{source}.\1", str(error)
            )
            error.args = (
                words if words != str(error) else f"datamodule.mixture.{source}: {words}",
            )
        raise


def open_splits(config: DataConfig, pin: CorpusManifest) -> dict[str, Split]:
    """The files of `train`, and of `validation` where there is one, as found from here."""
    splits = {name: hub_split(config, pin, name) for name in pin.get("hub", {}) if name != "test"}
    found = find_splits(replace(config, order=pin["version"]))
    _refuse_changes(pin["local"], _identify(found, config, pin), config)
    return splits | {name: Split(found[name], of["digest"]) for name, of in pin["local"].items()}


def is_same_corpus(config: DataConfig, pin: CorpusManifest) -> bool:
    """Whether the local files are those of `pin`. It stops at the first that is not."""
    if config.mixture:
        sources = config.sources().items()
        return all(is_same_corpus(each, pin["sources"][name]) for name, each in sources)
    splits = find_splits(replace(config, order=pin["version"]))
    if splits.keys() - {"test"} != pin["local"].keys():
        return False
    for split, pinned in pin["local"].items():
        files, then = _with_indexes(splits[split]), _pinned_hashes(pinned, config)
        if then and then.keys() != {file.name for file in files}:
            return False
        with Hashes(files, _records(config)) as hashes:
            for file in files:
                digest = hashes.of(file, pinned.get("piece_bytes"))
                if then and digest != then[file.name]:
                    return False
        if fingerprint({file.name: file.digest for file in files}) != pinned["digest"]:
            return False
    return True


def hub_split(config: DataConfig, pin: CorpusManifest, name: str) -> Split:
    dataset, commit, listing = str(config.path), pin["revision"], pin["hub"][name]
    files = [File(path, hub.file_url(dataset, commit, path), size) for path, size in listing]
    return Split(files, fingerprint(dataset, commit, listing))


def _records(config: DataConfig) -> DiskCache:
    return DiskCache(cache_root(config), "listings")


def _list_on_hub(config: DataConfig, records: DiskCache, preparing: bool) -> CorpusManifest:
    splits = (config.train_split, config.val_split, config.test_split)
    key = fingerprint(config.path, config.config, config.revision, splits)
    versions = [{"number": 0} | json.loads(record) for record in records.get_all(key)]
    known = max(versions, key=lambda record: record["number"], default=None)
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
    if not known or (known["listing"], known["prepared"]) != (listing, preparing):
        number = known["number"] + 1 if known else 1
        records.put_json(key, {"listing": listing, "prepared": preparing, "number": number})
    return listing


def _identify(
    splits: dict[str, list[File]], config: DataConfig, pin: CorpusManifest | None
) -> dict[str, Any]:
    """Each split's digest and, to name what changes, its files' hashes, made as `pin`'s were."""
    records, identities = _records(config), {}
    for split in sorted(splits.keys() - {"test"}):
        files = _with_indexes(splits[split])
        with Hashes(files, records) as known:
            pinned = pin and pin["local"].get(split)
            piece_bytes = pinned.get("piece_bytes") if pinned else known.usual_piece_bytes()
            hashes = {file.name: known.of(file, piece_bytes) for file in files}
        identity: dict[str, Any] = {"digest": fingerprint(hashes)}
        if piece_bytes:
            identity["piece_bytes"] = piece_bytes
        if len(hashes) <= MOST_FILES_IN_A_PIN:
            identity["files"] = hashes
        elif records.get(identity["digest"]) is None:
            records.put_json(identity["digest"], hashes)
        identities[split] = identity
    return identities


def _with_indexes(files: list[File]) -> list[File]:
    return files + [file.index for file in files if file.index]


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
            "Restore it. To use it as it is now, give another run_dir=, or `baton eval` --data; "
            "a branch needs it under another path."
        )
