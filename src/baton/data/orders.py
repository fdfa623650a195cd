"""The data order: every rule that decides which batch a run gets at a step.

A checkpoint's position means something only under the rules that made it. So a run stores its
order's version in its manifest, and any change to these rules is a new order in `ORDERS`, with
the members of `Order2`.
"""

import json
import math
from collections import defaultdict
from typing import Any

from baton.config.schema import DataConfig
from baton.data.corpus.files import find_files
from baton.data.corpus.source import (
    Address,
    HeldOut,
    Source,
    evenly_spaced,
    front_to_back,
    total_chars,
)
from baton.data.corpus.splits import find_splits
from baton.data.corpus.text_source import TextSource
from baton.data.formats import format_of
from baton.data.formats.file import File
from baton.data.formats.token_files import TokenFileHeader, TokenFormat
from baton.data.sampling.order import DataPosition, LanePlanner
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.runs.migrations.order_1 import Order1

HELD_OUT_SHARE = 0.05
HELD_OUT_PLACES = 64
# More than any tokenizer takes for a token, so that runs hold out the same text whatever theirs is.
HELD_OUT_CHARS_A_TOKEN = 6


class Order2:
    version = 2
    # Whether the held-out text is sized for `val_tokens`. The manifest then stores that number, and
    # validation samples all of the text instead of taking its first tokens.
    holds_out_by_val_tokens = True
    # Whether the run may read text that its batches do not need yet, to survey the corpus and to
    # make the next window early. `baton prepare` must then have put that text in the cache too.
    reads_ahead = True
    text_source = TextSource  # It cuts files into parts and blocks.
    find_files = staticmethod(find_files)
    find_splits = staticmethod(find_splits)

    def check(self, config: DataConfig) -> None:
        """Raise if the config asks for something that this order cannot do."""

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def token_header(self, file: File, config: DataConfig, vocab_size: int) -> TokenFileHeader:
        token_format = format_of(file)
        assert isinstance(token_format, TokenFormat)
        return token_format.read_header(file, config, vocab_size)

    def held_out(
        self, source: Source, config: DataConfig, manifest: dict[str, Any], is_trained_on: bool
    ) -> HeldOut:
        """Choose the validation text of a corpus that has none of its own, without the seed."""
        tokens = manifest["val_tokens"]
        share = HELD_OUT_SHARE if is_trained_on else 1
        lanes = self.planner(source, config, seed=0).width
        places = HELD_OUT_PLACES
        if not source.is_small:  # Each place is then a part to open before the first step.
            places = min(HELD_OUT_PLACES // 2, lanes)

        def choose() -> bytes:
            chosen = _spread_held_out(source, tokens * HELD_OUT_CHARS_A_TOKEN, share, places)
            return json.dumps(list(chosen.items())).encode()

        stored = json.loads(source.remember(f"held-out-blocks/{tokens}/{share}/{lanes}", choose))
        return {tuple(address): tuple(chars) for address, chars in sorted(stored)}

    def planner(self, source: Source, config: DataConfig, seed: int) -> LanePlanner:
        return LanePlanner(source, seed, config.open_files)


def _spread_held_out(source: Source, wanted: int, share: float, places: int) -> HeldOut:
    """Choose `wanted` characters, or that `share` of a smaller corpus, at evenly spaced places."""
    starts = evenly_spaced(source, places)
    total = total_chars(source, starts)

    def size(address: Address) -> int:
        return source.block_chars(address) or 0

    if share == 1 and wanted >= total:
        return {address: (size(address), size(address)) for address in front_to_back(source)}

    least = min(wanted, total * share)
    most = total * share
    share_of_block = max(0.5, least / max(1, total))  # The most that one block may give.
    taken: dict[Address, float] = defaultdict(float)
    for start in starts:
        missing = least / places
        for address in front_to_back(source, start):
            room = size(address) * share_of_block - taken[address]
            taken[address] += min(missing, room)
            missing -= room
            if missing <= 0:
                break

    held_out = {}
    for address, chars in taken.items():
        if chars > 0:
            at_most = min(chars * most / least, size(address) * share_of_block)
            held_out[address] = (math.ceil(chars), math.ceil(at_most))
    return held_out


DataOrder = Order1 | Order2
ORDERS: dict[int, DataOrder] = {Order1.version: Order1(), Order2.version: Order2()}


def data_order(version: int) -> DataOrder:
    """Return the order that a manifest's `version` names."""
    if version not in ORDERS:
        raise InputError(
            f"The run's data has order {version}, and this Baton knows {max(ORDERS)}. "
            "Resume it with the version that started it."
        )
    return ORDERS[version]


def version_of(position: DataPosition) -> int:
    """Return the version of the order that made a position. The oldest did not name itself."""
    return int(position.get("order", min(ORDERS)))
