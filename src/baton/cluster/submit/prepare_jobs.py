"""`baton prepare -m hydra/launcher=submitit_slurm`: the same work, spread over a job array.

The cache is all the state there is, so a job that comes back goes on where it was.
"""

import io
import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import submitit

from baton.cancellation import parallel_map
from baton.cluster.slurm import client as slurm
from baton.cluster.submit import batch_script, jobs, resources
from baton.config.schema import Config
from baton.data.corpus.manifest import naming
from baton.data.corpus.source import Address, Source
from baton.data.corpus.text_source import TextSource
from baton.data.sampling.order import WINDOW_BLOCKS
from baton.errors import BatonError, InputError
from baton.launch import prepare
from baton.launch.exits import exit_code
from baton.launch.tasks import fetch_tasks
from baton.progress import progress
from baton.runs.directory import as_typed
from baton.storage.hub import HubUnreachable
from baton.training.startup import Startup

log = logging.getLogger(__name__)

CHARS_A_JOB, MOST_JOBS = 64 << 20, 32
_BLOCKS_AT_ONCE = 32
_NO_NETWORK = -1

Groups = list[tuple[Startup, list[Config]]]


@dataclass
class PrepareTask:
    """One job's work. The inputs are pinned already, so all jobs read the same revision."""

    groups: Groups
    number: int
    of: int
    is_offline: bool = False

    def __call__(self) -> int:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would wait for the KILL
        return _NO_NETWORK if (code := exit_code(self._work)) and self.is_offline else code

    def checkpoint(self) -> Any:
        """submitit calls this at the warning before the time limit."""
        return submitit.helpers.DelayedSubmission(self)

    def _work(self) -> None:
        try:
            for need, seed in _work_items(self.groups):
                stream, addresses, done = need.stream, self._addresses(need, seed), 0
                with naming(stream.name):
                    while some := list(islice(addresses, _BLOCKS_AT_ONCE)):
                        done += sum(map(len, stream.train.tokens(some)))
                log.info("%s tokens of %s are ready.", f"{done:,}", stream.config.path)
        except HubUnreachable:
            self.is_offline = True
            raise

    def _addresses(self, need: prepare.Need, seed: int) -> Iterator[Address]:
        """Whole parts, so that each is scanned once. If they are few, some blocks of each."""
        order, parts = need.stream.order(seed), _parts(need, seed)
        by_part = len(parts) >= self.of
        for unit, part, share in parts[self.number :: self.of] if by_part else parts:
            chars = 0
            for index, (block, size, whole) in enumerate(order.blocks(unit, part, epoch=0)):
                if share < 1 and chars > share * whole:
                    break
                chars += size
                if by_part or index % self.of == self.number:
                    yield unit, part, block


def submit(configs: Sequence[Config], settings: resources.Settings) -> None:
    slurm.require()
    if (settings["prepare_jobs"] or 0) < 0:
        raise InputError("hydra.launcher.prepare_jobs must be positive.")
    fetch_tasks(configs)
    groups, chars = list(prepare.pinned_groups(configs)), 0.0
    for startup, group in groups:
        with prepare.needs_of(startup, group) as needs:
            prepare.check_space(needs)
            for need in needs:
                with naming(need.stream.name):
                    need.stream.validation_tokens()  # which settles what the jobs must leave out
    for need, _ in _work_items(groups):
        chars += need.stream.survey().chars * need.share_of_corpus
    count = settings["prepare_jobs"] or min(MOST_JOBS, math.ceil(chars / CHARS_A_JOB))
    shares = [PrepareTask(groups, number, count) for number in range(count if chars else 0)]
    if shares and not settings["wait"]:
        _submit(shares, configs[0], settings)
        log.info("Once they have ended, `baton prepare` without -m adds whatever is missing.")
        return
    if shares and not _wait(_submit(shares, configs[0], settings)):
        log.info("The nodes cannot reach the Hub. The text is fetched here, for them to tokenize.")
        _download(groups)
        _wait(_submit(shares, configs[0], settings))
    # The jobs went by estimates. This reads exactly as the runs will.
    prepare.prepare_text(*configs)


