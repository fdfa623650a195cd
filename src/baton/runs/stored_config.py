"""The config that a run keeps, and whether another config may continue the run."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config import identity
from baton.config.parse import DamagedConfig, read_config, to_yaml
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs.checkpoints import Checkpoint, saved_steps
from baton.runs.directory import Run
from baton.runs.migrations.configs import upgrade
from baton.storage.atomic import keep_damaged, write_text

log = logging.getLogger(__name__)

FILE = "config.yaml"
AS_SUBMITTED = "hydra/launcher=as_submitted"
_LAUNCHER_FILE = "launcher.json"


def config_of(checkpoint: Checkpoint) -> Config:
    """Return a checkpoint's own copy of the config."""
    if not (checkpoint.path / FILE).exists():
        raise InputError(
            f"{checkpoint.path} was saved by a script's own Trainer, and holds no language model "
            f"of Baton's. Load it with your module's load_from_checkpoint({checkpoint.entry})."
        )
    return upgrade(read_config(checkpoint.path / FILE))


def stored_config(run: Run) -> Config | None:
    """Return the run's config. If its file is gone or damaged, a checkpoint's copy is used."""
    own = _read_own_file(run)
    if own:
        return upgrade(own, has_trained=run.has_work())
    for copy in _copies_in_checkpoints(run):
        with suppress(DamagedConfig):
            return upgrade(read_config(copy))
    return None


def config_of_run(run: Run) -> Config:
    """Return the run's config, or raise an `InputError` that says what the folder is instead."""
    config = stored_config(run)
    if config:
        return config
    if _is_damaged(run):
        raise InputError(
            f"{run}/config.yaml is damaged, and no checkpoint has a copy. Run the command that "
            "began the run again."
        )
    if run.has_checkpoint():
        raise InputError(f"{run} was made by a script's own Trainer: run that script again.")
    job = run.submitted_job()
    if job:
        raise InputError(f"Job {job} never began {run}. Run the command that submitted it again.")
    raise InputError(f"{run} is not a run: it has no config.yaml. `baton status` lists runs.")


def _read_own_file(run: Run) -> Config | None:
    """Return None if the run's `config.yaml` is missing or damaged."""
    path = run.path / FILE
    if not path.exists():
        return None
    try:
        config = read_config(path)
    except DamagedConfig:
        if run.has_checkpoint() or run.history.folder.exists() or run.submitted_job():
            return None
        raise  # the folder is no run, so the file is the user's own
    # YAML that is cut short may still parse. It is then the beginning of a checkpoint's copy.
    with suppress(OSError, IndexError):
        text = path.read_bytes()
        newest_copy = _copies_in_checkpoints(run)[0].read_bytes()
        if newest_copy.startswith(text) and newest_copy[len(text) :].strip():
            return None
    return config


def _copies_in_checkpoints(run: Run) -> list[Path]:
    paths = (checkpoint.path / FILE for checkpoint in saved_steps(run.checkpoints).values())
    return [path for path in paths if path.exists()]


def _is_damaged(run: Run) -> bool:
    return (run.path / FILE).exists() and not _read_own_file(run)


def store_config(config: Config, text: str | None = None) -> None:
    """Write `config` into its run's folder. `text` is its YAML, if the caller has that at hand."""
    run = Run.of(config)
    if _is_damaged(run):
        copy = keep_damaged(run.path / FILE)
        log.warning("%s/%s was damaged, and is written anew. The old one is %s.", run, FILE, copy)
    write_text(run.path / FILE, text or to_yaml(config))


def store_launcher(run: Run, settings: dict[str, Any]) -> None:
    """Keep what the job asked SLURM for, so that `baton resume` can ask for the same."""
    set_at_each_submission = ("_target_", "submitit_folder")
    kept = {key: value for key, value in settings.items() if key not in set_at_each_submission}
    write_text(run.path / _LAUNCHER_FILE, json.dumps(kept, indent=1))


def stored_launcher(run: Run) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run.path / _LAUNCHER_FILE).read_bytes()))
    return None


def resume_command(config: Config, *overrides: str) -> str:
    """Return the `baton resume` command that continues the run of `config`."""
    run = Run.of(config)
    words = ["baton resume", str(run), *overrides]
    spans_nodes = (config.trainer.num_nodes or 1) > 1
    # A run that was submitted, or that spans nodes, cannot go on where the user types.
    if (run.submitted_job() or spans_nodes) and shutil.which("sbatch"):
        words += ["-m", AS_SUBMITTED if stored_launcher(run) else "hydra/launcher=submitit_slurm"]
    elif spans_nodes:
        words.append("trainer.num_nodes=1")
    return " ".join(words)


def check_run(config: Config) -> identity.Changes:
    """Raise an `InputError` if `config` may not use its `run_dir`.

    Returns the keys by which it makes the stored run longer, which is the one change allowed.
    """
    run = Run.of(config)
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"run_dir={run} is a file.")
    _refuse_run_inside_corpus(run, config)
    stored = stored_config(run)
    has_curves = run.metrics.exists() or run.events.exists()
    if stored is None and (run.has_checkpoint() or (has_curves and not _is_damaged(run))):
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
            f"  To change its rate or data:  baton branch {run} branch.step=N KEY=VALUE"
        )
    return changed


def _refuse_run_inside_corpus(run: Run, config: Config) -> None:
    for prefix, corpus in config.datamodule.corpora().items():
        if corpus.source != "files" or not corpus.path or not run.path.is_relative_to(corpus.path):
            continue
        # Hidden folders are not part of a corpus.
        if not any(part.startswith(".") for part in run.path.relative_to(corpus.path).parts):
            raise InputError(
                f"The run {run} would lie inside {prefix}.path={corpus.path}, and its logs would "
                "be read as text. Start Baton elsewhere, or give a log_dir= or run_dir= outside it."
            )
