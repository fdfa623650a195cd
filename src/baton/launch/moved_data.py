"""Finding a command's run when its data lies elsewhere each time, as in a job's scratch folder."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.cancellation import CancelScope
from baton.config import identity
from baton.config.parse import read_config
from baton.config.schema import Config
from baton.data.corpus.manifest import is_same_corpus
from baton.data.tokenizer import load_tokenizer
from baton.engine import signals
from baton.errors import InputError
from baton.runs import stored_config
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run


def run_on_same_data(config: Config) -> Run | None:
    """The furthest run beside `config`'s, if that is new, which differs only in where files lie."""
    own = Run.of(config)
    if not identity.movable_paths(config) or own.has_work():
        return None
    settings, found = _settings(config), {}
    for path in sorted(own.path.parent.glob(f"*/{stored_config.FILE}")):
        with suppress(InputError, OSError, ValueError):  # another run's damage is not this one's
            stored, theirs = _read(path, path.stat().st_mtime_ns)
            run = Run(path.parent)
            is_like = theirs == settings and _is_named_like(own, run, stored)
            if is_like and _has_same_files(run, stored, config):
                found[run] = max(saved_steps(run.checkpoints))
    return max(found, key=found.__getitem__, default=None)


@functools.cache  # each member of a sweep looks at all the runs
def _read(path: Path, modified: int) -> tuple[Config, dict[str, Any]]:
    return (stored := read_config(path)), _settings(stored)


def _settings(config: Config) -> dict[str, Any]:
    values = identity.result_values(config) | dict.fromkeys(identity.movable_paths(config), "local")
    for name in ("model.vocab_size", "datamodule.order"):  # which a run fills in when it starts
        values.pop(name, None)
    return {name: value for name, value in values.items() if value is not None}


def _is_named_like(own: Run, run: Run, stored: Config) -> bool:
    """Not a run that the user named, or renamed or copied in order to begin afresh."""
    first_keys = {each.path.name.partition("-")[0] for each in (own, run)}
    return len(first_keys) == 1 and Run.of(stored).path.name == run.path.name


def _has_same_files(run: Run, stored: Config, config: Config) -> bool:
    checkpoints = saved_steps(run.checkpoints).values()
    if not checkpoints or identity.changes_to_run(stored, config):
        return False
    if identity.movable_paths(stored) == identity.movable_paths(config):
        return True  # it has moved here already
    for checkpoint in checkpoints:
        with suppress(OSError, ValueError, KeyError):  # a damaged one
            pin, data = checkpoint.pin(), config.datamodule
            if "datamodule.tokenizer" in identity.movable_paths(config):
                began_with = load_tokenizer(str(checkpoint.tokenizer_dir))
                if load_tokenizer(data.tokenizer).fingerprint != began_with.fingerprint:
                    return False
            with CancelScope(_exit_at_signal):
                return bool(data.node) or is_same_corpus(data, pin)
    return False


def _exit_at_signal() -> None:
    if signals.received():
        raise SystemExit(128 + signals.received())
