"""The cache on disk, which ranks, requeues and the members of a sweep share."""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from baton.config.schema import DataConfig
from baton.errors import InputError

SHARDS = 8
BUCKETS = 16_384
_LINK = struct.Struct("<Q")
_HEADER = struct.Struct("<16sQQQ")  # key's hash, previous record, length, the value's checksum


def cache_root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "baton"
    return Path(config.cache_dir or os.environ.get("BATON_CACHE") or default).expanduser()


def fingerprint(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


class Cache:
    """A hash table in a few append-only files, because clusters limit inodes.

    A file starts with one link a bucket, to its newest record, and each record links to the one
    before. A look-up therefore needs no index in memory. The link is written last, and a record
    that fails its checksum counts as absent, so a torn or damaged entry is simply made again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> bytes | None:
        name, path, bucket = self._locate(key)
        with suppress(FileNotFoundError, NotADirectoryError), path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            end, offset = os.fstat(descriptor).st_size, _read_link(descriptor, bucket)
            # Links only point backwards, so that not even a damaged chain can loop.
            while 0 < offset <= end - _HEADER.size:
                header = os.pread(descriptor, _HEADER.size, offset)
                found, previous, length, checksum = _HEADER.unpack(header)
                if found == name and offset + length <= end:
                    value = os.pread(descriptor, length, offset + _HEADER.size)
                    if xxhash.xxh3_64_intdigest(value) == checksum:
                        return value
                end, offset = offset, previous
        return None

    def put(self, key: str, value: bytes) -> None:
        name, path, bucket = self._locate(key)
        with self._writing(), self._locked(path.with_suffix(".lock"), patience=30):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "r+b") as file:
                offset = max(os.fstat(descriptor).st_size, BUCKETS * _LINK.size)
                previous, checksum = _read_link(descriptor, bucket), xxhash.xxh3_64_intdigest(value)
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
        """Yield whether nobody else is making `key`. This saves work; correctness needs no lock."""
        path = self.folder / f"{fingerprint(key)}.claim"
        with self._locked(path, patience=0) as ours:
            try:
                yield ours
            finally:
                if ours:
                    path.unlink(missing_ok=True)

    def disk_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.cache"))

    def _locate(self, key: str) -> tuple[bytes, Path, int]:
        name = xxhash.xxh3_128_digest(key.encode())
        bucket, shard = divmod(int.from_bytes(name) % (BUCKETS * SHARDS), SHARDS)
        return name, self.folder / f"{shard}.cache", bucket * _LINK.size

    @contextmanager
    def _locked(self, path: Path, patience: float) -> Iterator[bool]:
        lock = FileLock(path)
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(timeout=patience, poll_interval=0.002)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to the cache in {self.folder}: {error.strerror or error}. "
                "Set datamodule.cache_dir or BATON_CACHE to a writable folder with room."
            ) from error


def _read_link(descriptor: int, bucket: int) -> int:
    return int.from_bytes(os.pread(descriptor, _LINK.size, bucket), "little")
