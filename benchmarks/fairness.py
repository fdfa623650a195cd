"""Measure how fair a sample each stretch of training is: `python -m benchmarks.fairness`."""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from baton.config.schema import DataConfig
from tests.data.corpora import take
from tests.data.fairness import (
    TOPICS,
    one_epoch,
    save,
    tenths,
    topic_texts,
    validated_topics,
    worst_distance,
)
from tests.hub_stand_in import HubStandIn, parquet_bytes

SEEDS = range(3)
BASE = DataConfig(source="files", seq_len=512, batch_size=32)


def sorted_texts(megabytes: float) -> list[str]:
    return [text for topic in range(TOPICS) for text in topic_texts(topic, megabytes / TOPICS)]


def report(name: str, config: DataConfig) -> None:
    cells = [name]
    for order in (1, 2):
        epochs = [one_epoch(ordered := replace(config, order=order), seed=seed) for seed in SEEDS]
        stretches = [np.array_split(counts, len(counts) // 100) for counts in epochs]
        shares = np.array([part.sum(0) / part.sum() for parts in stretches for part in parts])
        mean = np.abs(shares - 1 / TOPICS).sum(1).mean() / 2
        fewest = min((tenths(counts) > 0).sum(1).min() for counts in epochs)
        validated = (validated_topics(ordered) > 0).sum()
        cells += [f"{mean:.2f}, {max(map(worst_distance, epochs)):.2f}", f"{fewest}, {validated}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    with HubStandIn() as hub, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(hub.environment(folder), BATON_CACHE=str(folder / "cache"))
        hub.redirect(pytest.MonkeyPatch(), folder)  # The client has read the environment already.
        print("| Corpus | Order 1: distance | Topics | Order 2: distance | Topics |")
        print("|---|---|---|---|---|")
        for megabytes, files in ((40, 1), (40, 20), (400, 1), (400, 20), (400, 200)):
            texts, path = sorted_texts(megabytes), folder / f"{megabytes}_{files}"
            for number, start in enumerate(range(0, len(texts), step := len(texts) // files)):
                save(path / f"{number:03}.jsonl", texts[start : start + step])
            report(f"{megabytes} MB in {files} file(s)", replace(BASE, path=str(path)))
        plain = {"use_dictionary": False, "compression": "zstd"}
        for megabytes in (1, 4, 20):
            content = parquet_bytes(sorted_texts(400), 500 * megabytes + 50, **plain)
            hub.publish(dataset := f"acme/groups{megabytes}", {"train.parquet": content})
            config = replace(BASE, source="huggingface", path=dataset)
            report(f"Hub, 400 MB in row groups of {megabytes} MB", config)

        for suffix in ("jsonl", "bin"):
            for number, megabytes in enumerate([40, 2, 2, 2, 2, 2]):
                save(folder / suffix / f"{number}.{suffix}", topic_texts(bool(number), megabytes))
            config = replace(BASE, path=str(folder / suffix))
            shares = np.array([tenths(one_epoch(config, seed=seed))[:, 1] for seed in SEEDS])
            print(f"Small .{suffix} files, by tenths: {shares.min():.1%} to {shares.max():.1%}")
        for suffix, template in (("txt", "{}"), ("json", '{{"text": "{}"}}')):
            (path := folder / f"many_{suffix}").mkdir()
            for number in range(5000):
                (path / f"{number}.{suffix}").write_text(template.format(f"Note {number}. " * 20))
            start = time.perf_counter()
            take(replace(BASE, path=str(path)), 1)
            print(f"5,000 .{suffix} files: first batch in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
