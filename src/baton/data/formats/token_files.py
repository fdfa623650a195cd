"""Where a token file's ids are, and of what type: from its header, its index or the config."""

import logging
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton.config.schema import DataConfig
from baton.data.corpus.files import File
from baton.data.notes import say_once
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # By the header's magic number.
_MEGATRON = struct.Struct("<9sQBQ")  # magic, version, the ids' type, sequences
_LITGPT = struct.Struct("<7sQBQ")  # magic, version, the ids' type, tokens
_CODED_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Both number them so.


@dataclass
class TokenFileHeader:
    dtype: np.dtype[np.integer]
    offset: int
    length: int


def read_layout(file: File, config: DataConfig, tokenizer: Tokenizer) -> TokenFileHeader:
    if file.remote or file.compression:
        raise InputError(f"{file}: a token file must be local and not compressed.")
    with Path(file.location).open("rb") as stream:
        head = stream.read(1 << 14)
    _warn_of_own_vocabulary(file, config)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _array(file)
    if file.index:
        return _megatron(file, file.index, tokenizer.eos_id)
    if head.startswith(b"LITPKDS") and config.order != 1:  # which took this header for ids
        _, _, code, length = _LITGPT.unpack(head.ljust(_LITGPT.size)[: _LITGPT.size])
        return _whole(file, TokenFileHeader(_coded(file, code), _LITGPT.size, length), "header")
    magic, _, length = struct.unpack_from("<3I", head.ljust(12))
    if file.size >= _LLMC_HEADER_BYTES and magic in _LLMC_DTYPES:
        return _whole(
            file,
            TokenFileHeader(np.dtype(_LLMC_DTYPES[magic]), _LLMC_HEADER_BYTES, length),
            "header",
        )
    if config.order != 1:
        _refuse_other_formats(file, head)
    return _bare(file, head, config, tokenizer.vocab_size)


def _array(file: File) -> TokenFileHeader:
    try:
        array = np.lib.format.open_memmap(file.location, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"Cannot read {file} as a NumPy array: {error}") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(f"{file} holds {array.dtype}; token ids must be integers in C order.")
    return TokenFileHeader(array.dtype, array.offset, array.size)


def _megatron(file: File, index: File, eos_id: int) -> TokenFileHeader:
    with Path(index.location).open("rb") as stream:
        magic, _, code, count = _MEGATRON.unpack(stream.read(_MEGATRON.size).ljust(_MEGATRON.size))
    start = _MEGATRON.size + 8
    if magic != b"MMIDIDX\0\0" or index.size < start + 12 * count:
        raise InputError(
            f"{index} is not a whole index in Megatron's `mmap` format. If {file.name} holds bare "
            "ids, move the index away and set datamodule.token_dtype."
        )
    dtype, length, last_document = _coded(index, code), 0, 0
    if count:  # the lengths come first, and then where each sequence starts
        [last_document] = np.fromfile(index.location, "<i4", 1, offset=start + 4 * (count - 1))
        [last_start] = np.fromfile(index.location, "<i8", 1, offset=start + 12 * count - 8)
        length = int(last_start) // dtype.itemsize + int(last_document)
    layout = _whole(file, TokenFileHeader(dtype, 0, length), "index")
    if count > 1 and last_document:
        [last] = np.fromfile(file.location, dtype, 1, offset=file.size - dtype.itemsize)
        if last != eos_id:
            say_once(
                logging.WARNING,
                f"The documents of {file} do not end with the tokenizer's end-of-text ({eos_id}), "
                "so they run into each other. Megatron adds it with --append-eod.",
            )
    return layout


def _bare(file: File, head: bytes, config: DataConfig, vocab_size: int) -> TokenFileHeader:
    dtype = np.dtype(config.token_dtype).newbyteorder("<")
    if file.size % dtype.itemsize:
        raise InputError(f"{file}: {file.size} bytes are not a whole number of {dtype.name} ids.")
    # Read as narrower ones, wide ids would pass for valid ids with a small one after each.
    for wider, size in (("int64", 8), ("uint32", 4))[config.order == 1 :]:
        if size <= dtype.itemsize or file.size % size or len(head) < 32 * size:
            continue
        ids = np.frombuffer(head, f"<u{size}")
        are_mostly_low = np.median(ids >> 16) == 0 and ids.max() < 1 << 19
        fit_the_vocabulary = ids.max() < vocab_size and config.order != 1
        if ids.any() and (are_mostly_low or fit_the_vocabulary):
            raise InputError(
                f"{file} seems to hold {8 * size}-bit ids. Set datamodule.token_dtype={wider}."
            )
    return TokenFileHeader(dtype, 0, file.size // dtype.itemsize)


def _refuse_other_formats(file: File, head: bytes) -> None:
    folder, kind = Path(file.location).parent, None
    if head.startswith(b"PK\x03\x04"):
        kind = "an archive, as torch.save and numpy.savez write"
    elif file.name.rpartition("/")[2].startswith("chunk-") and (folder / "index.json").exists():
        kind = "a chunk of litdata"
    if kind:
        raise InputError(f"{file} is {kind}. Load it with its library, and numpy.save the ids.")


def _warn_of_own_vocabulary(file: File, config: DataConfig) -> None:
    side_file = Path(file.location).with_name("meta.pkl")
    if not Path(config.tokenizer).is_absolute() and side_file.exists():
        say_once(
            logging.WARNING,
            f"By {side_file}, these are nanoGPT's character ids, and not those of the tokenizer "
            f"{config.tokenizer}: prompts and samples will be garbled. Train on the text instead, "
            "as with datamodule.path=input.txt.",
        )


def _coded(file: File, code: int) -> np.dtype[np.integer]:
    if code not in _CODED_DTYPES:
        raise InputError(f"{file}: its type number {code} is not that of integer ids.")
    return np.dtype(_CODED_DTYPES[code])


def _whole(file: File, layout: TokenFileHeader, where: str) -> TokenFileHeader:
    if file.size != layout.offset + layout.length * layout.dtype.itemsize:
        raise InputError(
            f"{file}: its size does not fit the {layout.length} tokens in its {where}."
        )
    return layout
