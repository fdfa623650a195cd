"""`datamodule.separator`: several documents in one file or record."""

from collections.abc import Iterable, Iterator

from baton.data.formats.readers import Piece


def split_at(separator: str, pieces: Iterable[Piece | None]) -> Iterator[Piece | None]:
    """The separator goes, with the line ends around it. A shell gives `\\n` as two characters."""
    separator = separator.replace("\\n", "\n").replace("\\t", "\t")
    held, has_begun, mended = "", False, 0  # What may belong to a separator waits for more text.
    for piece in pieces:
        if piece is None:
            yield None
            continue
        texts, mended = (held + piece.text).split(separator), mended + piece.mended
        for number, text in enumerate(texts, 1):
            ends = number < len(texts) or piece.ends_document
            text = text if has_begun else text.lstrip("\n")
            sure = (text if ends else text[: -len(separator)]).rstrip("\n")
            held = "" if ends else text[len(sure) :]
            if sure or (ends and has_begun):
                yield Piece(sure, ends, mended)
                has_begun, mended = not ends, 0
