"""How a split's files fall into units and parts.

A unit is a file, or a bundle of small text files. A part is a stretch of a unit that is read from
its start: some row groups of a Parquet file, and the whole of anything else.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from baton.config.schema import DataConfig
from baton.data.files import File
from baton.data.readers import Bookmark, Piece, Reader
from baton.data.wikitext import join_articles
from baton.hub import Downloader

if TYPE_CHECKING:
    from baton.data.parquet import ParquetText

FILES_A_BUNDLE = 64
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
        self.parquet = lru_cache(maxsize=12)(self._open_parquet)
        small = [f for f in files if self._is_bundled(f)]
        bundles = max(1, len(small) // FILES_A_BUNDLE) if small else 0
        self.units = [small[index::bundles] for index in range(bundles)]
        self.units += [[f] for f in files if not self._is_bundled(f)]

    def count(self, unit: int) -> int:
        return len(self.parquet(unit).parts) if self.is_parquet(unit) else 1

    def is_parquet(self, unit: int) -> bool:
        return self.units[unit][0].format == "parquet"

    def takes_bookmarks(self, unit: int) -> bool:
        return self._config.rows == "documents" and not any(
            file.remote
            or file.compression
            or file.format in ("csv", "parquet")
            or _may_be_array(file)
            for file in self.units[unit]
        )

    def reader(self, unit: int, start: Bookmark) -> Reader:
        return Reader(self.units[unit], self._config, self._downloader, start)

    def pieces(self, unit: int, part: int) -> Iterator[Piece | None]:
        """The documents that start in a part; None for each empty one."""
        if self._config.rows == "documents":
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
        return iter(self.reader(unit, Bookmark()))

    def _is_bundled(self, file: File) -> bool:
        return file.format == "text" and self._config.rows == "documents"

    def _open_parquet(self, unit: int) -> "ParquetText":
        from baton.data.parquet import ParquetText, read_footer  # Arrow is slow to import.

        [file] = self.units[unit]
        footer = self._remember(f"footer/{unit}", lambda: read_footer(file, self._downloader))
        return ParquetText(file, footer, self._config.text_field, self._downloader)


def _may_be_array(file: File) -> bool:
    return file.name.lower().endswith(".json")
