"""One global batch, read back: its sequences as ids, and as text for a terminal."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from baton.cancellation import CancelScope
from baton.config.schema import DataConfig
from baton.data.corpus.blocks import BEGINS, UNSCORED, Tokens
from baton.data.corpus.manifest import CorpusManifest
from baton.data.inspect.block_files import UNKNOWN, Files
from baton.data.inspect.origins import FLAGS, NO_FILE, Origins
from baton.data.sampling import mixture
from baton.data.sampling.order import DataPosition
from baton.data.sampling.packing import Sequences
from baton.data.sampling.stream import open_streams
from baton.data.tokenizer import Tokenizer

_NOT_SCORED = -100  # The loss's own constant would import torch.
_OPEN, _CLOSE = "⟦", "⟧"  # Around a special token, and escaped anywhere else.


@dataclass
class Row:
    tokens: Tokens  # (seq_len + 1), with their flags
    source: str
    files: Files  # each token's

    def to_json(self, tokenizer: Tokenizer) -> dict[str, Any]:
        ids = (self.tokens & ~FLAGS).astype(np.int64)
        spans, end = [], 0
        for file, run in groupby(self.files):
            start, end = end, end + len([*run])
            spans += [{"file": file, "start": start, "end": end}] * (file != NO_FILE)
        return {
            "tokens": ids[:-1].tolist(),
            "targets": np.where(self.tokens & UNSCORED, _NOT_SCORED, ids)[1:].tolist(),
            "text": tokenizer.decode(ids[:-1].tolist()),
            "source": self.source,
            "files": [*dict.fromkeys(filter(None, self.files))],
            "spans": spans,
            "document_starts": np.flatnonzero(self.tokens[:-1] & BEGINS).tolist(),
        }

    def lines(self, tokenizer: Tokenizer) -> Iterator[str]:
        """All text stands behind a bar, so none can pass for a heading or a mark."""
        ids, unscored = (self.tokens & ~FLAGS).tolist(), (self.tokens & UNSCORED).astype(bool)
        begins = (self.tokens & BEGINS).astype(bool)
        parts = list(zip(self.files, np.cumsum(begins).tolist(), strict=True))
        for (file, _), run in groupby(range(len(ids)), parts.__getitem__):
            places = [*run]
            if file == NO_FILE and unscored[places[0]]:
                yield f"-- padding: {len(places):,} token{'s' * (len(places) > 1)}, unscored"
                continue
            name = "file unknown" if file is UNKNOWN else escaped(file or "start of the run")
            yield f"-- {name}{' (new document)' * int(begins[places[0]])}"
            for is_unscored, stretch in groupby(places, unscored.__getitem__):
                margin = "unscored" * int(is_unscored)
                text = _spelled([ids[place] for place in stretch], tokenizer)
                # Only at a stretch's end can a new line on the screen not stand for one.
                for line in re.sub(r"\n\Z", r"\\n", text).split("\n"):
                    yield f"{margin:{8 * unscored.any()}} | {line}".removesuffix(" " * (not line))


def read_batch(
    config: DataConfig,
    seed: int,
    tokenizer: Tokenizer,
    pin: CorpusManifest,
    position: DataPosition | None,
) -> tuple[Tokens, list[Row]]:
    """The batch that follows `position`."""
    origins: dict[str, Origins] = {}

    def of_ids(name: str, at: DataPosition | None) -> Sequences:
        return Sequences(streams[name].windows(seed, at), seed, at)  # with no window made ahead

    def of_numbers(name: str, at: DataPosition | None) -> Sequences:
        return origins.setdefault(name, Origins(streams[name], seed, at)).sequences()

    with CancelScope():
        streams = open_streams(config, tokenizer, pin)
        batch = next(mixture.batches(config, of_ids, position))
        numbers = (next(mixture.batches(config, of_numbers, position)).tokens & ~FLAGS).tolist()
        names = batch.sources or [""] * config.batch_size
        return batch.tokens, [
            Row(tokens, name or config.path or config.source, [*map(origins[name].file_of, row)])
            for tokens, name, row in zip(batch.tokens, names, numbers, strict=True)
        ]


def escaped(text: str, kept: str = "") -> str:
    r"""With no character that a terminal obeys or hides. From `\x80` on, `\x` is a lone byte."""

    def escape(found: re.Match[str]) -> str:
        char = found[0]
        if char in kept or (char.isprintable() and char not in f"\\{_OPEN}{_CLOSE}"):
            return char
        if "\udc80" <= char <= "\udcff":
            return f"\\x{ord(char) - 0xDC00:02x}"
        if "\x80" <= char <= "\xff":
            return f"\\u{ord(char):04x}"
        return char.encode("unicode_escape").decode()

    return re.sub(r"[^ -~]|\\", escape, text)


def _spelled(ids: list[int], tokenizer: Tokenizer) -> str:
    specials = {number: token for token, number in tokenizer.markers.ids.items()}
    return "".join(
        "".join(f"{_OPEN}{escaped(specials[number])}{_CLOSE}" for number in run)
        if are_special
        else escaped(tokenizer.spell([*run]).decode(errors="surrogateescape"), kept="\t\n")
        for are_special, run in groupby(ids, specials.__contains__)
    )
