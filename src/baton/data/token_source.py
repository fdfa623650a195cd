"""Token files that were made elsewhere: nanoGPT's and llm.c's `.bin`, and `.npy`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from baton.config.schema import DataConfig
from baton.data.blocks import BLOCK_CHARS, Tokens, token_dtype
from baton.data.files import File
from baton.data.order import Address, held_out_shares
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

CHARS_A_TOKEN = 4  # Makes a window hold about as many tokens as one of text does.
BLOCK_TOKENS = BLOCK_CHARS // CHARS_A_TOKEN
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # By the header's magic number.


@dataclass
class _Layout:
    dtype: np.dtype[np.integer]
    offset: int
    length: int


class TokenSource:
    """Reads one block at a time, straight from the files: they need no cache."""

    skipped = 0

    def __init__(
        self, files: list[File], config: DataConfig, tokenizer: Tokenizer, holds_out: bool = False
    ) -> None:
        self._files, self._config, self._tokenizer = files, config, tokenizer
        self._layouts = [_read_layout(file, config.token_dtype) for file in files]
        self.units = len(files)
        shares = held_out_shares(self.units) if holds_out else {}
        self._held_out = {
            unit: min(BLOCK_TOKENS, int(self._layouts[unit].length * share))
            for unit, share in shares.items()
        }

    def part_count(self, unit: int) -> int:
        return 1

    def block_count(self, unit: int, part: int) -> int:
        return -(-self._layouts[unit].length // BLOCK_TOKENS)

    def block_chars(self, address: Address) -> int | None:
        left = self._layouts[address[0]].length - address[2] * BLOCK_TOKENS
        return min(left, BLOCK_TOKENS) * CHARS_A_TOKEN if left > 0 else None

    def first_stretch(self, unit: int) -> int | None:
        return None

    def finish_part(self, unit: int, part: int) -> None:
        """Token files have no empty texts to count."""

    def tokens(self, addresses: list[Address]) -> list[Tokens]:
        return [
            self._read(
                unit,
                block * BLOCK_TOKENS or self._held_out.get(unit, 0),
                (block + 1) * BLOCK_TOKENS,
            )
            for unit, _, block in addresses
        ]

    def held_out_tokens(self) -> Iterator[Tokens]:
        return (self._read(unit, 0, length) for unit, length in self._held_out.items())

    def _read(self, unit: int, start: int, end: int) -> Tokens:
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


def _read_layout(file: File, bare_dtype: str) -> _Layout:
    if file.remote or file.compression:
        raise InputError(f"{file}: a token file must be local and not compressed.")
    if file.name.lower().endswith(".npy"):
        try:
            array = np.lib.format.open_memmap(file.location, mode="r")
        except (ValueError, EOFError) as error:
            raise InputError(f"Cannot read {file} as a NumPy array: {error}") from error
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{file} holds {array.dtype}; token ids must be integers in C order.")
        return _Layout(array.dtype, array.offset, array.size)

    head = np.fromfile(file.location, "<u4", count=min(file.size // 4, 4096))
    if file.size >= _LLMC_HEADER_BYTES and int(head[0]) in _LLMC_DTYPES:
        layout = _Layout(np.dtype(_LLMC_DTYPES[int(head[0])]), _LLMC_HEADER_BYTES, int(head[2]))
        if file.size != layout.offset + layout.length * layout.dtype.itemsize:
            raise InputError(
                f"{file}: its size does not fit the {layout.length} tokens in its header."
            )
        return layout

    dtype = np.dtype(bare_dtype).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise InputError(f"{file}: {file.size} bytes are not a whole number of {bare_dtype} ids.")
    # Read as uint16, wider ids would pass for valid ones with a 0 or 1 after each.
    if (
        bare_dtype == "uint16"
        and len(head) >= 32
        and head.any()
        and np.median(head >> 16) == 0
        and head.max() < 1 << 19
    ):
        raise InputError(f"{file} seems to hold 32-bit ids. Set datamodule.token_dtype=uint32.")
    return _Layout(dtype, 0, file.size // dtype.itemsize)
