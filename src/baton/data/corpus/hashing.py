"""The content hashes of local files. What has been read is kept, however the reading ends."""

import json
import logging
import time

from baton.data.corpus.cache import DiskCache, fingerprint
from baton.data.corpus.files import File

log = logging.getLogger(__name__)

# A hash cannot be stored half-way, so a larger file is hashed as pieces of this size.
PIECE_BYTES = 1 << 30
SAVE_SECONDS = 10.0


class Hashes:
    """A context that knows the hashes of `files`. An untouched file is read only once."""

    def __init__(self, files: list[File], records: DiskCache) -> None:
        self._files, self._records = files, records
        self._key = fingerprint(files[0].location, files[-1].location)
        self._known: dict[str, str] = {}
        for record in records.get_all(self._key):
            self._known |= json.loads(record)
        self._unsaved: dict[str, str] = {}
        self._saved_at, self._announced = time.monotonic(), False

    def __enter__(self) -> "Hashes":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def usual_piece_bytes(self) -> int | None:
        """None if an earlier release hashed the large files whole: its tokens lie by that name."""
        large = [file for file in self._files if file.size > PIECE_BYTES]
        return None if all(_stamp(file) in self._known for file in large) else PIECE_BYTES

    def of(self, file: File, piece_bytes: int | None) -> str:
        file.piece_bytes = piece_bytes
        file.digest = file.content_digest(lambda *span: self._of_span(file, *span))
        return file.digest

    def _of_span(self, file: File, *span: int) -> str:
        if known := self._known.get(stamp := _stamp(file, *span)):
            return known
        # A file written this instant could be written again with the same time stamp.
        is_settled = abs(time.time_ns() - file.modified) > 50_000_000
        digest = file.hash_content(*span)
        if is_settled:
            self._unsaved[stamp] = digest
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._save()
            if not self._announced:
                total, self._announced = sum(each.size for each in self._files), True
                log.info("Reading %.3g GB once, to identify the corpus.", total / 1e9)
        return digest

    def _save(self) -> None:
        if self._unsaved:
            self._records.put_json(self._key, self._unsaved)
        self._unsaved, self._saved_at = {}, time.monotonic()


def _stamp(file: File, *span: int) -> str:
    return fingerprint(file.location, file.size, file.modified, *span)