def _work_items(groups: Groups) -> Iterator[tuple[prepare.Need, int]]:
    """Each text with each seed, or with one where that reads it all."""
    for startup, configs in groups:
        with prepare.needs_of(startup, configs) as needs:
            for need in needs:
                if need.is_surveyed and isinstance(need.stream.train, TextSource):
                    for seed in list(need.tokens)[: 1 if need.share_of_corpus == 1 else None]:
                        yield need, seed


def _parts(need: prepare.Need, seed: int) -> list[tuple[int, int, float]]:
    stream, place = need.stream, need.position or {}
    so_far = min((lane[0] for lane in place.get("lanes", [])), default=0.0)
    # The estimate of the corpus may be off, and training makes a window ahead.
    margin = 2 * WINDOW_BLOCKS * stream.train.block_size / max(1, stream.survey().chars)
    until = so_far + 1.05 * need.share_of_corpus + margin
    return stream.order(seed).parts_before(math.inf if until >= 1 or place.get("epoch") else until)


def _download(groups: Groups) -> None:
    """A scan leaves a part's text in the cache."""
    for need, seed in _work_items(groups):
        if need.stream.splits["train"].files[0].remote:
            need.stream.downloader.started = True
            _scan(need.stream.train, _parts(need, seed))


def _scan(source: Source, parts: list[tuple[int, int, float]]) -> None:
    with progress("Fetching", len(parts), "parts") as advance:

        def scan(part: tuple[int, int, float]) -> None:
            source.block_sizes(*part[:2])
            advance(1)

        parallel_map(scan, parts, source.width)


def _submit(shares: list[PrepareTask], config: Config, settings: resources.Settings) -> list[Any]:
    """The settings may be a site's for training: one task with no GPU takes the place of those."""
    settings = resources.without_gpus(settings)
    trainer = replace(config.trainer, devices=1, num_nodes=1)
    parameters = jobs.slurm_parameters(replace(config, trainer=trainer), settings, {})
    # submitit's own warning and requeue serve, since there is nothing to save.
    del parameters["slurm_additional_parameters"]["signal"]
    parameters["slurm_signal_delay_s"] = jobs.warning_seconds(settings)
    parameters["slurm_setup"] = [*batch_script.cache_variables(), *(settings["setup"] or [])]
    executor = submitit.AutoExecutor(
        settings["submitit_folder"],
        "slurm",
        slurm_max_num_timeout=settings["max_num_timeout"],
        slurm_python=batch_script.python_command(settings),
    )
    executor.update_parameters(**parameters)
    slurm.forget_enclosing_job()
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints a refusal, and raises it too
            submitted = executor.submit_array(shares)
    except submitit.core.utils.FailedJobError as error:
        raise jobs.refusal(str(error).strip(), settings) from None
    array = submitted[0].job_id.split("_")[0]
    print(f"Submitted job {array}, in {len(shares)} part(s), to prepare the data.", flush=True)
    log.info("The first part's log: %s", as_typed(submitted[0].paths.stdout))
    return submitted


def _wait(submitted: list[Any]) -> bool:
    """False if some had no network. Any other failure is raised."""
    pause, left = 0.5, len(submitted)
    try:
        while (queue := slurm.queue(job.job_id for job in submitted)) != {}:
            if queue and len(queue) < left:
                log.info(
                    "%d of %d parts have ended.",
                    len(submitted) - (left := len(queue)),
                    len(submitted),
                )
            time.sleep(pause := min(30, pause * 1.03))
    except KeyboardInterrupt:
        log.info("\nThe jobs go on, and scancel stops them.")
        raise
    for job in submitted:
        if not job.paths.result_pickle.exists() or job.exception() or job.result() > 0:
            raise BatonError(
                f"Job {job.job_id} did not finish its part: see {as_typed(job.paths.stdout)}. The "
                "same command goes on from there, and without -m it works on this machine."
            )
    return all(job.result() != _NO_NETWORK for job in submitted)
