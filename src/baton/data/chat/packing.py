"""Whole conversations into sequences, with as little padding as a shuffled order allows."""

import bisect
import logging
from collections import Counter

import numpy as np

from baton.data.corpus.blocks import BEGINS, UNSCORED, Tokens
from baton.data.sampling.shuffles import permutation
from baton.errors import InputError

log = logging.getLogger(__name__)


def conversations_in(tokens: Tokens) -> list[Tokens]:
    return np.split(tokens, np.flatnonzero(tokens & BEGINS))[1:]


def pack_whole(
    tokens: Tokens, seq_len: int, pad_id: int, *key: int | str
) -> tuple[Tokens, Counter[str]]:
    """Sequences of `seq_len + 1` tokens, and counts of what went into them.

    Each conversation, in the order that `key` seeds, goes into the fullest sequence with room for
    it. This is a stored format, as the order is.
    """
    conversations, width, counts = conversations_in(tokens), seq_len + 1, Counter[str]()
    rows: list[list[Tokens]] = []
    rooms: list[tuple[int, int]] = []  # Sorted: the tokens that a row still takes, and its number.
    for index in permutation(len(conversations), *key):
        kept = (whole := conversations[index])[:width]
        if (kept & UNSCORED).all():
            counts["left_out"] += 1
            continue
        counts.update(conversations=1, cut=len(kept) < len(whole), tokens=len(kept))
        if (place := bisect.bisect_left(rooms, (len(kept), 0))) == len(rooms):
            rooms.append((width, len(rows)))
            rows.append([])
        room, row = rooms.pop(place)
        rows[row].append(kept)
        bisect.insort(rooms, (room - len(kept), row))
    sequences = np.full((len(rows), width), pad_id | UNSCORED, "<u4")
    for room, row in rooms:
        sequences[row, : width - room] = np.concatenate(rows[row])
        sequences[row, width - room :][:1] |= BEGINS
    counts.update(slots=sequences.size, scored=int(((sequences & UNSCORED) == 0).sum()))
    return sequences, counts


def no_replies(seq_len: int, purpose: str) -> InputError:
    return InputError(
        f"No conversation {purpose} has a reply within datamodule.seq_len={seq_len} tokens. "
        "Raise that, unless every reply has weight 0."
    )


class PackingLog:
    """Logs the totals whenever they have doubled, until an epoch ends."""

    def __init__(self, source: str, seq_len: int) -> None:
        self._label, self._seq_len = f"{source}: " if source else "", seq_len
        self.counts, self._reported, self._has_ended = Counter[str](), 0, False

    def add(self, counts: Counter[str], ends_epoch: bool) -> None:
        self.counts.update(counts)
        total, seen = self.counts, self.counts["conversations"] + self.counts["left_out"]
        if self._has_ended or not (seen and (ends_epoch or seen >= 2 * self._reported)):
            return
        self._reported, self._has_ended, slots = seen, ends_epoch, max(1, total["slots"])
        log.log(
            logging.WARNING if 10 * (total["cut"] + total["left_out"]) > seen else logging.INFO,
            f"%s{seen:,} conversation{'s' * (seen > 1)}{' so far' * (not ends_epoch)}: "
            f"{total['cut']:,} cut to "
            f"fit datamodule.seq_len={self._seq_len}, and {total['left_out']:,} left out with no "
            "reply inside it. Of their sequences, %.1f%% is padding and %.1f%% is scored.",
            *(self._label, 100 * (total["slots"] - total["tokens"]) / slots),
            100 * total["scored"] / slots,
        )
