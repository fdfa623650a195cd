"""Order 2's validation text, where a corpus has none of its own. It does not depend on the seed."""

import json
import math
from collections import defaultdict

from baton.data.corpus.source import (
    Address,
    HeldOut,
    Source,
    evenly_spaced,
    front_to_back,
    total_chars,
)

SHARE = 0.05
# More than a tokenizer takes for a token, so that runs hold out the same text whatever theirs is.
CHARS_A_TOKEN = 6
PLACES = 64


def choose(source: Source, tokens: int, share: float, lanes: int) -> HeldOut:
    """Text for that many tokens, or that `share` of a smaller corpus, from all over it."""

    def make() -> bytes:
        # Each place in a large corpus is a part to open before the first step.
        places = PLACES if source.is_small else min(PLACES // 2, lanes)
        return json.dumps(
            [*_choose(source, tokens * CHARS_A_TOKEN, share, places).items()]
        ).encode()

    chosen = json.loads(source.remember(f"held-out-blocks/{tokens}/{share}/{lanes}", make))
    return {tuple(address): tuple(chars) for address, chars in sorted(chosen)}


def _choose(source: Source, wanted: int, share: float, places: int) -> HeldOut:
    starts = evenly_spaced(source, places)
    total = total_chars(source, starts)
    if share == 1 and wanted >= total:
        return {each: (source.block_chars(each) or 0,) * 2 for each in front_to_back(source)}
    least, most = min(wanted, total * share), total * share
    of_a_block = max(0.5, least / max(1, total))
    taken: dict[Address, float] = defaultdict(float)
    for start in starts:
        missing = least / places
        for address in front_to_back(source, start):
            room = (source.block_chars(address) or 0) * of_a_block - taken[address]
            taken[address] += min(missing, room)
            if (missing := missing - room) <= 0:
                break
    return {
        address: (
            math.ceil(chars),
            math.ceil(min(chars * most / least, (source.block_chars(address) or 0) * of_a_block)),
        )
        for address, chars in taken.items()
        if chars > 0
    }
