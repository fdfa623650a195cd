"""What `baton export` wrote in a folder, so that `--overwrite` replaces nothing else.

The record is a comment at the end of the model card, with a checksum of each file.
"""

import json
from collections.abc import Container
from pathlib import Path

import xxhash

from baton.errors import InputError
from baton.storage.checksums import checksum

CARD = "README.md"
SIGNATURE = "exported by Baton"  # every model card says this
_OPENING = b"\n<!-- Checksums for baton export --overwrite: "
_CLOSING = b" -->\n"


def add_to_card(folder: Path) -> None:
    """Record the files of a new export. A folder with no model card is not an export."""
    card = folder / CARD
    if not card.exists():
        return
    checksums = {name: checksum(folder / name) for name in _files_in(folder)}
    with card.open("ab") as file:
        file.write(_OPENING + json.dumps(checksums).encode() + _CLOSING)


def refuse_to_lose_files(folder: Path, replacement: Path, optional: Container[str]) -> None:
    """Raise an `InputError` unless every file in `folder` is as an export wrote it.

    If its card has no record, a file counts as the export's if `replacement` or `optional` has it.
    """
    names = _files_in(folder)
    card = (folder / CARD).read_bytes() if CARD in names else b""
    if names and SIGNATURE.encode() not in card:
        raise InputError(
            f"{folder} is not an export of Baton's, so it is not overwritten. Choose a new folder."
        )
    text, _, comment = card.partition(_OPENING)
    try:
        recorded = json.loads(comment.removesuffix(_CLOSING) or "null")
    except ValueError:  # text was added after the comment
        recorded = {CARD: None}
    if recorded and recorded.get(CARD) != xxhash.xxh3_128_hexdigest(text):
        raise _would_be_lost(folder, CARD, "was edited after the export")
    for name in names:
        if recorded is None:
            is_exported = (replacement / name).exists() or name in optional
        else:
            is_exported = name in recorded
        if not is_exported:
            raise _would_be_lost(folder, name, "is not part of an export")
        if recorded and name != CARD and recorded[name] != checksum(folder / name):
            raise _would_be_lost(folder, name, "was edited after the export")


def _would_be_lost(folder: Path, name: str, reason: str) -> InputError:
    return InputError(
        f"{folder} holds {name}, which {reason} and would be lost. "
        "Choose a new folder, or delete this one yourself."
    )


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
