"""One checkpoint on disk: its layout, its manifest, and whether it is whole. No torch.

step_<N>/
  model/, optimizer/   torch.distributed.checkpoint shards
  callbacks.pt         the state of Lightning callbacks
  progress.json        counters and the data position
  data.json            the pinned corpus
  config.yaml, tokenizer/
  manifest.json        the format version, and each other file's size and checksum
"""

import json
import logging
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from baton.config.parse import read_config
from baton.config.schema import Config, TrainerConfig
from baton.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass
class Progress:
    """Where a run stands after `step` optimizer steps."""

    step: int = 0
    tokens: int = 0
    epoch: int = 0
    ends_epoch: bool = False
    position: dict[str, Any] | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    skipped_in_a_row: int = 0
    stopped_early: bool = False
    # This step's metrics, kept until its validation is done and both are logged.
    open_row: dict[str, Any] | None = None

    @property
    def epochs_done(self) -> int:
        return self.epoch + self.ends_epoch

    @property
    def logged_step(self) -> int:
        """The last step whose metrics are complete."""
        return self.step - (self.open_row is not None)

    def at_end(self, trainer: TrainerConfig) -> bool:
        return (
            self.stopped_early
            or self.step >= (trainer.max_steps or math.inf)
            or self.epochs_done >= (trainer.max_epochs or math.inf)
        )

    def finished(self, trainer: TrainerConfig) -> bool:
        return self.at_end(trainer) and self.open_row is None


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def weights_dir(self) -> Path:
        return self.path / "model"

    @property
    def optimizer_dir(self) -> Path:
        return self.path / "optimizer"

    @property
    def tokenizer_dir(self) -> Path:
        return self.path / "tokenizer"

    def config(self) -> Config:
        return read_config(self.path / "config.yaml")

    def progress(self) -> Progress:
        return Progress(**json.loads((self.path / "progress.json").read_bytes()))

    def pin(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "data.json").read_bytes()))

    def measure(self, files: Iterable[Path]) -> dict[str, dict[str, Any]]:
        """The manifest's entries for these files."""
        return {
            file.relative_to(self.path).as_posix(): {
                "size": file.stat().st_size,
                "xxh3_128": _checksum(file),
            }
            for file in files
        }

    def write_manifest(self, entries: dict[str, dict[str, Any]]) -> None:
        manifest = {"format_version": FORMAT_VERSION, "files": dict(sorted(entries.items()))}
        (self.path / MANIFEST).write_text(json.dumps(manifest, indent=1))

    def verify(self, *, weights_only: bool = False) -> str | None:
        """What is wrong with this checkpoint, or None if it is whole."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, entries = manifest["format_version"], dict(manifest.get("files", {}))
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has checkpoint format {version}, and this Baton reads up to "
                    f"format {FORMAT_VERSION}. Upgrade Baton to open it."
                )
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        if version < 1 or "progress.json" not in entries:
            return f"{MANIFEST} is damaged"
        if weights_only:
            entries = {k: v for k, v in entries.items() if not k.startswith("optimizer/")}
        with ThreadPoolExecutor(8) as pool:
            return next(filter(None, pool.map(self._file_damage, entries, entries.values())), None)

    def _file_damage(self, name: str, entry: Any) -> str | None:
        file = self.path / name
        if not file.is_file():
            return f"{name} is missing"
        if self.measure([file]) != {name: entry}:
            return f"{name} differs from the manifest in size or checksum"
        return None


def saved_steps(folder: Path) -> dict[int, Checkpoint]:
    """The `step_<N>` checkpoints in `folder`, newest first."""
    numbers = (path.name.removeprefix("step_") for path in folder.glob("step_*"))
    steps = sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)
    return {step: Checkpoint(folder / f"step_{step}") for step in steps}


def newest_whole(
    folder: Path, *, weights_only: bool = False
) -> tuple[Checkpoint | None, list[str]]:
    """What `latest` points to, or else the highest whole step, and what was passed over."""
    candidates = list(saved_steps(folder).values())
    latest = Checkpoint(folder / (folder / "latest").resolve().name)
    passed_over = []
    if latest in candidates:
        candidates.sort(key=lambda candidate: candidate != latest)
    elif candidates:
        passed_over.append("latest: the link is missing or leads nowhere")
    elif (folder / "latest").is_symlink():
        passed_over.append(f"latest: {latest.path.name} is gone")
    for candidate in candidates:
        if not (damage := candidate.verify(weights_only=weights_only)):
            return candidate, passed_over
        passed_over.append(f"{candidate.path.name}: {damage}")
    if passed_over:
        raise InputError(
            f"No checkpoint in {folder} is whole ({'; '.join(passed_over)}). "
            "Restore one from a backup, or move that folder away to start again from step 0."
        )
    return None, []


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The weights that a run directory, checkpoint or link stands for; None for anything else."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is gone.")
    if (path / "progress.json").exists() or (path / "model" / ".metadata").exists():
        checkpoint = Checkpoint(path.resolve())
        if damage := checkpoint.verify(weights_only=True):
            raise InputError(f"{path} is damaged: {damage}.")
        return checkpoint
    folder = path if path.name == "checkpoints" else path / "checkpoints"
    found, passed_over = newest_whole(folder, weights_only=True)
    for problem in passed_over:
        log.warning("Passed over %s.", problem)
    if found is None and (path / "attempts").is_dir():
        raise InputError(f"The run {path} has no checkpoint yet.")
    return found


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while chunk := stream.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()
