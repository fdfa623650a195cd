"""A file's bytes, wherever it lies and however it is compressed."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from backports import zstd

from baton.data.corpus.files import File
from baton.storage.hub import Downloader, RemoteFile

READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zstd.ZstdError)
# Large dumps are made with `zstd --long=31`, which a decoder refuses unless it expects that.
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


@contextmanager
def open_bytes(file: File, downloader: Downloader, end: int | None = None) -> Iterator[Any]:
    """Each of these codecs reports a file that was cut short; not all others do."""
    with (
        RemoteFile(file.location, file.size, downloader, ahead=512 << 10)
        if file.remote
        else io.FileIO(file.location)
        if end is None
        else _Head(file.location, end)
    ) as raw:
        plain: Any = raw
        if file.compression == "xz":
            plain = lzma.LZMAFile(raw)  # noqa: SIM115
        elif file.compression == "zstd":
            plain = zstd.ZstdFile(raw, options=_ANY_WINDOW)
        elif file.compression:
            import pyarrow

            plain = pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, "r"), file.compression)
        with io.BufferedReader(plain, 1 << 16) as stream:
            yield stream


class _Head(io.FileIO):
    """A file that seems to end at `end`, to a buffer that reads it a piece at a time."""

    def __init__(self, path: str, end: int) -> None:
        super().__init__(path)
        self._end = end

    def readinto(self, buffer: Any) -> int | None:
        return super().readinto(memoryview(buffer)[: max(0, self._end - self.tell())])
