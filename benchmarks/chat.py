"""Measure how fast conversations are tokenized: `python -m benchmarks.chat [--text FILE]`.

The conversations have one to three turns, cut from the paragraphs of a text. Every figure comes
from a new process and an empty cache.
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from baton.config.schema import DataConfig
from baton.data.datamodule import TextDataModule
from benchmarks.common import print_table, spread
from benchmarks.data import in_new_processes


def write_conversations(path: Path, text: str, count: int) -> None:
    paragraphs = [" ".join(each.split()) for each in text.replace("\n \n", "\n\n").split("\n\n")]
    paragraphs = [paragraph for paragraph in paragraphs if len(paragraph) > 200]
    rng = random.Random(0)

    def message(role: str, most_chars: int) -> dict[str, str]:
        said = "\n\n".join(rng.choices(paragraphs, k=3))
        return {"role": role, "content": said[: rng.randint(20, most_chars)]}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            messages = []
            for _ in range(rng.randint(1, 3)):
                messages += [message("user", 400), message("assistant", 1200)]
            file.write(json.dumps({"messages": messages}) + "\n")


def one_epoch(config: DataConfig) -> tuple[float, float, float, float]:
    """Seconds to the first batch, and M tokens a second: by the clock, then by processor time."""
    start, processor = time.perf_counter(), time.process_time()
    module = TextDataModule(config)
    batch = module.next_batch()
    first, first_work = time.perf_counter() - start, time.process_time() - processor
    batches = 1
    while not batch.ends_epoch:
        batch = module.next_batch()
        batches += 1
    seconds, work = time.perf_counter() - start, time.process_time() - processor
    module.close()
    millions = batches * config.batch_size * config.seq_len / 1e6
    return first, millions / seconds, first_work, millions / work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="the default is Python's language reference")
    parser.add_argument("--conversations", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n\n".join(topics.values())

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        write_conversations(path, text, arguments.conversations)
        config = DataConfig(
            source="files", path=str(path), rows="chat", tokenizer=arguments.tokenizer, seq_len=2048
        )
        results = [
            in_new_processes(one_epoch, (replace(config, cache_dir=f"{folder}/{repeat}"),))[0]
            for repeat in range(arguments.repeats)
        ]
        title = f"{arguments.conversations:,} conversations, {path.stat().st_size / 1e6:.0f} MB"
    first, rate, first_work, rate_of_work = map(spread, zip(*results, strict=True))
    print_table(
        [title, "First batch, s", "M tokens/s"],
        [["By the clock", first, rate], ["By processor time", first_work, rate_of_work]],
    )


if __name__ == "__main__":
    main()
