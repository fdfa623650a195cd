"""The run directory: where each thing lives."""

import io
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
from baton.runs import lock
from baton.runs.attempts import History
from baton.runs.checkpoints import saved_steps
from baton.storage.atomic import write_text

log = logging.getLogger(__name__)


class _NamesARun(Protocol):
    run_dir: str | None


@dataclass(frozen=True)
class Run:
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

    def has_curves(self) -> bool:
        return self.metrics.exists() or self.events.exists()

    def has_work(self) -> bool:
        """Whether there is anything to lose."""
        return self.metrics.exists() or self.has_checkpoint()

    def set_aside_orphaned_curves(self) -> None:
        """If the checkpoints were deleted, starting again must not erase the curves as well."""
        saved = [attempt.number for attempt in self.history.read() if attempt.saved_step]
        aside = self.path / f"before_restart_{max(saved, default=0)}"
        if saved and not aside.exists():
            log.warning("This run's checkpoints are gone. Its curves move to %s.", as_typed(aside))
            aside.mkdir()
            for path in (self.metrics, self.events):
                with suppress(FileNotFoundError):
                    path.rename(aside / path.name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make its folder, and hold its lock."""
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(lock.acquire(self.path))
            except OSError as error:
                raise InputError(f"Cannot write to run_dir={self}: {error.strerror}.") from None
            yield

    def discard_if_unused(self, has_inherited: bool = False) -> None:
        """A new run that wrong input ended before its first step would only be clutter."""
        with suppress(InputError, OSError), lock.acquire(self.path):
            has_trained = any(attempt.steps_done for attempt in self.history.read())
            if not (has_trained if has_inherited else self.has_work()):
                shutil.rmtree(self.path)

    def last_hardware(self) -> str | None:
        """What the run's latest steps were made on."""
        for attempt in reversed(self.history.read()):
            if attempt.hardware and attempt.saved_step > attempt.start_step:
                return attempt.hardware
        with suppress(OSError, IndexError):  # release 1 wrote it to the log alone
            text = self.log_file.read_text(encoding="utf-8", errors="replace")
            return str(re.findall(r" parameters \| (.*)", text)[-1])
        return None

    def val_loss(self) -> float | None:
        return next((attempt.val_loss for attempt in reversed(self.history.read())), None)

    def disk_bytes(self) -> int:
        """The sizes of its files. Links count for nothing."""
        total, folders = 0, [str(self.path)]
        for folder in folders:
            with suppress(OSError), os.scandir(folder) as entries:  # a live run deletes some
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        total += entry.stat().st_size
        return total

    def submitted_job(self) -> str | None:
        # Not through pathlib, which `baton status` would feel with a thousand runs.
        with suppress(OSError, ValueError), io.FileIO(f"{self.path}/job_id") as file:
            job = file.read().decode().strip()
            return job if re.fullmatch(r"[0-9]+(_[0-9]+)?", job) else None
        return None

    def origin(self) -> dict[str, Any] | None:
        """A branch's parent and step, which its config also holds, but is slow to read."""
        unreadable = OSError, ValueError, KeyError, TypeError
        with suppress(*unreadable), io.FileIO(f"{self.path}/branch.json") as file:
            stored = json.loads(file.read())
            return {"parent": str(stored["parent"]), "step": stored["step"]}
        return None

    def record_origin(self, parent: str, step: int) -> None:
        write_text(self.path / "branch.json", json.dumps({"parent": parent, "step": step}))

    def submitted_at(self) -> float:
        return (self.path / "job_id").stat().st_mtime

    def record_submission(self, job_id: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_text(self.path / "job_id", job_id)
        self.record_place()

    def record_place(self) -> None:
        """Note which folder the job has, so that a copy of the run does not pass for it."""
        (self.path / ".job_folder").write_bytes(bytes(self.path))

    def is_a_copy(self) -> bool:
        with suppress(OSError, ValueError):
            place = Path(os.fsdecode((self.path / ".job_folder").read_bytes()))
            return (place / ".job_folder").exists() and not place.samefile(self.path)
        return False


def as_typed(path: Path) -> str:
    """The path as a user would type it."""
    here = os.getcwd()  # noqa: PTH109
    return shlex.quote("." if str(path) == here else str(path).removeprefix(f"{here}/"))


def find_runs(root: Path) -> list[Run]:
    """The runs at or under `root`, those that are only queued included."""
    if os.path.isdir(f"{root}/attempts") or (root / "job_id").is_file():  # noqa: PTH112
        return [Run(root)]
    if (root / "baton" / "VERSION").is_file():  # a submission's copy of the code
        return []
    try:
        names = [entry.name for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    return [run for name in sorted(names) if name[0] != "." for run in find_runs(root / name)]
