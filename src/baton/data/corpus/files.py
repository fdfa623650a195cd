"""Finding a corpus's files, and telling their formats from their names."""

import glob
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from baton.cancellation import heartbeat
from baton.data.notes import say_once
from baton.errors import InputError

COMPRESSIONS = {
    ".gz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".xz": "xz",
    ".lzma": "xz",
}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".npy", ".ds"), "tokens"),
}
_NEW_IN_ORDER_2 = (".xz", ".lzma", ".arrow", ".feather", ".ds")
_WAYS_OUT = {
    r"\.(zip|7z|rar|tar|tgz)(\.\w+)?": "an archive: unpack it",
    r"\.(pt|pth|pkl|npz|h5|hdf5|safetensors)": "a stored array: write its ids with numpy.save",
    r"\.(mds|tfrecords?|avro|orc|xlsx?|db|sqlite)(\.\w+)?": "a table: convert it to Parquet",
    r"\.(pdf|docx?|epub|warc)(\.gz)?": "a document format: extract its text",
    r"\.idx": "an index: name the .bin beside it",
}
_CARD = re.compile(
    r"(^|/)(readme|licen[cs]e|changelog|(md5|sha\d*|check)sums?)(\.(md|txt|rst))?$", re.I
)
_METADATA = re.compile(
    r"(^|/)((dataset_(infos?|dict)|state|meta(data)?|manifest|index|vocab|special_tokens_map"
    r"|tokenizer(_config)?)\.json|merges\.txt|cache-\w+\.arrow)$"
)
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
    piece_bytes: int | None = None  # If it is larger, the digest is that of its pieces' hashes.
    index: "File | None" = None  # Megatron's, beside a token file.

    @property
    def remote(self) -> bool:
        return self.location.startswith(("http://", "https://"))

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())

    @property
    def format(self) -> str:
        return known_format(self.name) or "text"

    def __str__(self) -> str:
        return self.location

    def content_digest(self, hash_span: Callable[..., str]) -> str:
        """`hash_span` takes the start and the length of a piece, or nothing for the whole."""
        if not self.piece_bytes or self.size <= self.piece_bytes:
            return hash_span()
        starts = range(0, self.size, self.piece_bytes)
        hashes = "".join(hash_span(start, self.piece_bytes) for start in starts)
        return xxhash.xxh3_64_hexdigest(hashes.encode())

    def hash_content(self, start: int = 0, length: int = sys.maxsize) -> str:
        hasher = xxhash.xxh3_64()
        try:
            with Path(self.location).open("rb") as stream:
                stream.seek(start)
                while chunk := stream.read(min(length, 1 << 20)):
                    heartbeat()
                    hasher.update(chunk)
                    length -= len(chunk)
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}.") from error
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        """Keep the text of a file that was edited during a run out of the run and the cache."""
        if self.remote:
            return
        now = describe(self.location, self.name)
        if (now.size, now.modified) != (self.size, self.modified):
            if now.size != self.size or (
                self.digest and self.digest != self.content_digest(self.hash_content)
            ):
                raise InputError(f"{self} was edited while the run was reading it. Restore it.")
            self.modified = now.modified


def is_local(path: str) -> bool:
    """Whether `path` means files rather than a Hub dataset's id."""
    return path.startswith(("/", ".", "~")) or glob.has_magic(path) or Path(path).exists()


def find_files(path: str, order: int | None = None) -> list[File]:
    """The data files of a file, folder or glob, sorted by name. Hidden files are passed over.

    A run of order 1 finds what release 1 did, and so goes on with the files that it pinned.
    """
    root = Path(path).expanduser().absolute()
    if root.is_file():
        return [describe(str(root), root.name)]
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
            is_known = known_format(name) and not (
                order == 1 and name.lower().endswith(_NEW_IN_ORDER_2)
            )
            (names if is_known else unknown).add(name)
    if order != 1:
        if cards := about_the_data(names, has_others=any(map(way_out, unknown))):
            names -= cards
            some = ", ".join(sorted(cards)[:3]) + ", ..." * (len(cards) > 3)
            say_once(logging.INFO, f"{path}: left out as cards or metadata: {some}")
        indexes = {name.removesuffix(".bin") + ".idx" for name in names if name.endswith(".bin")}
        names, unknown = names - indexes, unknown - indexes
    files = [describe(str(root / name), name) for name in sorted(names)]
    _mention_unread(path, files, [root / name for name in sorted(unknown - names)])
    return files


def way_out(name: str) -> str | None:
    """For a format that is not read: what it is, and what to do."""
    ways = (way for end, way in _WAYS_OUT.items() if re.search(end + "$", name, re.I))
    return None if known_format(name) else next(ways, None)


def _mention_unread(path: str, files: list[File], unread: list[Path]) -> None:
    refused = [file for file in unread if way_out(file.name)]
    why = f"{refused[0].name}, which is {way_out(refused[0].name)}" if refused else ""
    if files and unread:
        size = sum(file.stat().st_size for file in refused if file.exists())
        level = logging.WARNING if size > sum(file.size for file in files) else logging.INFO
        example = why if level == logging.WARNING else unread[0].name
        say_once(
            level, f"{path}: passed over {len(unread)} files of other types, such as {example}."
        )
    elif refused:
        raise InputError(f"No files matched {path}. It holds {why}.")
    elif unread:
        raise InputError(
            f"No files matched {path}. It holds {unread[0].name}, but in a folder only "
            f"{', '.join(FORMATS)} are read. A glob such as 'FOLDER/**/*.py' reads others as text."
        )
    elif not files:
        hint = f" For Megatron's prefix, name {path}.bin." if Path(f"{path}.bin").exists() else ""
        raise InputError(f"No files matched {path}.{hint}")


def python_stdlib() -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    names = sorted(name for name in _walk(root, ".", _NOT_STDLIB) if name.endswith(".py"))
    return [describe(str(root / name), name) for name in names]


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


def known_format(name: str) -> str | None:
    stem, dot, suffix = name.lower().rpartition(".")
    return known_format(stem) if dot + suffix in COMPRESSIONS else FORMATS.get(dot + suffix)


def about_the_data(names: set[str], has_others: bool = False) -> set[str]:
    """Cards, licences and metadata. Among notes in Markdown, a README is one more note."""
    metadata = {name for name in names if _METADATA.search(name)}
    cards = {name for name in names if _CARD.search(name)}
    rest = names - metadata - cards
    if not (rest or has_others):
        return metadata if cards else set()
    has_records = any(known_format(name) not in ("text", None) for name in rest)
    has_notes = any(name.lower().endswith(".md") or not known_format(name) for name in rest)
    return metadata if has_notes and not has_records else metadata | cards


def describe(location: str, name: str) -> File:
    try:
        status = Path(location).stat()
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error.strerror}.") from error
    return File(name, location, status.st_size, status.st_mtime_ns)
