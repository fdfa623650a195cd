"""Measure streaming from the Hub: `python -m benchmarks.hub` prints a Markdown table.

The Hub is the tests' stand-in, in this process. It redirects each download to a CDN, and both wait
before every answer. The reader is a new process with an empty cache and the byte tokenizer.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

from baton.config.schema import DataConfig
from baton.data.corpus.manifest import pin_corpus
from baton.data.datamodule import TextDataModule
from baton.data.tokenizer import load_tokenizer
from benchmarks.common import spread
from benchmarks.data import in_new_processes, row_groups
from tests.hub_stand_in import HubStandIn, parquet_bytes

REPEATS = 3
# Files, and rows of about 4,000 characters in a row group.
LAYOUTS = {"4 files, row groups of 4 MB": (4, 1000), "100 files, row groups of 1 MB": (100, 270)}


def read(config: DataConfig, pin: dict[str, object], tokens: float) -> tuple[float, float]:
    """Seconds to the first batch, and to the last."""
    start, module = time.perf_counter(), TextDataModule(config, pin=pin)
    module.next_batch()
    first = time.perf_counter() - start
    for _ in islice(module.train_dataloader(), int(tokens / config.batch_size / config.seq_len)):
        pass
    module.close()
    return first, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=800, help="the dataset's text")
    parser.add_argument("--latency", type=float, default=0.3, help="seconds, at each of the two")
    arguments = parser.parse_args()
    texts = [text for group in row_groups(arguments.megabytes) for text in group]
    tokens = 0.75e6 * arguments.megabytes
    print("| Dataset | M tokens/s | First batch, s | Requests to the Hub | To the CDN |")
    print("|---|---|---|---|---|")
    with HubStandIn() as hub, tempfile.TemporaryDirectory() as folder:
        os.environ.update(hub.environment(Path(folder)))
        for number, (name, (files, rows)) in enumerate(LAYOUTS.items()):
            shards = {
                f"train-{n}.parquet": parquet_bytes(texts[n::files], rows) for n in range(files)
            }
            hub.publish(dataset := f"acme/text{number}", shards)
            hub.fault, hub.redirects = lambda request: None, True
            config = DataConfig("huggingface", dataset, cache_dir=f"{folder}/listings")
            [pin] = in_new_processes(pin_corpus, (config, load_tokenizer("bytes")))
            hub.fault = lambda request: time.sleep(arguments.latency)
            times = []
            for _ in range(REPEATS):
                hub.requests.clear()
                with tempfile.TemporaryDirectory() as cache:
                    times += in_new_processes(read, (replace(config, cache_dir=cache), pin, tokens))
            rates, firsts = [tokens / last / 1e6 for _, last in times], [t[0] for t in times]
            at_cdn = sum(request.at_cdn for request in hub.requests)
            cells = name, spread(rates), spread(firsts), len(hub.requests) - at_cdn, at_cdn
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
