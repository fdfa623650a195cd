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

    def content_digest(self, hash_span: Callable[..., str]) -> str:
        """`hash_span` takes the start and the length of a piece, or nothing for the whole."""
        if not self.piece_bytes or self.size <= self.piece_bytes:
            return hash_span()
        starts = range(0, self.size, self.piece_bytes)
        hashes = "".join(hash_span(start, self.piece_bytes) for start in starts)
        return xxhash.xxh3_64_hexdigest(hashes.encode())

    def hash_content(
        self, start: int = 0, length: int = sys.maxsize, *, pulse: Callable[[], None] = lambda: None
    ) -> str:
        hasher = xxhash.xxh3_64()
        try:
            with Path(self.location).open("rb") as stream:
                stream.seek(start)
                while chunk := stream.read(min(length, 1 << 20)):
                    pulse()
                    hasher.update(chunk)
                    length -= len(chunk)
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}.") from error
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        """Keep the text of a file that was edited during a run out of the run and the cache."""
        if self.remote:
            return
        now = _describe(self.location, self.name)
        if (now.size, now.modified) != (self.size, self.modified):
            if now.size != self.size or (
                self.digest and self.digest != self.content_digest(self.hash_content)
            ):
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


def python_stdlib() -> list[File]:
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
