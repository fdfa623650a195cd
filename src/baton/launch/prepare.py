"""Filling the cache with what a run will read, before the run is started."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.filesize import decimal

from baton.branches.stages import has_stages_ahead, to_prepare
from baton.cancellation import CancelScope
from baton.config.schema import Config
from baton.data.corpus.cache import cache_root
from baton.data.corpus.manifest import naming, pins_by_source
from baton.data.corpus.text_source import TextSource
from baton.data.sampling import mixture
from baton.data.sampling.order import DataPosition
from baton.data.sampling.stream import CorpusReader, lookahead_batches, open_streams
from baton.errors import InputError
from baton.launch.tasks import fetch_tasks
from baton.progress import progress
from baton.runs.checkers import BY_MANIFEST
from baton.runs.checkpoints import Checkpoint, newest_whole
from baton.runs.directory import Run
from baton.training.startup import Startup, pin_inputs

# Of a character, in the cache's compressed copy. English text takes about this.
_COPY_BYTES = 0.6


@dataclass
class Need:
    """What some runs will read of one source, from where they stand."""

    stream: CorpusReader
    position: DataPosition | None
    tokens: dict[int, float]  # By seed. Infinite if the run has no last step.

    @property
    def share_of_corpus(self) -> float:
        """For one seed."""
        with naming(self.stream.name):
            return min(1, max(self.tokens.values()) / max(1, self.stream.survey().tokens))

    def missing_bytes(self) -> int:
        """An estimate of what the cache has yet to take."""
        source, share = self.stream.train, self.share_of_corpus if self.is_surveyed else 0
        if not (isinstance(source, TextSource) and share):
            return 0
        survey, is_copied = self.stream.survey(), not source.parts.takes_bookmarks(0)
        whole = survey.tokens * source.token_bytes + is_copied * _COPY_BYTES * survey.chars
        return max(0, int(whole * min(1, share * len(self.tokens))) - source.cache.disk_bytes())

    @property
    def is_surveyed(self) -> bool:
        """What release 1 prepared has no survey, and a job with no network could not make one."""
        return self.stream.config.order != 1 and any(self.tokens.values())


def prepare(*configs: Config, max_download_bytes: int | None = None) -> None:
    fetch_tasks(configs)
    prepare_text(*configs, max_download_bytes=max_download_bytes)


def prepare_text(*configs: Config, max_download_bytes: int | None = None) -> None:
    """Fill the cache from where each run stands to its end. What it already holds is kept."""
    for startup, group in pinned_groups(configs):
        with needs_of(startup, group) as needs:
            check_space(needs)
            for need in needs:
                with naming(need.stream.name):
                    _fill(need, startup, max_download_bytes)


def pinned_groups(configs: Sequence[Config]) -> Iterator[tuple[Startup, list[Config]]]:
    """Those that read the same text from the same place open it once, whatever their weights."""
    alike: dict[tuple[Checkpoint | None, str], list[Config]] = defaultdict(list)
    for config in configs:
        checkpoint = (
            newest_whole(Run.of(config).checkpoints, BY_MANIFEST, weights_only=True)[0]
            if config.run_dir
            else None
        )
        data = config.datamodule
        if has_stages_ahead(config, checkpoint) and not data.node:
            for startup in to_prepare(config, checkpoint):
                if last_step := startup.config.trainer.max_steps:
                    print(f"For the branch's steps up to {last_step}:")
                yield startup, [startup.config]
            continue
        sources = [(name, each, data.trains_on(name)) for name, each in data.sources().items()]
        inputs = sources, config.init_from, config.model.vocab_size, config.model.node
        alike[checkpoint, repr(inputs)].append(config)
    for (checkpoint, _), group in alike.items():
        startup = pin_inputs(group[0], checkpoint, preparing=True)
        if startup.config.datamodule.node:
            print("The datamodule is your own, so there is no text for Baton to prepare.")
        else:
            yield startup, group


@contextmanager
def needs_of(startup: Startup, configs: Sequence[Config]) -> Iterator[list[Need]]:
    data, done = startup.config.datamodule, startup.progress
    threads = min(
        16, len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count() or 1
    )
    position = done.more.get("position")
    with CancelScope():
        needs = []
        for name, stream in open_streams(data, startup.tokenizer(), startup.pin, threads).items():
            tokens: dict[int, float] = defaultdict(float)
            for config in configs:
                tokens[config.seed] = max(tokens[config.seed], _tokens(config, done.step, name))
            own = position["sources"].get(name) if position and name else position
            needs.append(Need(stream, own, tokens))
        yield needs


def check_space(needs: Sequence[Need]) -> None:
    texts = [need.stream.train for need in needs if isinstance(need.stream.train, TextSource)]
    if not (needed := sum(need.missing_bytes() for need in needs)):
        return
    folder: Path = next(p for p in texts[0].cache.folder.parents if p.exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The cache needs about {decimal(needed)} more, and {folder} has {decimal(free)} "
            "free. Make room, or set datamodule.cache_dir or BATON_CACHE to another disk."
        )


def _fill(need: Need, startup: Startup, max_download_bytes: int | None) -> None:
    stream, data, wanted = need.stream, need.stream.config, max(need.tokens.values())
    tokens, label = 0, f"{stream.name}: " if stream.name else ""

    def refuse_large_download() -> None:
        """Runs before a request, so what is cached already never counts."""
        total = sum(file.size for file in stream.splits["train"].files if file.remote)
        bytes_a_token = 0.4 if data.tokenizer == "bytes" else 2.0  # Compressed English text.
        left = min(total - tokens * bytes_a_token, (wanted - tokens) * bytes_a_token)
        if max_download_bytes is not None and left > max_download_bytes:
            raise InputError(
                f"The run needs about {decimal(int(left))} more from {data.path}, which is "
                "too much to fetch unasked. Run `baton prepare` with the same overrides first, "
                "raise hydra.launcher.max_download_gb, or set hydra.launcher.prepare=false to "
                "stream it on the compute nodes."
            )

    is_whole = False
    with progress(f"{label}Preparing", sum(need.tokens.values()), "tokens") as advance:
        validation_tokens = min(data.val_tokens, len(stream.validation_tokens()) - 1)
        stream.downloader.before_request = refuse_large_download
        for seed in need.tokens:
            tokens, wanted, windows = 0, need.tokens[seed], _read(need, seed)
            while tokens < wanted and (new := next(windows, None)) is not None:
                tokens += new
                advance(new)
            if is_whole := tokens < wanted:  # which serves every seed
                break
            if wanted and data.order != 1:
                is_whole = next(windows, None) is None  # training makes one window ahead

    extent = "the whole corpus" if is_whole else "enough for the run"
    if not is_whole and len(need.tokens) > 1:
        extent += f", for each of {len(need.tokens)} seeds"
    if is_whole and need.position:  # it has gone into a second epoch
        extent = "the rest of this epoch, and the whole corpus"
    print(
        f"{label}Prepared {tokens:,} training tokens ({extent}) "
        f"and {validation_tokens:,} for validation."
    )
    if revision := pins_by_source(startup.pin)[stream.name].get("revision"):
        print(f"The dataset is {data.path} at revision {revision}.")
    used = sum(s.cache.disk_bytes() for s in stream.sources.values() if isinstance(s, TextSource))
    print(f"This corpus takes {decimal(used)} of the cache in {cache_root(data)}.")


def _read(need: Need, seed: int) -> Iterator[int]:
    """Each window's tokens, until every block is there. An epoch entered midway is not whole."""
    end_epoch = need.position["epoch"] + 2 if need.position else 1
    for window in need.stream.windows(seed, need.position):
        need.stream.downloader.started = True
        if window.epoch >= end_epoch:
            return
        yield (len(window.sequences) - window.first) * need.stream.config.seq_len


def _tokens(config: Config, steps_done: int, source: str) -> float:
    data, max_steps = config.datamodule, config.trainer.max_steps or math.inf
    # Beyond its queue, training holds the next batch, one that waits for room and one it peeks at.
    last_step = max(steps_done, max_steps) + lookahead_batches(data) + 3
    sequences = mixture.sequences_by_source(data, steps_done + 1, last_step)[source]
    return (sequences + 2 * bool(source and sequences)) * data.seq_len
