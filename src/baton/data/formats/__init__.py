"""File formats: from the bytes of a file to its records.

To add a format, write a subclass of `Format` in a file of this folder, and name it in `FORMATS`.
"""

from baton.data.formats.arrow import Arrow
from baton.data.formats.base import Format
from baton.data.formats.csv_table import Csv
from baton.data.formats.file import COMPRESSIONS, File
from baton.data.formats.json_lines import JsonLines
from baton.data.formats.parquet import Parquet
from baton.data.formats.plain_text import PlainText
from baton.data.formats.token_files import TokenFormat

FORMATS: tuple[Format, ...] = (PlainText(), JsonLines(), Csv(), Parquet(), Arrow(), TokenFormat())


def format_for_name(name: str) -> Format | None:
    """Return the format that a file name's suffix stands for, ignoring any compression."""
    stem, dot, extension = name.lower().rpartition(".")
    suffix = dot + extension
    if suffix in COMPRESSIONS:
        return format_for_name(stem)
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def format_of(file: File) -> Format:
    """Return a file's format. A file with an unknown suffix, such as source code, is plain text."""
    return format_for_name(file.name) or PlainText()


def holds_tokens(file: File) -> bool:
    return isinstance(format_of(file), TokenFormat)
