"""Arrow's stream format, which `save_to_disk` writes, and its file format, Feather."""

from collections.abc import Iterator
from typing import Any

from baton.data.formats.base import Format
from baton.data.formats.readers import FileReader
from baton.errors import InputError

_FILE_MAGIC = b"ARROW1\0\0"


class Arrow(Format):
    name = "Arrow"
    suffixes = (".arrow", ".feather")
    has_escapes = False

    def records(self, reader: FileReader) -> Iterator[dict[str, Any]]:
        import pyarrow  # slow to import

        reader.counts = "row"
        with reader.open_bytes() as stream:
            # The file format wraps the stream format, which can be read without seeking.
            if stream.peek(len(_FILE_MAGIC)).startswith(_FILE_MAGIC):
                stream.read(len(_FILE_MAGIC))
            try:
                for batch in pyarrow.ipc.open_stream(stream):
                    yield from batch_records(
                        reader, batch.select(table_fields(reader, batch.schema))
                    )
            except pyarrow.ArrowException as error:
                raise InputError(f"Cannot read {reader.file} as Arrow: {error}") from error


def table_fields(reader: FileReader, schema: Any) -> list[str]:
    """Return the columns that are used of a table with this Arrow schema."""
    fields = reader.rows.fields(schema.names)
    for field in fields:
        if schema.names.count(field) > 1:
            raise reader.error(f"the table has the field '{field}' more than once")
    return fields


def batch_records(reader: FileReader, batch: Any) -> Iterator[dict[str, Any]]:
    """Yield and count the rows of an Arrow batch."""
    if batch.num_columns == 1:  # With short rows, this is much quicker than the batch's own method.
        [field] = batch.schema.names
        records = [{field: value} for value in batch.column(0).to_pylist()]
    else:
        records = batch.to_pylist()
    for record in records:
        reader.number += 1
        yield record
