"""The cache on disk, which ranks, requeues and the members of a sweep share. It takes no lock."""

import functools
import json
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from baton.config.schema import DataConfig
from baton.errors import InputError
from baton.storage import lock

log = logging.getLogger(__name__)

SHARDS = 8
BUCKETS = 16_384
_LINK = struct.Struct("<Q")
_HEADER = struct.Struct("<16sQQQ")  # key's hash, previous record, length, the value's checksum


def cache_root(config: DataConfig) -> Path:
    return Path(config.cache_dir or os.environ.get("BATON_CACHE") or _users_cache()).expanduser()


def writable(root: Path, name: str = "") -> Path:
    """Where to add to the cache's folder `name`: there, unless it is read-only."""
    if not root.is_dir() or _can_write(root / name):
        return root / name
    if _can_write(_users_cache() / name):
        return _users_cache() / name
    spare = Path(tempfile.gettempdir(), f"baton-{os.getuid()}")
    with suppress(OSError):
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():
            return spare / name
    return root / name


def fingerprint(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


class DiskCache:
    """A hash table in a few append-only files, because clusters limit inodes.

    A file starts with one link a bucket, to its newest record, and each record links to the one
    before. A look-up therefore needs no index in memory. The link is written last, and a record
    that fails its checksum counts as absent, so a torn or damaged entry is simply made again.

    A shard has as many files as it has had writers at one instant. A writer marks the first free
    one as busy, and never waits. If it is killed there, that file is only read from then on.
    """

    def __init__(self, root: Path, name: str) -> None:
        self.folder = writable(root, name)
        self._folders = list(dict.fromkeys([root / name, self.folder]))

    def get(self, key: str) -> bytes | None:
        return next(self.get_all(key), None)

    def get_all(self, key: str) -> Iterator[bytes]:
        """Every value that was put under `key`. Only within a file does the newest come first."""
        name, shard, bucket = _locate(key)
        for folder in self._folders:
            for number in count():
                try:
                    yield from _read(_file(folder, shard, number), bucket, name)
                except (FileNotFoundError, NotADirectoryError):
                    if number:
                        break

    def put(self, key: str, value: bytes) -> None:
        name, shard, bucket = _locate(key)
        with self._writing(), self._free_file(shard) as path, path.open("r+b") as file:
            offset = max(os.fstat(file.fileno()).st_size, BUCKETS * _LINK.size)
            previous, checksum = _read_link(file.fileno(), bucket), xxhash.xxh3_64_intdigest(value)
            file.seek(offset)
            file.write(_HEADER.pack(name, previous, len(value), checksum))
            file.write(value)
            file.seek(bucket)
            file.write(_LINK.pack(offset))

    def get_json(self, key: str) -> Any:
        value = self.get(key)
        return None if value is None else json.loads(value)

    def put_json(self, key: str, value: Any) -> None:
        self.put(key, json.dumps(value).encode())

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Yield whether nobody else is making `key`."""
        with ExitStack() as held:
            with self._writing():
                ours = held.enter_context(lock.claim(self.folder / f"{fingerprint(key)}.claim"))
            yield ours

    def disk_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.cache"))

    @contextmanager
    def _free_file(self, shard: int) -> Iterator[Path]:
        """Open and close it inside: that is when NFS shows one node what another has written."""
        for number in count(1):
            path = _file(self.folder, shard, number)
            lock.create_new(path)  # before its mark, since readers stop at a missing file
            if os.access(path, os.W_OK) and lock.create_new(path.with_suffix(".busy")):
                break
        try:
            yield path
        finally:
            path.with_suffix(".busy").unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if self.folder != self._folders[0]:
                _say_read_only(self._folders[0].parent, self.folder.parent)
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to the cache in {self.folder}: {error.strerror or error}. "
                "Set datamodule.cache_dir or BATON_CACHE to a writable folder with room."
            ) from error


def _users_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "baton").expanduser()


def _can_write(folder: Path) -> bool:
    nearest = (path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return os.access(next(nearest), os.W_OK)


@functools.cache
def _say_read_only(root: Path, spare: Path) -> None:
    log.info("The cache in %s is read-only. What it lacks goes to %s.", root, spare)


def _locate(key: str) -> tuple[bytes, int, int]:
    name = xxhash.xxh3_128_digest(key.encode())
    bucket, shard = divmod(int.from_bytes(name) % (BUCKETS * SHARDS), SHARDS)
    return name, shard, bucket * _LINK.size


def _file(folder: Path, shard: int, number: int) -> Path:
    """Number 0 is left to earlier releases, whose jobs may still be adding to it."""
    return folder / (f"{shard}.{number}.cache" if number else f"{shard}.cache")


def _read(path: Path, bucket: int, name: bytes) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        offset, end = _read_link(descriptor, bucket), os.fstat(descriptor).st_size
        # Links only point backwards, so that not even a damaged chain can loop.
        while 0 < offset <= end - _HEADER.size:
            header = os.pread(descriptor, _HEADER.size, offset)
            found, previous, length, checksum = _HEADER.unpack(header)
            if found == name and offset + length <= end:
                value = os.pread(descriptor, length, offset + _HEADER.size)
                if xxhash.xxh3_64_intdigest(value) == checksum:
                    yield value
            end, offset = offset, previous


def _read_link(descriptor: int, bucket: int) -> int:
    return int.from_bytes(os.pread(descriptor, _LINK.size, bucket), "little")
