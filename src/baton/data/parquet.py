"""Reading the text column of a Parquet file, a few row groups at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from baton.data.files import File
from baton.data.readers import LONGEST_RECORD, Piece, missing_field
from baton.errors import InputError
from baton.hub import Downloader, RemoteFile

PART_BYTES = 1 << 20
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def read_footer(file: File, downloader: Downloader) -> bytes:
    """The file's metadata, which is worth caching: it may take several requests to fetch."""
    sink = pa.BufferOutputStream()
    with _open(file, downloader, ahead=0) as stream:
        pq.read_metadata(stream).write_metadata_file(sink)
    return bytes(sink.getvalue())


class ParquetText:
    """A file's row groups, joined into parts that are large enough to be worth a request."""

    def __init__(self, file: File, footer: bytes, field: str, downloader: Downloader) -> None:
        self._file, self._field, self._downloader = file, field, downloader
        self._footer = footer
        self._metadata = pq.read_metadata(pa.BufferReader(footer))
        schema = self._metadata.schema.to_arrow_schema()
        if schema.names.count(field) != 1:
            raise InputError(f"{file}: {missing_field('the table', field, schema.names)}.")
        kind = schema.field(field).type
        if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
            raise InputError(f"{file}: the field '{field}' is {kind}, not text.")
        self._column = [column.path for column in self._metadata.schema].index(field)
        self.parts: list[list[int]] = []
        filled = 0
        for group in range(self._metadata.num_row_groups):
            if not self._metadata.row_group(group).num_rows:
                continue
            if not self.parts or filled >= PART_BYTES:
                self.parts.append([])
                filled = 0
            self.parts[-1].append(group)
            filled += self._chunk(group).total_uncompressed_size

    def rows(self, part: int, glance: bool = False) -> Iterator[Piece | None]:
        """A part's texts. With `glance`, only the first few are likely to be wanted."""
        groups = self.parts[part]
        last = self._chunk(groups[-1])
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
        row = sum(self._metadata.row_group(group).num_rows for group in range(groups[0]))
        with _open(self._file, self._downloader, 1 << (16 if glance else 21), end) as stream:
            # Its own metadata, since Arrow's readers run in several threads without the GIL.
            metadata = pq.read_metadata(pa.BufferReader(self._footer))
            # Page by page: a single row group may be larger than memory.
            table = pq.ParquetFile(stream, metadata=metadata, buffer_size=1 << 16, pre_buffer=False)
            for group in groups:
                row_bytes = (
                    self._chunk(group).total_uncompressed_size / self._chunk(group).num_values
                )
                if row_bytes > LONGEST_RECORD:
                    raise self._too_long(row + 1)
                batch_rows = max(1, min(256, int(PART_BYTES / (row_bytes + 1))))
                for batch in table.iter_batches(
                    batch_rows, [group], [self._field], use_threads=False
                ):
                    for text in batch.column(0).to_pylist():
                        row += 1
                        if text and len(text) > LONGEST_RECORD:
                            raise self._too_long(row)
                        yield Piece(text) if text else None

    def _chunk(self, group: int) -> Any:
        return self._metadata.row_group(group).column(self._column)

    def _too_long(self, row: int) -> InputError:
        limit = LONGEST_RECORD >> 20
        return InputError(
            f"{self._file}, row {row}: the text is longer than the limit of {limit} MB."
        )


@contextmanager
def _open(
    file: File, downloader: Downloader, ahead: int, until: int | None = None
) -> Iterator[Any]:
    try:
        with (
            RemoteFile(file.location, file.size, downloader, ahead, until)
            if file.remote
            else pa.OSFile(file.location)
        ) as stream:
            yield stream
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file} as Parquet: {error}") from error
