"""Small corpora, and short ways to read them."""

import csv
import io
import json
import lzma
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from baton.config.schema import DataConfig
from baton.data.batches import Batch
from baton.data.datamodule import TextDataModule
from tests.hub_stand_in import parquet_bytes

WORDS = ["baton", "café", "naïve,", 'say "hi"', "relay;", "line\n", "<|endoftext|>", "走"]


def make_texts(count: int, seed: int = 0, words: int = 20) -> list[str]:
    rng = random.Random(seed)
    return [
        f"[{seed}.{index}] " + " ".join(rng.choices(WORDS, k=rng.randint(1, 2 * words)))
        for index in range(count)
    ]


def file_bytes(name: str, texts: list[str]) -> bytes:
    stem, _, suffix = name.rpartition(".")
    if suffix in ("gz", "zst"):
        codec = {"gz": "gzip", "zst": "zstd"}[suffix]
        return pa.compress(file_bytes(stem, texts), codec, asbytes=True)
    if suffix == "xz":
        return lzma.compress(file_bytes(stem, texts))
    if suffix in ("arrow", "feather"):
        table, sink = pa.table({"text": texts}), io.BytesIO()
        with (pa.ipc.new_stream if suffix == "arrow" else pa.ipc.new_file)(
            sink, table.schema
        ) as out:
            out.write_table(table, 25)
        return sink.getvalue()
    if suffix == "parquet":
        return parquet_bytes(texts, group_rows=20)
    if suffix == "jsonl":
        return "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts).encode()
    if suffix == "csv":
        csv.writer(out := io.StringIO(), lineterminator="\n").writerows(
            [("id", "text"), *enumerate(texts)]
        )
        return out.getvalue().encode()
    return "\n".join(texts).encode()


def write(path: Path, content: list[str] | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else file_bytes(path.name, content))
    return path


def files_config(path: Path | str, **keys: Any) -> DataConfig:
    return DataConfig(
        **{"source": "files", "path": str(path), "seq_len": 16, "batch_size": 6} | keys
    )


@contextmanager
def opened(config: DataConfig, **arguments: Any) -> Iterator[TextDataModule]:
    module = TextDataModule(config, **arguments)
    try:
        yield module
    finally:
        module.close()


def take(config: DataConfig, count: int, **arguments: Any) -> list[Batch]:
    with opened(config, **arguments) as module:
        return list(islice(module.train_dataloader(), count))


def digests(config: DataConfig, count: int = 30, **arguments: Any) -> list[str]:
    return [batch.digest for batch in take(config, count, **arguments)]
