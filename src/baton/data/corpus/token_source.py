"""Token files that were made elsewhere, read in place."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from baton.config.schema import DataConfig
from baton.data.corpus.blocks import BLOCK_CHARS, Tokens, token_dtype
from baton.data.corpus.files import File
from baton.data.corpus.source import MOST_UNITS_AT_ONCE, Address, HeldOut
from baton.data.formats.token_files import read_layout
from baton.data.notes import Tally
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

CHARS_A_TOKEN = 4  # Makes a window hold about as many tokens as one of text does.
BLOCK_TOKENS = BLOCK_CHARS // CHARS_A_TOKEN


class TokenSource:
    """Reads one block at a time, straight from the files: they need no cache."""

    marks_starts = False

    def __init__(self, files: list[File], config: DataConfig, tokenizer: Tokenizer) -> None:
        self._files, self._config, self._tokenizer = files, config, tokenizer
        self._layouts = [read_layout(file, config, tokenizer) for file in files]
        self.units, self.width, self.tally = len(files), 1, Tally()
        self.unit_sizes: Sequence[int] = [each.length * CHARS_A_TOKEN for each in self._layouts]
        self.block_size = BLOCK_TOKENS * CHARS_A_TOKEN
        self.is_small = self.units <= MOST_UNITS_AT_ONCE
        self.held_out: Callable[[], HeldOut] = dict

    def may_divide(self, unit: int) -> bool:
        return False

    def part_sizes(self, unit: int) -> Sequence[int]:
        return [self.unit_sizes[unit]]

    def block_sizes(self, unit: int, part: int) -> NDArray[np.int32]:
        left = np.arange(self._layouts[unit].length, 0, -BLOCK_TOKENS)
        return np.array(left.clip(max=BLOCK_TOKENS) * CHARS_A_TOKEN, np.int32)

    def block_chars(self, address: Address) -> int | None:
        left = self._layouts[address[0]].length - address[2] * BLOCK_TOKENS
        return min(left, BLOCK_TOKENS) * CHARS_A_TOKEN if left > 0 else None

    def is_slow_to_scan(self, unit: int, part: int) -> bool:
        return False

    def finish_part(self, unit: int, part: int) -> None:
        """Token files have no empty texts to count."""

    def remember(self, key: str, make: Callable[[], bytes]) -> bytes:
        return make()

    def tokens(self, addresses: list[Address]) -> list[Tokens]:
        return [self._read(address, self._held(address), BLOCK_TOKENS) for address in addresses]

    def held_out_tokens(self) -> Iterator[Tokens]:
        return (self._read(address, 0, self._held(address)) for address in self.held_out())

    def _held(self, address: Address) -> int:
        """Validation takes a block's first tokens."""
        return -(-self.held_out().get(address, (0, 0))[0] // CHARS_A_TOKEN)

    def _read(self, address: Address, start: int, end: int) -> Tokens:
        unit, first = address[0], address[2] * BLOCK_TOKENS
        start, end = first + start, first + end
        file, layout, dtype = self._files[unit], self._layouts[unit], token_dtype(self._tokenizer)
        if (length := min(end, layout.length) - start) <= 0:
            return np.empty(0, dtype)
        file.check_unchanged()
        offset = layout.offset + start * layout.dtype.itemsize
        # Not mapped: touching the map of a file that has been cut short kills the process.
        ids = np.fromfile(file.location, layout.dtype, count=length, offset=offset)
        if len(ids) < length:
            raise InputError(f"{file} was cut short while the run was reading it. Restore it.")
        if (wrong := np.flatnonzero((ids < 0) | (ids >= self._tokenizer.vocab_size))).size:
            raise InputError(
                f"{file}, token {start + wrong[0]}: the id {ids[wrong[0]]} is outside the "
                f"vocabulary of {self._config.tokenizer}, which has {self._tokenizer.vocab_size} "
                "tokens. Set datamodule.tokenizer to the one that made the file."
            )
        return ids.astype(dtype, copy=False)
