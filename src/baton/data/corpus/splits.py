"""Which local files are for training, for validation and for testing."""

import logging
import re
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

from baton.config.schema import DataConfig
from baton.data.corpus.files import (
    File,
    describe,
    find_files,
    is_local,
    known_format,
    python_stdlib,
)
from baton.data.notes import say_once
from baton.errors import InputError

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
# For `files`. A name with two of these, such as `val_train`, is not trained on.
_NAMES = {
    split: re.compile(rf"(?<![a-z])({words})(set|data)?(?![a-z])", re.I)
    for split, words in {
        "test": "test|testing",
        "validation": "validation|valid|val|dev|eval|held[-_]?out|holdout",
        "train": "train|training",
    }.items()
}
_HUB_METADATA = {"readme.md", "dataset_infos.json", "dataset_info.json", "state.json"}


def find_splits(config: DataConfig) -> dict[str, list[File]]:
    """The local files of `train`, and of `validation` where there is such a split."""
    splits: dict[str, list[File]] = {}
    find = partial(find_files, order=config.order)
    if config.source == "python_stdlib":
        splits["train"] = python_stdlib()
    elif not config.path:
        raise InputError(f"datamodule={config.source} needs datamodule.path=...")
    elif config.source == "huggingface" and is_local(config.path):
        splits = _split_local_copy(find(config.path), config)
    elif config.source == "files" and config.order == 1:
        splits = _split_token_files(find(config.path))
        _warn_of_other_splits(splits["train"], "datamodule.order=1 splits only token files")
    elif config.source == "files":
        splits = _split_by_name(find(config.path), config)
    if config.val_path:
        splits["validation"] = find(config.val_path)
    if "train" in splits and (config.val_path or config.test_path):
        others = splits.get("validation", []) + (find(config.test_path) if config.test_path else [])
        taken = {Path(file.location).resolve() for file in others}
        splits["train"] = [f for f in splits["train"] if Path(f.location).resolve() not in taken]
        if not splits["train"]:
            raise InputError("Every training file is also in datamodule.val_path or test_path.")
    for file in chain(*splits.values()) if config.order != 1 else ():
        stem, suffix = file.location[:-4], file.location[-4:]
        if suffix == ".bin" and Path(f"{stem}.idx").is_file():
            file.index = describe(f"{stem}.idx", f"{file.name[:-4]}.idx")
    return splits


def _split_by_name(files: list[File], config: DataConfig) -> dict[str, list[File]]:
    """A dataset's files say their split. A note called `blood-test.md` does not."""
    if any(f.format == "tokens" and _split_of(f.name) == "train" for f in files):
        files = [f for f in files if f.format == "tokens"]  # nanoGPT keeps the text beside
    if config.train_split == "all" or len(files) == 1:
        return {"train": files}
    asked = config.train_split, config.val_split or "validation", config.test_split or "test"
    if asked != ("train", "validation", "test"):
        return _split_local_copy(files, config)
    named = {f.name: _named_split(f.name) for f in files if known_format(f.name)}
    is_dataset = 2 * sum(map(bool, named.values())) > len(files)
    splits: dict[str, list[File]] = {"train": []}
    for file in files:
        split = named.get(file.name)
        if split and (file.format == "text" or file.name.endswith(".json")) and not is_dataset:
            split = split if _NAMES[split].fullmatch(re.split(r"[/.]", file.name)[0]) else None
        splits.setdefault(split or "train", []).append(file)
    if not splits["train"]:  # then these are what was asked for
        _warn_of_other_splits(files, "datamodule.path has no other files")
        return {"train": files}
    _warn_of_other_splits(splits["train"], "Name it in datamodule.val_path or test_path if need be")
    if others := [
        f"{len(v)} for {k}, such as {v[0].name}" for k, v in splits.items() if k != "train"
    ]:
        say_once(
            logging.INFO,
            f"{config.path}: by their names, some files are not trained on ({'; '.join(others)}). "
            "datamodule.train_split=all trains on them too.",
        )
    if not config.val_split:
        splits.pop("validation", None)
    return splits


def _named_split(name: str) -> str | None:
    """A folder that is a split's name says it. Otherwise the innermost word does."""
    *folders, file = name.split("/")
    exact = (s for folder in folders for s, word in _NAMES.items() if word.fullmatch(folder))
    inside = (
        s for part in (file, *folders[::-1]) for s, word in _NAMES.items() if word.search(part)
    )
    return next(chain(exact, inside), None)


def _warn_of_other_splits(training: list[File], why: str) -> None:
    for file in training if len(training) > 1 else ():
        if known_format(file.name) and (split := _named_split(file.name)) not in (None, "train"):
            say_once(
                logging.WARNING, f"{file} is named like {split} text, and is trained on. {why}."
            )
            return


def _split_local_copy(files: list[File], config: DataConfig) -> dict[str, list[File]]:
    if len(files) == 1:
        return {"train": files}
    files = [f for f in files if PurePosixPath(f.name).name.lower() not in _HUB_METADATA]
    if config.config:
        folder = f"/{config.config}/".replace("-", "/")
        chosen = [f for f in files if folder in f"/{f.name}".replace("-", "/")]
        folders = {f.name.split("/")[0] for f in files if "/" in f.name}
        if not chosen and len(others := sorted(d for d in folders if not _split_of(d))) > 1:
            raise InputError(
                f"{config.path} has no folder for datamodule.config={config.config}. "
                f"It has: {', '.join(others)}."
            )
        files = chosen or files
    wanted = {
        "train": config.train_split,
        "validation": config.val_split,
        "test": config.test_split,
    }
    splits = {
        split: [f for f in files if _has_word(f.name, _SPLIT_WORDS.get(name, {name}))]
        for split, name in wanted.items()
        if name
    }
    if not splits["train"] and config.train_split == "train":
        splits["train"] = [f for f in files if not _split_of(f.name)]
    if not splits["train"]:
        raise InputError(
            f"{config.path} has no file of the split '{config.train_split}', only "
            f"{', '.join(f.name for f in files[:5])}. Name the files outright: "
            "datamodule.path=FILE datamodule.val_path=FILE."
        )
    training = {f.name for f in splits["train"]}
    splits = {
        s: [f for f in found if s == "train" or f.name not in training]
        for s, found in splits.items()
    }
    return {split: found for split, found in splits.items() if found}


def _split_token_files(files: list[File]) -> dict[str, list[File]]:
    """Order 1's rule. nanoGPT and llm.c keep `train` and `val` token files in one folder."""
    tokens = [f for f in files if f.format == "tokens"]
    if any(_split_of(f.name) == "train" for f in tokens):
        splits: dict[str, list[File]] = {}
        for file in tokens:
            splits.setdefault(_split_of(file.name) or "train", []).append(file)
        return splits
    return {"train": files}


def _split_of(name: str) -> str | None:
    return next((split for split, words in _SPLIT_WORDS.items() if _has_word(name, words)), None)


def _has_word(name: str, words: set[str]) -> bool:
    lowered = name.lower()
    return any(
        word.lower() in lowered and re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name, re.I)
        for word in words
    )
