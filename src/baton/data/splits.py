"""Which local files are for training, for validation and for testing."""

import re
from pathlib import Path, PurePosixPath

from baton.config.schema import DataConfig
from baton.data.files import File, find_files, is_local, python_stdlib
from baton.errors import InputError

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
_HUB_METADATA = {"readme.md", "dataset_infos.json", "dataset_info.json", "state.json"}


def find_splits(config: DataConfig) -> dict[str, list[File]]:
    """The local files of `train`, and of `validation` where there is such a split."""
    splits: dict[str, list[File]] = {}
    if config.source == "python_stdlib":
        splits["train"] = python_stdlib()
    elif not config.path:
        raise InputError(f"datamodule={config.source} needs datamodule.path=...")
    elif config.source == "huggingface" and is_local(config.path):
        splits = _split_local_copy(find_files(config.path), config)
    elif config.source == "files":
        splits = _split_token_files(find_files(config.path))
    if config.val_path:
        splits["validation"] = find_files(config.val_path)
    if "train" in splits and (config.val_path or config.test_path):
        others = splits.get("validation", []) + (
            find_files(config.test_path) if config.test_path else []
        )
        taken = {Path(file.location).resolve() for file in others}
        splits["train"] = [f for f in splits["train"] if Path(f.location).resolve() not in taken]
        if not splits["train"]:
            raise InputError("Every training file is also in datamodule.val_path or test_path.")
    return splits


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
    """nanoGPT and llm.c keep `train` and `val` token files in one folder, beside their text."""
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
    return any(re.search(rf"(?<![a-z]){re.escape(w)}(?![a-z])", name, re.I) for w in words)
