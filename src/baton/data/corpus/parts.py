"""How a split's files fall into units and parts.

A unit is a file, or a bundle of small ones. A part is a stretch of a unit that is read from its
start: some row groups of a Parquet file, some lines of a large plain one, or all of any other.
"""

from collections.abc import Callable, Generator, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config.schema import DataConfig
from baton.data.chat.conversations import Malformed
from baton.data.corpus.files import File
from baton.data.formats.opening import open_bytes
from baton.data.formats.readers import LONGEST_RECORD, Bookmark, Piece, Reader, marked_encoding
from baton.data.formats.separator import split_at
from baton.data.formats.wikitext import join_articles
from baton.errors import InputError
from baton.storage.hub import Downloader

if TYPE_CHECKING:
    from baton.data.formats.parquet import ParquetText

FILES_A_BUNDLE = 64
SMALL_FILE_BYTES = 1 << 20
# A smaller corpus is scanned whole, so its order does not depend on how its files were saved.
SMALL_CORPUS_BYTES = 256 << 20
SPAN_BYTES = 2 << 20
_COMPRESSION_RATIO = 3
Remember = Callable[[str, Callable[[], bytes]], bytes]


class Parts:
    def __init__(
        self,
        files: list[File],
        config: DataConfig,
        downloader: Downloader,
        remember: Remember = lambda key, make: make(),
    ) -> None:
        self._config, self._downloader, self._remember = config, downloader, remember
        self.parquet = lru_cache(maxsize=512)(self._open_parquet)
        # The Hub's files are not read in order to size them, and a local copy is treated alike.
        self._goes_by_format = config.order == 1 or config.source == "huggingface"
        total = sum(map(_text_bytes, files))
        self.is_small = not self._goes_by_format and total <= SMALL_CORPUS_BYTES
        small = [f for f in files if self._is_bundled(f)]
        bundles = max(1, len(small) // FILES_A_BUNDLE) if small else 0
        self.units = [small[index::bundles] for index in range(bundles)]
        self.units += [[f] for f in files if not self._is_bundled(f)]
        self._spans = lru_cache(maxsize=512)(self._count_spans)

    def count(self, unit: int) -> int:
        return len(self.parquet(unit).parts) if self.is_parquet(unit) else self._spans(unit)

    def unit_size(self, unit: int) -> int:
        """A guess at its text's bytes, from the sizes of its files alone."""
        return sum(map(_text_bytes, self.units[unit]))

    def sizes(self, unit: int) -> list[int]:
        """A better guess, for each part."""
        if self.is_parquet(unit):
            return self.parquet(unit).sizes
        return [self.unit_size(unit) // self.count(unit)] * self.count(unit)

    def may_divide(self, unit: int) -> bool:
        """Whether it may have several parts. This opens no file."""
        [file, *more] = self.units[unit]
        is_large = (
            not (more or self._goes_by_format or self.is_small) and file.size >= 2 * SPAN_BYTES
        )
        return self.is_parquet(unit) or (is_large and self.takes_bookmarks(unit))

    def is_parquet(self, unit: int) -> bool:
        return self.units[unit][0].format == "parquet"

    def takes_bookmarks(self, unit: int) -> bool:
        is_plain = self._config.rows != "wikitext" and not self._config.separator
        return is_plain and not any(
            file.remote
            or file.compression
            or file.format not in ("text", "jsonl")
            or _may_be_array(file)
            for file in self.units[unit]
        )

    def reader(self, unit: int, part: int, start: Bookmark) -> Reader:
        files, count, span = self.units[unit], self.count(unit), None
        if count > 1:
            span = range(
                *(_line_start(files[0], files[0].size * n // count) for n in (part, part + 1))
            )
        return Reader(files, self._config, self._downloader, start, span)

    def pieces(self, unit: int, part: int) -> Iterator[Piece | None]:
        """The documents that start in a part; None for each empty one."""
        pieces = self._documents(unit, part)
        return split_at(self._config.separator, pieces) if self._config.separator else pieces

    def locate(self, unit: int, part: int, check: Callable[[str], object]) -> None:
        """Have the reader name the file and line of the first row that `check` refuses."""
        rows = self._rows(unit, part)
        assert isinstance(rows, Generator)
        for piece in filter(None, rows):
            try:
                check(piece.text)
            except Malformed as error:
                rows.throw(error)

    def _documents(self, unit: int, part: int) -> Iterator[Piece | None]:
        if self._config.rows != "wikitext":
            return self._rows(unit, part)
        following = (
            row
            for later in range(unit, len(self.units))
            for index in range(part + 1 if later == unit else 0, self.count(later))
            for row in self._rows(later, index, glance=True)
        )
        is_first = part == 0 and not any(self.count(earlier) for earlier in range(unit))
        return join_articles(self._rows(unit, part), following, is_first, str(self.units[unit][0]))

    def _rows(self, unit: int, part: int, glance: bool = False) -> Iterator[Piece | None]:
        if self.is_parquet(unit):
            return self.parquet(unit).rows(part, glance)
        return iter(self.reader(unit, part, Bookmark()))

    def _is_bundled(self, file: File) -> bool:
        if self._config.rows == "wikitext" or file.format == "parquet":
            return False
        if self._goes_by_format:
            return file.format == "text"
        return self.is_small or file.size < SMALL_FILE_BYTES

    def _count_spans(self, unit: int) -> int:
        if not self.may_divide(unit) or self._config.encoding:
            return 1
        [file] = self.units[unit]
        with open_bytes(file, self._downloader) as stream:  # in UTF-16, a line's end is not a byte
            is_utf_8 = marked_encoding(stream.read(4)) in (None, "utf-8-sig")
        return file.size // SPAN_BYTES if is_utf_8 else 1

    def _open_parquet(self, unit: int) -> "ParquetText":
        from baton.data.formats.parquet import ParquetText, read_footer  # Arrow is slow to import.

        [file] = self.units[unit]
        footer = partial(
            self._remember, f"footer/{unit}", lambda: read_footer(file, self._downloader)
        )
        return ParquetText(file, footer, self._config, self._downloader)


def _may_be_array(file: File) -> bool:
    return file.name.lower().endswith(".json")


def _text_bytes(file: File) -> int:
    return file.size * (_COMPRESSION_RATIO if file.compression or file.format == "parquet" else 1)


def _line_start(file: File, offset: int) -> int:
    """The first one at or after `offset`."""
    if not offset:
        return 0
    with Path(file.location).open("rb") as stream:
        stream.seek(offset - 1)
        if len(line := stream.readline(LONGEST_RECORD)) == LONGEST_RECORD:
            raise InputError(
                f"{file}: a line is longer than the limit of {LONGEST_RECORD >> 20} MB."
            )
    return offset - 1 + len(line)
