"""Finding a corpus's files, and telling their formats and splits from their names."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from baton.config.schema import DataConfig
from baton.errors import InputError

log = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
_HUB_METADATA = {"readme.md", "dataset_infos.json", "dataset_info.json", "state.json"}
# Third-party code, tests that are broken on purpose, and generated tables.
_NOT_STDLIB = re.compile(
    r"(site|dist)-packages|tests?$|idlelib|lib2to3|encodings|pydoc_data|config-|_sysconfig|__py"
)


@dataclass
class File:
    name: str  # Relative to the corpus, so that a moved corpus is the same corpus.
    location: str  # A path or a URL.
    size: int
    modified: int = 0
    digest: str | None = None  # Of the content, once the corpus has been pinned.

    @property
    def remote(self) -> bool:
        return self.location.startswith(("http://", "https://"))

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())

    @property
    def format(self) -> str:
        return _known_format(self.name) or "text"

    def __str__(self) -> str:
        return self.location

    def hash_content(self) -> str:
        hasher = xxhash.xxh3_64()
        try:
            with Path(self.location).open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    hasher.update(chunk)
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}.") from error
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        """Keep the text of a file that was edited during a run out of the run and the cache."""
        if self.remote:
            return
        now = _describe(self.location, self.name)
        if (now.size, now.modified) != (self.size, self.modified):
            if now.size != self.size or self.digest not in (None, self.hash_content()):
                raise InputError(f"{self} was edited while the run was reading it. Restore it.")
            self.modified = now.modified


def is_local(path: str) -> bool:
    """Whether `path` means files rather than a Hub dataset's id."""
    return path.startswith(("/", ".", "~")) or glob.has_magic(path) or Path(path).exists()


def find_files(path: str) -> list[File]:
    """The data files of a file, folder or glob, sorted by name. Hidden files are passed over."""
    root = Path(path).expanduser().absolute()
    if root.is_file():
        return [_describe(str(root), root.name)]
    # A name that exists is not a pattern, whatever brackets it has.
    while not root.exists():
        root = root.parent
    pattern = str(Path(path).expanduser().absolute().relative_to(root))
    names: set[str] = set()
    unknown: set[str] = set()
    for match in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
        if not (root / match).is_dir():
            names.add(match)
            continue
        for name in _walk(root, match):
            (names if _known_format(name) else unknown).add(name)
    unknown -= names
    if not names and unknown:
        raise InputError(
            f"No files matched {path}. It holds {min(unknown)}, but in a folder only "
            f"{', '.join(FORMATS)} are read. A glob such as 'FOLDER/**/*.py' reads others as text."
        )
    if not names:
        raise InputError(f"No files matched {path}.")
    if unknown:
        log.info(
            "%s: passed over %d files of other types, such as %s", path, len(unknown), min(unknown)
        )
    return [_describe(str(root / name), name) for name in sorted(names)]


def find_splits(config: DataConfig) -> dict[str, list[File]]:
    """The local files of `train`, and of `validation` where there is such a split."""
    splits: dict[str, list[File]] = {}
    if config.source == "python_stdlib":
        splits["train"] = _python_stdlib()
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


def _python_stdlib() -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    names = sorted(name for name in _walk(root, ".", _NOT_STDLIB) if name.endswith(".py"))
    return [_describe(str(root / name), name) for name in names]


def _walk(
    root: Path, folder: str, skip: re.Pattern[str] = re.compile(r"\.|__MACOSX$")
) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(root / folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        seen.add(here.resolve())
        # A link back to a folder that was read already would never end.
        folders[:] = sorted(
            name for name in folders if not skip.match(name) and (here / name).resolve() not in seen
        )
        relative = here.relative_to(root)
        yield from (str(relative / name) for name in names if not skip.match(name))


def _known_format(name: str) -> str | None:
    stem, dot, suffix = name.lower().rpartition(".")
    return _known_format(stem) if dot + suffix in COMPRESSIONS else FORMATS.get(dot + suffix)


def _describe(location: str, name: str) -> File:
    try:
        status = Path(location).stat()
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error.strerror}.") from error
    return File(name, location, status.st_size, status.st_mtime_ns)
