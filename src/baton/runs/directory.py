"""The run directory: where each of a run's files lives."""

import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from baton.errors import InputError
from baton.runs import lock, migrations
from baton.runs.attempts import History
from baton.runs.checkpoints import saved_steps
from baton.storage.atomic import write_text

log = logging.getLogger(__name__)


class _NamesARun(Protocol):
    run_dir: str | None


@dataclass(frozen=True)
class Run:
    """A run's directory, which need not exist yet. It prints as a user would type it."""

    path: Path

    @classmethod
    def of(cls, config: _NamesARun) -> "Run":
        assert config.run_dir, "the config has not been resolved"
        return cls(Path(config.run_dir))

    def __str__(self) -> str:
        return as_typed(self.path)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def events(self) -> Path:
        return self.path / "tensorboard"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def history(self) -> History:
        return History(self.path)

    def has_checkpoint(self) -> bool:
        return bool(saved_steps(self.checkpoints))

    def has_work(self) -> bool:
        """Return whether the run has logged or saved anything that could be lost."""
        return self.metrics.exists() or self.has_checkpoint()

    def set_aside_orphaned_curves(self) -> None:
        """Move away the curves of a run whose checkpoints were deleted, before it starts again."""
        that_saved = [attempt.number for attempt in self.history.read() if attempt.saved_step]
        if not that_saved:
            return
        aside = self.path / f"before_restart_{max(that_saved)}"
        if aside.exists():
            return
        log.warning("This run's checkpoints are gone. Its curves move to %s.", as_typed(aside))
        aside.mkdir()
        for path in (self.metrics, self.events):
            with suppress(FileNotFoundError):
                path.rename(aside / path.name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the run's folder, and hold its lock."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(lock.acquire(self.path))
            except OSError as error:
                raise InputError(f"Cannot write to run_dir={self}: {error.strerror}.") from None
            yield

    def discard_if_unused(self, has_inherited: bool = False) -> None:
        """Delete a new run that bad input ended before its first step.

        With `has_inherited` the run is a branch, whose curves and checkpoint may be its parent's.
        """
        with suppress(InputError, OSError), lock.acquire(self.path):
            if has_inherited:
                is_used = any(attempt.steps_done for attempt in self.history.read())
            else:
                is_used = self.has_work()
            if not is_used:
                shutil.rmtree(self.path)

    def last_hardware(self) -> str | None:
        """Return what the run's latest saved steps were trained on."""
        for attempt in reversed(self.history.read()):
            if attempt.hardware and attempt.saved_step > attempt.start_step:
                return attempt.hardware
        return migrations.hardware_in_log(self.log_file)

    def val_loss(self) -> float | None:
        attempts = self.history.read()
        return attempts[-1].val_loss if attempts else None

    def disk_bytes(self) -> int:
        """Return the total size of the run's files, without following links."""
        total = 0
        folders = [str(self.path)]
        while folders:
            # A live run may delete a checkpoint meanwhile.
            with suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        total += entry.stat().st_size
        return total

    def origin(self) -> dict[str, Any] | None:
        """Return a branch's `parent` and `step`. The config has them too, but is slow to parse."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((self.path / "branch.json").read_bytes())
            return {"parent": str(stored["parent"]), "step": stored["step"]}
        return None

    def record_origin(self, parent: str, step: int) -> None:
        write_text(self.path / "branch.json", json.dumps({"parent": parent, "step": step}))

    def submitted_job(self) -> str | None:
        """Return the id of the last job that was submitted for this run."""
        with suppress(OSError, ValueError):
            job = (self.path / "job_id").read_bytes().decode().strip()
            if re.fullmatch(r"[0-9]+(_[0-9]+)?", job):
                return job
        return None

    def submitted_at(self) -> float:
        return (self.path / "job_id").stat().st_mtime

    def record_submission(self, job_id: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_text(self.path / "job_id", job_id)
        self.record_place()

    def record_place(self) -> None:
        """Note which folder the job writes to, so that a copy of the run does not pass for it."""
        (self.path / ".job_folder").write_bytes(bytes(self.path))

    def is_a_copy(self) -> bool:
        """Return whether the job that this run's files name belongs to another folder."""
        with suppress(OSError, ValueError):
            original = Path(os.fsdecode((self.path / ".job_folder").read_bytes()))
            return (original / ".job_folder").exists() and not original.samefile(self.path)
        return False


def as_typed(path: Path) -> str:
    """Return `path` as a user would type it in a shell, from the working directory."""
    here = str(Path.cwd())
    if str(path) == here:
        return "."
    return shlex.quote(str(path).removeprefix(f"{here}/"))


def find_runs(root: Path) -> list[Run]:
    """Return the runs at or under `root`, including those that are only queued."""
    if os.path.isdir(root / "attempts") or os.path.isfile(root / "job_id"):  # noqa: PTH112, PTH113
        return [Run(root)]
    try:
        if (root / "baton" / "VERSION").is_file():  # a submission's copy of the code
            return []
        names = [entry.name for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    runs = []
    for name in sorted(names):
        if not name.startswith("."):
            runs += find_runs(root / name)
    return runs
