"""The doctor's examination: a few short runs in scratch folders, and the report of them."""

import json
import logging
import platform
import shlex
import signal
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from baton.cluster.slurm import client as slurm
from baton.cluster.submit import jobs, resources
from baton.config.checks import check_batch
from baton.config.schema import Config, TrainerConfig
from baton.data.corpus.cache import cache_root, writable
from baton.doctor import GPUS, RANKS, RESUME, Check, verdicts
from baton.doctor.folders import Folder, check_folder
from baton.doctor.trials import Trials, shortened
from baton.engine.layout import RankLayout
from baton.engine.ranks import Ranks
from baton.errors import BatonError, InputError
from baton.launch.preflight import check_classes, for_estimates
from baton.models import cost
from baton.parallel.devices import launched_layout, requested_layout, visible_gpus
from baton.parallel.gpus import NO_GPU
from baton.parallel.rendezvous import NCCL_FAILED, NOT_MET
from baton.runs.directory import Run
from baton.runs.versions import code_version
from baton.training.startup import checkpoints_need

log = logging.getLogger(__name__)

_SPEEDS = ("speed, deterministic", "speed, not deterministic")
# The check that a failed run's own message belongs to.
_CULPRITS = {NO_GPU: GPUS, "GPU(s) a node": GPUS, NOT_MET: RANKS, NCCL_FAILED: RANKS}


def examine(config: Config, settings: resources.Settings, *, timed: bool = True) -> list[Check]:
    on_slurm = "additional_parameters" in settings
    layout = _layout(config.trainer, settings, on_slurm)
    check_batch(config, layout.world_size)
    check_classes(config)
    config = for_estimates(config)
    wants_gpu = config.trainer.accelerator != "cpu"
    with ExitStack() as cleanup:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: sys.exit(128 + number))
                cleanup.callback(signal.signal, number, before)
        folders, unusable = _scratch_folders(config, settings, cleanup)
        if unusable:
            return unusable
        scratch, cache = (Path(folder.path) for folder in folders)
        short = shortened(config, layout, wants_gpu and (on_slurm or visible_gpus() > 0), cache)
        trials = Trials(short, settings if on_slurm else None, scratch)
        return _run_checks(trials, folders, timed)


def _layout(trainer: TrainerConfig, settings: resources.Settings, on_slurm: bool) -> RankLayout:
    if (launched := launched_layout(TrainerConfig())) and launched.world_size > 1:
        raise InputError("`baton doctor` starts its own ranks: run it once, with no launcher.")
    if on_slurm:
        slurm.require()
    submitted = "timeout_min" in settings
    layout = resources.job_layout(trainer, settings) if submitted else requested_layout(trainer)
    if layout.nodes > 1 and not on_slurm:
        raise InputError(f"{layout.nodes} nodes need a job: add hydra/launcher=submitit_slurm.")
    return layout


def _scratch_folders(
    config: Config, settings: resources.Settings, cleanup: ExitStack
) -> tuple[list[Folder], list[Check]]:
    """One where the run would be and one where its cache would be, or why there is none."""
    run, data = Run.of(config), config.datamodule
    warning = jobs.warning_seconds({"timeout_min": 60} | settings)
    tokens = (config.trainer.max_steps or 0) * data.batch_size * data.seq_len
    cache = writable(cache_root(data)).absolute()
    folders = [
        Folder("run folder", str(run.path), "run_dir=", checkpoints_need(run, config)),
        # Ids and compressed text, if no token is read twice.
        Folder("cache", str(cache), "datamodule.cache_dir=", 4 * tokens, needs_locks=False),
    ]
    folders[0].checkpoint, folders[0].warning_seconds = cost.checkpoint_bytes(config), warning
    unusable = []
    for folder in folders:
        try:  # in the nearest folder that exists, so that none is left behind
            home = next(p for p in (Path(folder.path), *Path(folder.path).parents) if p.exists())
            scratch = tempfile.TemporaryDirectory(prefix=".baton-doctor-", dir=home)
            folder.path = cleanup.enter_context(scratch)
        except OSError as error:
            advice = f"Choose another with {folder.move}, and run the doctor again for the rest."
            detail = f"Cannot write to {folder.path}: {error.strerror}. {advice}"
            unusable.append(Check(folder.name, False, detail))
    return folders, unusable


