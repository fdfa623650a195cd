"""CSV and TSV, as programs and spreadsheets save them."""

import csv
from collections.abc import Iterator
from typing import Any

from baton.data.formats import readers
from baton.data.formats.base import Format
from baton.data.formats.readers import FileReader, Malformed

_DELIMITERS = ",;\t|"


class Csv(Format):
    name = "CSV"
    suffixes = (".csv", ".tsv")
    has_escapes = False

    def records(self, reader: FileReader) -> Iterator[dict[str, Any] | None]:
        with reader.open_text() as stream:
            lines = reader.lines(stream)
            delimiter, header = _read_header(reader, lines)
            if not header:
                return
            columns = _columns(reader, header)
            # In "id, text", the space after each delimiter is not part of the cell.
            is_padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
            csv.field_size_limit(readers.LONGEST_RECORD)
            rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_padded)
            lines_done = reader.number
            try:
                for row in rows:
                    if not any(map(str.strip, row)):
                        yield None
                    elif len(row) < len(header) or any(row[len(header) :]):
                        raise csv.Error(
                            f"the row has {len(row)} fields and the header {len(header)}. Quote "
                            f"texts that hold {delimiter!r}, or set datamodule.delimiter"
                        )
                    else:
                        yield {name: reader.rows.parse_cell(row[i]) for name, i in columns.items()}
                    lines_done = reader.number
            except csv.Error as error:
                reader.number = lines_done + 1  # A row may span lines, so name its first.
                if "field limit" in str(error):
                    raise readers.too_long("the record") from error
                raise Malformed(f"broken CSV: {error}") from error


def _read_header(reader: FileReader, lines: Iterator[str]) -> tuple[str, list[str]]:
    """Return the delimiter and the header's cells. An empty file has no cells."""
    delimiters = _DELIMITERS
    if reader.config.delimiter:
        delimiters = reader.config.delimiter.replace("\\t", "\t")
    elif ".tsv" in reader.file.name.lower():
        delimiters = "\t"

    line = next((line for line in lines if line.strip(f"{_DELIMITERS} \n")), "")
    if line.lower().startswith("sep=") and len(line.rstrip("\n")) == len("sep=;"):  # Excel's hint
        delimiters = line[len("sep=")]
        line = next(lines, "")

    def cells(delimiter: str) -> list[str]:
        return next(csv.reader([line[: readers.PIECE_CHARS]], delimiter=delimiter))

    def plausibility(delimiter: str) -> tuple[bool, int]:
        names = [cell.strip() for cell in cells(delimiter)]
        return reader.config.text_field in names, len(names)

    best = max(delimiters, key=plausibility)
    return best, cells(best)


def _columns(reader: FileReader, header: list[str]) -> dict[str, int]:
    """Return the column of each field that is used. Case matters only if it tells two apart."""
    text_field = reader.config.text_field
    written = [cell.strip() for cell in header]
    names = []
    for name in written:
        if name.lower() != text_field.lower():
            names.append(name.lower())
        elif text_field in written:
            names.append(name)
        else:
            names.append(text_field)

    try:
        fields = reader.rows.fields(names)
    except Malformed as error:
        raise Malformed(f"this line is taken as the header, and {error}") from error
    columns = {}
    for field in fields:
        if names.count(field) > 1:
            raise Malformed(f"the header has the field '{field}' more than once")
        columns[field] = names.index(field)
    return columns
