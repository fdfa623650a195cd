"""The run directory: where each thing lives, and whether a config may continue the run."""

import json
import logging
import platform
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import baton
from baton.config import identity
from baton.config.parse import read_config, to_yaml
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs import lock
from baton.runs.atomic import write_text
from baton.runs.attempts import History
from baton.runs.checkpoints import saved_steps

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "lightning", "hydra-core", "submitit", "tokenizers", "datasets")


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def of(cls, config: Config) -> "Run":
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
    def _curves(self) -> list[Path]:
        return [self.metrics, self.path / "tensorboard"]

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def history(self) -> History:
        return History(self.path)

    def has_checkpoint(self) -> bool:
        return bool(saved_steps(self.checkpoints))

    def stored_config(self) -> Config | None:
        copies = [saved.path / "config.yaml" for saved in saved_steps(self.checkpoints).values()]
        found = [path for path in (self.path / "config.yaml", *copies) if path.exists()]
        return read_config(found[0]) if found else None

    def check(self, config: Config) -> identity.Changes:
        """Refuse a config that would make this another run. Returns how it lengthens the run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir={self} is a file.")
        data = config.datamodule
        if data.source == "files" and data.path and _reads_as_text(Path(data.path), self.path):
            raise InputError(
                f"The run {self} would lie inside datamodule.path={data.path}, and its logs would "
                "be read as text. Start Baton from another folder, or give a run_dir= outside it."
            )
        stored = self.stored_config()
        if stored is None and any(path.exists() for path in self._curves):
            raise InputError(f"run_dir={self} holds metrics that are not a Baton run's.")
        if stored is None or not (self.metrics.exists() or self.has_checkpoint()):
            return {}  # there is no work to lose
        changed = identity.changes_to_run(stored, config)
        if not identity.only_lengthens(changed):
            raise InputError(
                f"{self} holds a run with other settings ({identity.describe(changed)}).\n"
                f"  To continue it as it was:    baton resume {self}\n"
                "  To start a new run:          give another run_dir=\n"
                f"  To start from its weights:   give another run_dir= and init_from={self}"
            )
        return changed

    def mention_shorter_twins(self, config: Config) -> None:
        """A user who raised `max_steps` may have meant to extend a run, not to begin one."""
        for path in sorted(self.path.parent.glob("*/config.yaml")):
            twin = Run(path.parent)
            with suppress(InputError):
                changed = identity.changes(read_config(path), config)
                if twin == self or not changed or not set(changed) <= set(identity.LENGTH_KEYS):
                    continue
                log.info("This is a new run. It differs from %s only in length.", twin)
                if identity.only_lengthens(changed):
                    overrides = identity.as_overrides(changed)
                    log.info("To extend that one instead: baton resume %s %s", twin, overrides)

    def set_aside_orphaned_curves(self) -> None:
        """If the checkpoints were deleted, starting again must not erase the curves as well."""
        saved = [attempt.number for attempt in self.history.read() if attempt.saved_step]
        aside = self.path / f"before_restart_{max(saved, default=0)}"
        if saved and not aside.exists():
            log.warning("This run's checkpoints are gone. Its curves move to %s.", as_typed(aside))
            aside.mkdir()
            for path in self._curves:
                with suppress(FileNotFoundError):
                    path.rename(aside / path.name)

    def discard_if_unused(self) -> None:
        """A new run that wrong input ended before its first step would only clutter `logs/`."""
        with suppress(InputError, OSError), lock.acquire(self.path):
            if not (self.metrics.exists() or self.has_checkpoint()):
                shutil.rmtree(self.path)

    def store(self, config: Config) -> None:
        write_text(self.path / "config.yaml", to_yaml(config))
        versions = {"baton": code_version(), "python": platform.python_version()}
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):  # local files need no `datasets`
                versions[name] = metadata.version(name)
        path = self.path / "versions.json"
        with suppress(OSError, ValueError):
            if (before := json.loads(path.read_bytes())["torch"]) != versions["torch"]:
                log.warning("torch was %s at the last attempt, so rounding may differ.", before)
        write_text(path, json.dumps(versions, indent=1))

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

    def submitted_job(self) -> str | None:
        with suppress(OSError):
            return (self.path / "job_id").read_text()
        return None

    def submitted_at(self) -> float:
        return (self.path / "job_id").stat().st_mtime

    def record_submission(self, job_id: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_text(self.path / "job_id", job_id)


def _reads_as_text(corpus: Path, path: Path) -> bool:
    """Hidden folders are not part of a corpus."""
    inside = path.is_relative_to(corpus)
    return inside and not any(part.startswith(".") for part in path.relative_to(corpus).parts)


def as_typed(path: Path) -> str:
    """The path as a user would type it."""
    inside = path.is_relative_to(Path.cwd())
    return shlex.quote(str(path.relative_to(Path.cwd()) if inside else path))


def find_runs(root: Path) -> list[Run]:
    """The runs at or under `root`, those that are only queued included."""
    if (root / "attempts").is_dir() or (root / "job_id").is_file():
        return [Run(root)]
    if (root / "baton" / "VERSION").is_file():  # a submission's copy of the code
        return []
    try:
        folders = [path for path in root.iterdir() if path.is_dir() and not path.is_symlink()]
    except OSError:
        return []
    visible = (path for path in sorted(folders) if not path.name.startswith("."))
    return [run for folder in visible for run in find_runs(folder)]


def code_version() -> str:
    """Baton's version, with the commit when it runs from a checkout or a snapshot of one."""
    package = Path(baton.__file__).parent
    with suppress(OSError):
        return (package / "VERSION").read_text()
    if (package.parents[1] / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(package), "describe", "--always", "--dirty"]
            described = subprocess.run(command, capture_output=True, text=True, check=True)
            return f"{baton.__version__}+{described.stdout.strip()}"
    return baton.__version__