def _run_checks(trials: Trials, folders: list[Folder], timed: bool) -> list[Check]:
    speeds = _SPEEDS if timed else ()
    probed = trials.scratch / "probe.json"
    probe = {
        "_target_": "baton.doctor.probe.Probe",
        "report": str(probed),
        "folders": [*map(asdict, folders)],
        "wants_gpu": trials.config.trainer.accelerator != "cpu",
        "minutes": trials.config.trainer.rendezvous_minutes,
    }
    log.info("Short run 1: checking the machine, and training without a stop.")
    whole = trials.run("whole", probe=probe)
    if not probed.exists():
        return _without_a_run(whole.failure or "", folders, speeds)
    checks = [Check(**check) for check in json.loads(probed.read_bytes())]
    if whole.failure:
        failed = Check(RESUME, False, f"The short run failed. {whole.failure}")
        return [*checks, failed, *map(_unchecked, speeds)]
    log.info("Short run 2: stopping at step %d, and resuming.", verdicts.STOP_STEP)
    interrupt = {"_target_": "baton.doctor.probe.Interrupt", "step": verdicts.STOP_STEP}
    stopped = trials.run("stopped", interrupt=interrupt)
    checks.append(verdicts.exact_resume(whole, stopped, on_slurm=trials.settings is not None))
    return checks + _time(trials, whole) if timed else checks


def _time(trials: Trials, whole: verdicts.Outcome) -> list[Check]:
    log.info("Short run 3: with trainer.deterministic=false.")
    fast = trials.run("fast", {"deterministic": False})
    checks = [*map(verdicts.speed, _SPEEDS, (whole, fast))]
    config = trials.config
    # Document masks always take flex attention.
    if whole.was_on_gpu and config.model.has_stock_attention and not config.datamodule.masked_by:
        chosen = config.trainer.attention
        other = "flex" if chosen == "sdpa" else "sdpa"
        log.info("Short run 4: with trainer.attention=%s.", other)
        outcomes = {chosen: whole, other: trials.run(other, {"attention": other})}
        checks.append(verdicts.faster_attention(outcomes))
    return checks


def _without_a_run(failure: str, folders: list[Folder], speeds: Sequence[str]) -> list[Check]:
    """Give the failure to the check that it belongs to, and look at the folders from here."""
    culprit = next((name for words, name in _CULPRITS.items() if words in failure), None)
    seen_here = [check for folder in folders for check in check_folder(folder, Ranks(RankLayout()))]
    for check in seen_here:
        check.detail = f"From this machine alone. {check.detail}"
    checks = [*map(_unchecked, (GPUS, RANKS)), *seen_here, *map(_unchecked, (RESUME, *speeds))]
    if culprit is None:
        advice = "A run with these overrides would fail too: mend that, and run the doctor again."
        return [Check("short run", False, f"{failure.removesuffix('.')}. {advice}"), *checks]
    return [Check(culprit, False, failure) if c.check == culprit else c for c in checks]


def _unchecked(name: str) -> Check:
    return Check(name, False, "Not checked, because the short run failed.")


def report(checks: list[Check], argv: Sequence[str]) -> str:
    versions = [f"Baton {code_version()}", f"Python {platform.python_version()}"]
    versions += [f"{name} {metadata.version(name)}" for name in ("torch", "lightning")]
    with suppress(BatonError):
        versions.append(slurm.run("sbatch", "--version").strip())
    lines = [
        shlex.join(["baton", "doctor", *argv]),
        ", ".join([*versions, platform.platform()]),
        "",
    ]
    for check in checks:
        heading = f"{'ok' if check.ok else 'FAIL':<6}{check.check:<26}"
        lines.append(
            textwrap.fill(
                check.detail,
                100,
                initial_indent=heading,
                subsequent_indent=" " * len(heading),
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
    failed = sum(not check.ok for check in checks)
    return "\n".join([*lines, "", f"{len(checks) - failed} of {len(checks)} checks passed."])
