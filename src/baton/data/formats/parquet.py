"""Reading the text or the conversations of a Parquet file, a few row groups at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from baton.config.schema import DataConfig
from baton.data.chat.conversations import Malformed, read_conversation
from baton.data.corpus.files import File
from baton.data.formats.fields import IF_CHAT, IF_IDS, table_fields
from baton.data.formats.readers import LONGEST_RECORD, Piece, piece_of
from baton.errors import InputError
from baton.storage.hub import Downloader, RemoteFile

PART_BYTES = 1 << 20
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def read_footer(file: File, downloader: Downloader) -> bytes:
    """The file's metadata, which is worth caching: it may take several requests to fetch."""
    sink = pa.BufferOutputStream()
    with _open(file, downloader, ahead=0) as stream:
        pq.read_metadata(stream).write_metadata_file(sink)
    return bytes(sink.getvalue())


class RowGroup(NamedTuple):
    number: int
    first_row: int
    text_bytes: int


class ParquetText:
    """A file's row groups, joined into parts that are large enough to be worth a request.

    It keeps no footer: those of the files that are read side by side can take gigabytes.
    """

    def __init__(
        self, file: File, footer: Callable[[], bytes], config: DataConfig, downloader: Downloader
    ) -> None:
        self._file, self._config, self._downloader = file, config, downloader
        self._footer = footer
        metadata = pq.read_metadata(pa.BufferReader(footer()))
        schema = metadata.schema.to_arrow_schema()
        self._fields = table_fields(file, schema.names, config)
        kind = schema.field(field := self._fields[0]).type
        is_text = (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXT_TYPES
        if not (is_text or config.rows == "chat"):
            advice = f". {IF_CHAT}" if "struct" in str(kind) else IF_IDS * ("list" in str(kind))
            raise InputError(f"{file}: the field '{field}' is {kind}, not text{advice}.")
        self._columns = [  # A nested field has one for each of its leaves.
            number
            for number, column in enumerate(metadata.schema)
            if column.path in self._fields
            or (config.rows == "chat" and column.path.split(".")[0] in self._fields)
        ]
        self.parts: list[list[RowGroup]] = []
        self.sizes: list[int] = []
        row = 0
        for number, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
            if not group.num_rows:
                continue
            if not self.parts or self.sizes[-1] >= PART_BYTES:
                self.parts.append([])
                self.sizes.append(0)
            size = sum(group.column(each).total_uncompressed_size for each in self._columns)
            self.parts[-1].append(RowGroup(number, row, size))
            self.sizes[-1] += size
            row += group.num_rows

    def rows(self, part: int, glance: bool = False) -> Iterator[Piece | None]:
        """A part's texts. With `glance`, only the first few are likely to be wanted."""
        metadata, groups = pq.read_metadata(pa.BufferReader(self._footer())), self.parts[part]
        is_chat, field = self._config.rows == "chat", self._config.text_field
        last = metadata.row_group(groups[-1].number).column(self._columns[-1])
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
        with _open(self._file, self._downloader, 1 << (16 if glance else 21), end) as stream:
            # Page by page: a single row group may be larger than memory.
            table = pq.ParquetFile(stream, metadata=metadata, buffer_size=1 << 16, pre_buffer=False)
            for number, row, text_bytes in groups:
                row_bytes = text_bytes / metadata.row_group(number).num_rows
                if row_bytes > LONGEST_RECORD:
                    raise self._too_long(row + 1)
                batch_rows = max(1, min(256, int(PART_BYTES / (row_bytes + 1))))
                for batch in table.iter_batches(
                    batch_rows, [number], self._fields, use_threads=False
                ):
                    for value in (batch if is_chat else batch.column(0)).to_pylist():
                        row += 1
                        try:
                            text = read_conversation(value, field) if is_chat else value
                            if text and len(text) > LONGEST_RECORD:
                                raise self._too_long(row)
                            yield (piece_of if is_chat else Piece)(text) if text else None
                        except Malformed as error:
                            raise InputError(f"{self._file}, row {row}: {error}.") from error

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
