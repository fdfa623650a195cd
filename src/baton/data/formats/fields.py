"""Which fields of a record are read, and what to advise when they are not there."""

from baton.config.schema import DataConfig
from baton.data.chat.conversations import chat_fields, no_conversation
from baton.data.corpus.files import File
from baton.errors import InputError

IF_IDS = ". If it holds token ids, join them into one array and write that with numpy.save"
IF_CHAT = "For conversations or instructions, set datamodule.rows=chat"


def table_fields(file: File, names: list[str], config: DataConfig) -> list[str]:
    """The columns that are read of an Arrow or Parquet table."""
    field = config.text_field
    if config.rows == "chat":
        if not (fields := chat_fields(names, field)):
            raise InputError(f"{file}: {no_conversation(names, field)}.")
        return fields
    if names.count(field) != 1:
        raise InputError(f"{file}: {missing_field('the table', field, names)}.")
    return [field]


def not_records(file: File) -> InputError:
    return InputError(
        f"{file} holds {file.format}, and datamodule.rows=chat reads records: JSON, JSON Lines, "
        "CSV, Parquet or Arrow. For text that a template has made, set datamodule.rows=documents "
        "and datamodule.special_tokens=true."
    )


def missing_field(what: str, field: str, fields: list[str]) -> str:
    names = ", ".join(repr(name[:40]) for name in fields[:30]) or "none"
    advice = f". {IF_CHAT}" if chat_fields(fields, "text") else "; set datamodule.text_field"
    return f"{what} has no field '{field}'. Its fields are {names}{advice}"
