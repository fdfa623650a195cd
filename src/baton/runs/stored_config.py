"""The config that a run keeps, and whether another config may continue the run."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.branches.offers import offer_for
from baton.config import identity
from baton.config.parse import DamagedConfig, read_config, to_yaml
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs.checkpoints import Checkpoint, saved_steps
from baton.runs.directory import Run
from baton.storage.atomic import keep_damaged, write_text

log = logging.getLogger(__name__)

FILE, _LAUNCHER_FILE = "config.yaml", "launcher.json"
AS_SUBMITTED = "hydra/launcher=as_submitted"


def config_of(checkpoint: Checkpoint) -> Config:
    if not (checkpoint.path / FILE).exists():
        raise InputError(
            f"{checkpoint.path} was saved by a script's own Trainer, and holds no language model "
            f"of Baton's. Load it with your module's load_from_checkpoint({checkpoint.entry})."
        )
    return read_config(checkpoint.path / FILE)


def stored_config(run: Run) -> Config | None:
    """The run's own file, or if that is gone or damaged, the newest checkpoint's copy."""
    if own := _own_config(run):
        return own
    for copy in _copies(run):
        with suppress(DamagedConfig):
            return read_config(copy)
    return None


def config_of_run(run: Run) -> Config:
    """The stored one, or an error that says what `run` is instead."""
    if config := stored_config(run):
        return config
    if is_damaged(run):
        raise InputError(
            f"{run}/config.yaml is damaged, and no checkpoint has a copy. Run the command that "
            "began the run again."
        )
    if run.has_checkpoint():
        raise InputError(f"{run} was made by a script's own Trainer: run that script again.")
    if job := run.submitted_job():
        raise InputError(f"Job {job} never began {run}. Run the command that submitted it again.")
    raise InputError(f"{run} is not a run: it has no config.yaml. `baton status` lists runs.")


def _own_config(run: Run) -> Config | None:
    if not (path := run.path / FILE).exists():
        return None
    try:
        config, text = read_config(path), path.read_bytes()
    except DamagedConfig:
        if run.has_checkpoint() or run.history.folder.exists() or run.submitted_job():
            return None
        raise  # the folder is no run, and the file is the user's
    with suppress(OSError, IndexError):
        whole = _copies(run)[0].read_bytes()
        if whole.startswith(text) and whole[len(text) :].strip():  # it is cut short
            return None
    return config


def _copies(run: Run) -> list[Path]:
    paths = (saved.path / FILE for saved in saved_steps(run.checkpoints).values())
    return [path for path in paths if path.exists()]


def is_damaged(run: Run) -> bool:
    return (run.path / FILE).exists() and not _own_config(run)


def store_config(config: Config, text: str | None = None) -> None:
    """`text` is its YAML, if that is at hand."""
    run = Run.of(config)
    if is_damaged(run):
        copy = keep_damaged(run.path / FILE)
        log.warning("%s/%s was damaged, and is written anew. The old one is %s.", run, FILE, copy)
    write_text(run.path / FILE, text or to_yaml(config))


def store_launcher(run: Run, settings: dict[str, Any]) -> None:
    """What the job asked SLURM for, so that `baton resume` can ask for the same."""
    anew = ("_target_", "submitit_folder")
    kept = {key: value for key, value in settings.items() if key not in anew}
    write_text(run.path / _LAUNCHER_FILE, json.dumps(kept, indent=1))


def stored_launcher(run: Run) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run.path / _LAUNCHER_FILE).read_bytes()))
    return None


def resume_command(config: Config, *overrides: str) -> str:
    """As advice. A run that was submitted, or spans nodes, cannot go on where the user types."""
    run, spans_nodes = Run.of(config), (config.trainer.num_nodes or 1) > 1
    if (run.submitted_job() or spans_nodes) and shutil.which("sbatch"):
        overrides += (
            "-m",
            AS_SUBMITTED if stored_launcher(run) else "hydra/launcher=submitit_slurm",
        )
    elif spans_nodes:
        overrides += ("trainer.num_nodes=1",)
    return " ".join(["baton resume", str(run), *overrides])


def check_run(config: Config) -> identity.Changes:
    """Refuse a config that would make its run another. Returns how it lengthens the run."""
    run, data = Run.of(config), config.datamodule
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"run_dir={run} is a file.")
    for prefix, corpus in data.corpora().items():
        if corpus.source == "files" and corpus.path and _reads_as_text(Path(corpus.path), run.path):
            raise InputError(
                f"The run {run} would lie inside {prefix}.path={corpus.path}, and its logs would "
                "be read as text. Start Baton elsewhere, or give a log_dir= or run_dir= outside it."
            )
    stored = stored_config(run)
    if stored is None and (run.has_checkpoint() or (run.has_curves() and not is_damaged(run))):
        raise InputError(f"run_dir={run} holds metrics or checkpoints that are not this command's.")
    if stored is None or not run.has_work():
        return {}
    changed = identity.changes_to_run(stored, config)
    if not identity.only_lengthens(changed):
        resume = resume_command(replace(stored, run_dir=config.run_dir))
        raise InputError(
            f"{run} holds a run with other settings ({identity.describe(changed)}).\n"
            f"  To continue it as it was:    {resume}\n"
            "  To start a new run:          give another run_dir=\n"
            f"{offer_for(run, stored, config)}".rstrip()
        )
    return changed


def mention_shorter_twins(config: Config) -> None:
    """A user who raised `max_steps` may have meant to extend a run, not to begin one."""
    run = Run.of(config)
    for path in sorted(run.path.parent.glob(f"*/{FILE}")):
        twin = Run(path.parent)
        if not twin.has_work():
            continue
        with suppress(InputError):
            changed = identity.changes(read_config(path), config)
            changed.pop("datamodule.order", None)
            if twin == run or not changed or not set(changed) <= set(identity.LENGTH_KEYS):
                continue
            log.info("This is a new run. It differs from %s only in length.", twin)
            if identity.only_lengthens(changed):
                overrides = identity.as_overrides(changed)
                command = resume_command(replace(config, run_dir=str(twin.path)), overrides)
                log.info("To extend that one instead: %s", command)


def _reads_as_text(corpus: Path, path: Path) -> bool:
    """Hidden folders are not part of a corpus."""
    inside = path.is_relative_to(corpus)
    return inside and not any(part.startswith(".") for part in path.relative_to(corpus).parts)
