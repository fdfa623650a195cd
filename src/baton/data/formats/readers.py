"""Reading text, JSON Lines, CSV and Arrow, as people save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, NamedTuple

from baton.config.schema import DataConfig
from baton.data.chat.conversations import Malformed, chat_fields, read_cell, read_conversation
from baton.data.corpus.files import File, way_out
from baton.data.formats.fields import IF_CHAT, IF_IDS, missing_field, not_records, table_fields
from baton.data.formats.opening import READ_ERRORS, open_bytes
from baton.errors import InputError
from baton.storage.hub import Downloader

LONGEST_RECORD = 64 << 20
PIECE_CHARS = 64 << 10
_NOT_SPACE = re.compile(r"\S")
_NOT_TEXT = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"%PDF-", b"PAR1\x15", b"\xfd7zXZ")
_UNDECODABLE = "\udfff"  # No decoder produces a lone surrogate, so it can mark a bad byte.
codecs.register_error("baton.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class Piece(NamedTuple):
    """A document, or some lines of a long text file."""

    text: str
    ends_document: bool = True
    mended: int = 0  # Broken characters that were replaced.


class Bookmark(NamedTuple):
    file: int = 0
    offset: int = 0  # What `tell` gave for the decoded stream.
    line: int = 0


class Reader:
    """The pieces of some files, from a bookmark on. An empty or null text comes as None."""

    def __init__(
        self,
        files: list[File],
        config: DataConfig,
        downloader: Downloader,
        start: Bookmark,
        span: range | None = None,
    ) -> None:
        """With `span`, only those bytes of the one file, from a line's start to a line's end."""
        self._span = span
        self._files, self._config, self._downloader = files, config, downloader
        self._index, self._offset, self._line = start
        self._offset = self._offset or (0 if span is None else span.start)
        self._stream: IO[str] | None = None

    @property
    def file(self) -> File:
        """That of the last piece."""
        return self._files[self._index]

    def bookmark(self) -> Bookmark:
        """Where the next piece starts. It holds in text and JSON Lines that are not compressed."""
        if self._stream is None:
            return Bookmark(self._index + 1)
        return Bookmark(self._index, self._stream.tell(), self._line)

    def __iter__(self) -> Iterator[Piece | None]:
        for self._index in range(self._index, len(self._files)):  # noqa: B020
            file = self._files[self._index]
            try:
                yield from self._arrow(file) if file.format == "arrow" else self._decoded(file)
            except UnicodeError as error:
                raise self._undecodable(file, error) from error
            except Malformed as error:
                raise self._error(str(error)) from error
            except READ_ERRORS as error:
                cause = getattr(error, "strerror", None) or error
                raise InputError(f"Cannot read {file}: {cause}.") from error
            self._stream, self._offset, self._line = None, 0, 0

    def _decoded(self, file: File) -> Iterator[Piece | None]:
        with self._open(file) as stream:
            self._stream = stream
            if self._offset:
                stream.seek(self._offset)
            yield from {"text": self._text, "jsonl": self._json, "csv": self._csv}[file.format](
                stream
            )

    def _arrow(self, file: File) -> Iterator[Piece | None]:
        import pyarrow as pa

        with open_bytes(file, self._downloader) as stream:
            if stream.peek(6).startswith(b"ARROW1"):  # the file format wraps the stream format
                stream.read(8)
            try:
                for batch in pa.ipc.open_stream(stream):
                    names = batch.schema.names
                    for record in batch.select(table_fields(file, names, self._config)).to_pylist():
                        self._line += 1
                        yield self._text_field(record)
            except pa.ArrowException as error:
                raise InputError(f"Cannot read {file} as Arrow: {error}") from error

    def _text(self, stream: IO[str]) -> Iterator[Piece | None]:
        if self._config.rows == "wikitext":
            yield from map(Piece, self._lines(stream))
            return
        if self._config.rows == "chat":
            raise not_records(self._files[self._index])
        is_empty = not self._offset
        while len(text := stream.read(PIECE_CHARS)) == PIECE_CHARS:
            self._line += text.count("\n")
            is_empty = False
            yield Piece(text + self._read_line(stream), ends_document=False)
        self._stream = None
        is_last = self._span is None or self._span.start < self._span.stop == self._files[0].size
        if text or is_last:
            yield None if is_empty and not text else Piece(text, is_last)

    def _json(self, stream: IO[str]) -> Iterator[Piece | None]:
        is_first = not self._offset
        for line in self._lines(stream):
            # Files joined by `cat` keep their byte-order marks.
            if not (line := line.lstrip("\ufeff")) or line.isspace():
                continue
            if is_first and line.lstrip().startswith("[") and self._is_plain_json():
                yield from self._json_array(line + stream.read(LONGEST_RECORD + 1))
                return
            is_first = False
            yield self._text_field(self._parse(line))

    def _is_plain_json(self) -> bool:
        return ".json." in self._files[self._index].name.lower() + "."

    def _json_array(self, text: str) -> Iterator[Piece | None]:
        if len(text) > LONGEST_RECORD:
            raise self._too_long("the JSON array, which JSON Lines could replace,")
        for number, record in enumerate(self._parse(text), 1):
            try:
                yield self._text_field(record, f"record {number} of the array")
            except Malformed as error:
                self._line += _lines_before(text, number)
                raise Malformed(f"in record {number}, {error}") from error

    def _parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            self._line += min(error.lineno - 1, text.rstrip().count("\n"))
            raise self._error(
                f"broken JSON ({error.msg}, column {error.colno}). Each line must hold one object"
            ) from error
        except (RecursionError, ValueError) as error:
            raise self._error(f"broken JSON ({error})") from error

    def _text_field(self, record: Any, what: str = "the record") -> Piece | None:
        field = self._config.text_field
        if not isinstance(record, dict):
            raise self._error(f"{what} is not a JSON object")
        if self._config.rows == "chat":
            return piece_of(read_conversation(record, field))
        if field not in record:
            raise self._error(missing_field(what, field, list(record)))
        if (text := record[field]) is None or text == "":
            return None
        if not isinstance(text, str):
            advice = f". {IF_CHAT}" if str(text)[:2] == "[{" else IF_IDS * isinstance(text, list)
            kind = f"{type(text).__name__}, not text{advice}"
            raise self._error(f"the field '{field}' of {what} is {kind}")
        return piece_of(text)

    def _csv(self, stream: IO[str]) -> Iterator[Piece | None]:
        lines = self._lines(stream)
        delimiter, names = self._csv_header(lines)
        header = [name.strip() for name in names]
        read = self._csv_rows(header)
        padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        csv.field_size_limit(LONGEST_RECORD)
        last_line = self._line
        try:
            for row in csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded):
                if all(not cell or cell.isspace() for cell in row):
                    yield None
                elif len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(
                        f"the row has {len(row)} fields and the header {len(header)}. Quote texts "
                        f"that hold {delimiter!r}, or set datamodule.delimiter"
                    )
                else:
                    yield read(row)
                last_line = self._line
        except csv.Error as error:
            self._line = last_line + 1
            if "field limit" in str(error):
                raise self._too_long("the record") from error
            raise self._error(f"broken CSV: {error}") from error

    def _csv_header(self, lines: Iterator[str]) -> tuple[str, list[str]]:
        field, given = self._config.text_field, self._config.delimiter
        delimiters = given.replace("\\t", "\t") if given else ",;\t|"
        if ".tsv" in self._files[self._index].name.lower() and not given:
            delimiters = "\t"
        line = next((line for line in lines if line.strip(",;\t| \n")), field)
        if line.lower().startswith("sep=") and len(line.rstrip("\n")) == 5:  # Excel's hint
            delimiters, line = line[4], next(lines, field)
        readings = {d: next(csv.reader([line[:PIECE_CHARS]], delimiter=d)) for d in delimiters}
        return max(
            readings.items(), key=lambda item: (field in map(str.strip, item[1]), len(item[1]))
        )

    def _csv_rows(self, header: list[str]) -> Callable[[list[str]], Piece | None]:
        field = self._config.text_field
        if self._config.rows == "chat":
            names = [name if name == field else name.lower() for name in header]
            if twice := [name for name in chat_fields(names, field) if names.count(name) > 1]:
                raise Malformed(f"the header has the field '{twice[0]}' more than once")
            return lambda row: self._text_field(dict(zip(names, map(read_cell, row), strict=False)))
        exact = [index for index, name in enumerate(header) if name == field]
        columns = exact or [i for i, name in enumerate(header) if name.lower() == field.lower()]
        if not columns:
            raise self._error(missing_field("the header", field, header))
        if len(columns) > 1:
            raise self._error(f"the header has the field '{field}' more than once")
        return lambda row: Piece(row[columns[0]]) if row[columns[0]] else None

    def _lines(self, stream: IO[str]) -> Iterator[str]:
        while line := self._read_line(stream):
            yield line

    def _read_line(self, stream: IO[str]) -> str:
        # In slices, so that a line past the limit is never held twice.
        slices = [stream.readline(PIECE_CHARS)]
        self._line += bool(slices[0])
        while len(slices[-1]) == PIECE_CHARS and not slices[-1].endswith("\n"):
            if len(slices) * PIECE_CHARS > LONGEST_RECORD:
                raise self._too_long("the line")
            slices.append(stream.readline(PIECE_CHARS))
        return "".join(slices)

    @contextmanager
    def _open(self, file: File, errors: str = "strict") -> Iterator[IO[str]]:
        with open_bytes(
            file, self._downloader, self._span.stop if self._span is not None else None
        ) as stream:
            encoding = self._encoding(file, stream.peek(1024)[:1024])
            yield io.TextIOWrapper(stream, encoding, errors)

    def _encoding(self, file: File, head: bytes) -> str:
        if marked := marked_encoding(head):
            return marked
        if head.startswith(_NOT_TEXT) or (b"\0" in head and not self._config.encoding):
            _refuse_by_name(file)
            raise InputError(
                f"{file}, line 1: this is not UTF-8 text, but an archive, another binary format or "
                "UTF-16 with no byte-order mark. For the last, set datamodule.encoding=utf-16-le. "
                "If it holds token ids, give it the extension .bin."
            )
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer. Fetch the data with `git lfs pull`.")
        try:
            "".encode(encoding := self._config.encoding or "utf-8")
        except LookupError as error:
            raise InputError(f"datamodule.encoding={encoding} is not an encoding.") from error
        return encoding

    def _undecodable(self, file: File, error: UnicodeError) -> InputError:
        """Decoding runs ahead of the lines, so the line at fault takes a second pass to find."""
        _refuse_by_name(file)
        self._line, self._span = 1, None
        if isinstance(error, UnicodeDecodeError):
            with self._open(file, errors="baton.mark") as stream:
                while (text := stream.read(PIECE_CHARS)) and _UNDECODABLE not in text:
                    self._line += text.count("\n")
                self._line += text.partition(_UNDECODABLE)[0].count("\n")
            cause = f"the byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}"
        else:
            cause = str(error)
        return self._error(f"{cause}. Name the file's encoding, as in datamodule.encoding=cp1252")

    def _too_long(self, what: str) -> InputError:
        return self._error(f"{what} is longer than the limit of {LONGEST_RECORD >> 20} MB")

    def _error(self, cause: str) -> InputError:
        file, line = self._files[self._index], self._line
        if self._span is not None:
            with open_bytes(file, self._downloader, self._span.start) as before:
                line += sum(part.count(b"\n") for part in iter(lambda: before.read(1 << 20), b""))
        return InputError(f"{file}, line {line}: {cause}.")


def piece_of(text: str | None) -> Piece | None:
    if text is None:
        return None
    try:
        text.encode()
    except UnicodeEncodeError:
        text, count = re.subn("[\ud800-\udfff]", "\ufffd", text)
        return Piece(text, mended=count)
    return Piece(text)


def _lines_before(array: str, number: int) -> int:
    """Before that record of a JSON array, which is known to be sound."""
    start = end = array.index("[")
    for _ in range(number):
        start = next(islice(_NOT_SPACE.finditer(array, end), 1, None)).start()  # past [ or ,
        end = json.JSONDecoder().raw_decode(array, start)[1]
    return array.count("\n", 0, start)


def _refuse_by_name(file: File) -> None:
    """For a file that is not text, whose name may say what it is."""
    if advice := way_out(file.name):
        raise InputError(f"{file} is {advice}.")


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's byte-order mark names, if it has one."""
    name = json.detect_encoding(head)  # Its other answers are guesses, for a file with no mark.
    return name if name in ("utf-8-sig", "utf-16", "utf-32") else None
