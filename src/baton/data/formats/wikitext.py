"""WikiText's rows are lines. This joins them back into articles."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from baton.data.formats.readers import LONGEST_RECORD, Piece
from baton.errors import InputError

_TITLE = re.compile(r" ?= ([^=\s]).*(?<= )=\s*")


def join_articles(
    rows: Iterable[Piece | None], following: Iterable[Piece | None], is_first: bool, where: str
) -> Iterator[Piece]:
    """WikiText's articles that start in `rows`. The last one may end in the rows `following`."""
    lines = chain(((_line(r), True) for r in rows), ((_line(r), False) for r in following))
    article: list[str] | None = [] if is_first else None
    chars = 0
    for (line, is_ours), (next_line, _) in pairwise(chain(lines, [("\n", False)])):
        # A formula that was wrapped at its equals signs looks like a title, but text follows it.
        title = _TITLE.fullmatch(line)
        starts = bool(title and (next_line.isspace() or title[1].isupper()))
        if not is_ours and (starts or article is None):
            break
        if starts:
            yield from _article(article)
            article, chars = [], 0
        if article is not None:
            article.append(line)
            if (chars := chars + len(line)) > LONGEST_RECORD:
                raise InputError(
                    f"{where}: no ' = Title = ' line in {LONGEST_RECORD >> 20} MB of text. "
                    "If this is not WikiText, set datamodule.rows=documents."
                )
    yield from _article(article)


def _line(row: Piece | None) -> str:
    """The line as WikiText's own files have it: the Hub's copy empties the blank ones."""
    if row is None or row.text.isspace():
        return " \n"
    return row.text if row.text.endswith("\n") else row.text + "\n"


def _article(lines: list[str] | None) -> Iterator[Piece]:
    if lines and not (text := "".join(lines)).isspace():
        yield Piece(text)
