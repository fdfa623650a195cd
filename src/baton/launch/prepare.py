"""Filling the cache with what a run will read, before the run is started."""

import math
import os
from collections import defaultdict
from dataclasses import replace

from rich.filesize import decimal

from baton.config.schema import Config
from baton.data.cache import cache_root
from baton.data.stream import Stream, lookahead_batches
from baton.data.text_source import TextSource
from baton.errors import InputError
from baton.progress import progress
from baton.runs.checkers import BY_MANIFEST
from baton.runs.checkpoints import Checkpoint, newest_whole
from baton.runs.directory import Run
from baton.threads import Stop
from baton.training.startup import pin_inputs


def prepare(*configs: Config, max_download_bytes: int | None = None) -> None:
    """Fill the cache from where each run stands to its end. What it already holds is kept."""
    alike = defaultdict(list)  # those that read the same text from the same place open it once
    for config in configs:
        checkpoint = (
            newest_whole(Run.of(config).checkpoints, BY_MANIFEST, weights_only=True)[0]
            if config.run_dir
            else None
        )
        inputs = config.datamodule, config.init_from, config.model.vocab_size, config.model.node
        alike[checkpoint, repr(inputs)].append(config)
    for (checkpoint, _), group in alike.items():
        _prepare(group, checkpoint, max_download_bytes)


def _prepare(
    configs: list[Config], checkpoint: Checkpoint | None, max_download_bytes: int | None
) -> None:
    config, data, stop = configs[0], configs[0].datamodule, Stop()
    startup = pin_inputs(config, checkpoint, preparing=True)
    if data.node:
        print("The datamodule is your own, so there is no text for Baton to prepare.")
        return
    tokenizer, pin = startup.tokenizer(), startup.pin
    position = startup.progress.more.get("position")
    stream = Stream(data, config.seed, tokenizer, pin, stop, threads=min(16, os.cpu_count() or 1))
    wanted = max(_tokens_wanted(each, startup.progress.step) for each in configs)
    seeds, tokens = dict.fromkeys(each.seed for each in configs), 0
    # After one whole epoch every block is there. An epoch that was entered midway is not whole.
    end_epoch = position["epoch"] + 2 if position else 1

    def refuse_large_download() -> None:
        """Runs before a request, so what is cached already never counts."""
        total = sum(file.size for file in stream.splits["train"].files if file.remote)
        bytes_a_token = 0.4 if data.tokenizer == "bytes" else 2.0  # Compressed English text.
        left = min(total - tokens * bytes_a_token, (wanted - tokens) * bytes_a_token)
        if max_download_bytes is not None and left > max_download_bytes:
            raise InputError(
                f"The run needs about {decimal(int(left))} more from {data.path}, which is "
                "too much to fetch unasked. Run `baton prepare` with the same overrides first, "
                "or set hydra.launcher.prepare=false to stream it on the compute nodes."
            )

    try:
        with progress("Preparing", wanted * len(seeds), "tokens") as advance:
            validation_tokens = len(stream.validation_tokens()) - 1
            stream.downloader.before_request = refuse_large_download
            for seed in seeds:
                tokens = 0
                for window in replace(stream.order, seed=seed).windows(position):
                    stream.downloader.started = True
                    if window.start.epoch >= end_epoch:
                        break
                    tokens += (new := (len(window.sequences) - window.first) * data.seq_len)
                    advance(new)
                    if tokens >= wanted:
                        break
                if tokens < wanted:  # that was the whole corpus, which serves every seed
                    break
    finally:
        stop.set()

    extent = "as far as the run reads" if tokens >= wanted else "the whole corpus"
    if tokens >= wanted and len(seeds) > 1:
        extent += f", for each of {len(seeds)} seeds"
    print(
        f"Prepared {tokens:,} training tokens ({extent}) and {validation_tokens:,} for validation."
    )
    if "revision" in pin:
        print(f"The dataset is {data.path} at revision {pin['revision']}.")
    used = sum(s.cache.disk_bytes() for s in stream.sources.values() if isinstance(s, TextSource))
    print(f"This corpus takes {decimal(used)} of the cache in {cache_root(data)}.")


def _tokens_wanted(config: Config, steps_done: int) -> float:
    data, max_steps = config.datamodule, config.trainer.max_steps
    if max_steps is None:
        return math.inf
    # Beyond its queue, training holds the next batch, one that waits for room and one it peeks at.
    steps = max(0, max_steps - steps_done) + lookahead_batches(data) + 3
    return steps * data.batch_size * data.seq_len
