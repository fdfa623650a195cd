"""One checkpoint on disk: its layout, its manifest, and whether it is whole. No torch.

step_<N>/
  state.ckpt                   what Lightning dumps, on rank 0
  rank_<R>.ckpt                what each other rank dumps, but for the replicated weights
  model/, optimizer/, other/   torch.distributed.checkpoint shards, which those files refer to
  progress.json                the counters
  manifest.json                the format version, and each other file's size and checksum

A language model's also has `config.yaml`, `tokenizer/` and the pinned corpus, `data.json`.
A fine-tune's has `base.json`, the settings of the model that it started from.
"""

import json
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from baton.errors import BatonError, InputError
from baton.runs.checkers import ALONE, Checkers, divide

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST, STATE = "manifest.json", "state.ckpt"
PROGRESS = "baton_progress"
_FOR_TRAINING = ("optimizer/", "other/", "rank_")
_TENSOR_FILES = (".distcp", ".metadata", ".ckpt")


@dataclass
class Progress:
    """Where a run stands. A step is a batch, or the batches whose gradients are accumulated."""

    step: int = 0
    global_step: int | None = None  # Lightning's, which counts each optimizer's steps
    epoch: int = 0  # that of the last step
    ends_epoch: bool = False
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    stopped_early: bool = False
    # This step's metrics, kept until its validation is done and both are logged.
    pending_metrics: dict[str, Any] | None = None
    event_sizes: dict[str, int] | None = None  # how long TensorBoard's files were
    # What `on_save_checkpoint` left in `checkpoint[PROGRESS]`, to be read without torch.
    more: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, text: bytes) -> "Progress":
        stored = dict(json.loads(text))
        stored["pending_metrics"] = stored.pop("open_row", None)
        known = {key.name: stored.pop(key.name) for key in fields(cls) if key.name in stored}
        return cls(**known, more=stored)

    def to_json(self) -> str:
        values = asdict(self)
        values["open_row"] = values.pop("pending_metrics")
        return json.dumps(values.pop("more") | values, indent=1)

    @property
    def epochs_done(self) -> int:
        return self.epoch + self.ends_epoch

    @property
    def logged_step(self) -> int:
        """The last step whose metrics are complete."""
        return self.step - (self.pending_metrics is not None)

    def at_end(self, max_steps: int | None, max_epochs: int | None) -> bool:
        """None and -1 set no limit."""
        steps = self.step if self.global_step is None else self.global_step
        counts = (steps, max_steps), (self.epochs_done, max_epochs)
        return self.stopped_early or any(
            limit is not None and 0 <= limit <= count for count, limit in counts
        )

    def finished(self, max_steps: int | None, max_epochs: int | None) -> bool:
        return self.at_end(max_steps, max_epochs) and self.pending_metrics is None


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

    @property
    def base_file(self) -> Path:
        return self.path / "base.json"

    @property
    def entry(self) -> Path:
        """What to give `load_from_checkpoint`: the one file, unless the weights are in shards."""
        return self.path if self.weights_dir.exists() else self.path / STATE

    def progress(self) -> Progress:
        return Progress.from_json((self.path / "progress.json").read_bytes())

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

    def verify(self, checkers: Checkers = ALONE, *, weights_only: bool = False) -> str | None:
        """What is wrong with this checkpoint, or None if it is whole."""
        entries = checkers.on_rank_zero(self._listed)
        if isinstance(entries, str):
            return entries
        if weights_only:
            entries = {k: v for k, v in entries.items() if not k.startswith(_FOR_TRAINING)}

        def damage(name: str) -> str | None:
            is_read = checkers.read_tensors or not name.endswith(_TENSOR_FILES)
            return self._file_damage(name, entries[name], is_read)

        def check_share() -> tuple[str, str] | None:
            takers = divide({k: entry["size"] for k, entry in entries.items()}, checkers.count)
            names = [name for name in entries if takers[name] == checkers.rank]
            with ThreadPoolExecutor(8) as pool:
                found = zip(names, pool.map(damage, names), strict=True)
                return next(((name, problem) for name, problem in found if problem), None)

        findings: list[tuple[str, str] | None] = checkers.on_each(check_share)
        for rank, found in enumerate(findings):
            if not found:
                continue
            name, problem = found
            # One node's bad view must neither be loaded nor set a whole checkpoint aside.
            if rank and not checkers.on_rank_zero(partial(damage, name)):
                raise BatonError(
                    f"In {self.path}, rank {rank} finds that {problem}, and rank 0 finds it whole. "
                    "Check that their nodes see the same filesystem, and start the run again."
                )
            return problem
        return None

    def _listed(self) -> dict[str, dict[str, Any]] | str:
        """The manifest's entries, or what is wrong with it."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, entries = manifest["format_version"], dict(manifest.get("files", {}))
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has checkpoint format {version}, and this Baton reads up to "
                    f"format {FORMAT_VERSION}. Upgrade Baton to open it."
                )
            has_sizes = all(type(entry["size"]) is int for entry in entries.values())
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        is_sound = version >= 1 and has_sizes and "progress.json" in entries
        return entries if is_sound else f"{MANIFEST} is damaged"

    def _file_damage(self, name: str, entry: dict[str, Any], is_read: bool) -> str | None:
        file = self.path / name
        if not file.is_file():
            return f"{name} is missing"
        is_same_size = file.stat().st_size == entry["size"]
        if not is_same_size or (is_read and self.measure([file]) != {name: entry}):
            return f"{name} differs from the manifest in size or checksum"
        return None


def saved_steps(folder: Path) -> dict[int, Checkpoint]:
    """The `step_<N>` checkpoints in `folder`, newest first."""
    numbers = (path.name.removeprefix("step_") for path in folder.glob("step_*"))
    steps = sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)
    return {step: Checkpoint(folder / f"step_{step}") for step in steps}


def newest_whole(
    folder: Path, checkers: Checkers = ALONE, *, weights_only: bool = False
) -> tuple[Checkpoint | None, list[str]]:
    """What `latest` points to, or else the highest whole step, and what was passed over."""
    candidates, passed_over = checkers.on_rank_zero(lambda: _candidates(folder))
    for candidate in candidates:
        if not (damage := candidate.verify(checkers, weights_only=weights_only)):
            return candidate, passed_over
        passed_over.append(f"{candidate.path.name}: {damage}")
    if passed_over:
        raise InputError(
            f"No checkpoint in {folder} is whole ({'; '.join(passed_over)}). "
            "Restore one from a backup, or move that folder away to start again from step 0."
        )
    return None, []


def _candidates(folder: Path) -> tuple[list[Checkpoint], list[str]]:
    """In the order in which they are tried, and what is wrong with `latest`."""
    candidates = list(saved_steps(folder).values())
    latest = Checkpoint(folder / (folder / "latest").resolve().name)
    if latest in candidates:
        return sorted(candidates, key=lambda candidate: candidate != latest), []
    if candidates:
        return candidates, ["latest: the link is missing or leads nowhere"]
    return [], [f"latest: {latest.path.name} is gone"] if (folder / "latest").is_symlink() else []


def find_checkpoint(path: Path, checkers: Checkers = ALONE) -> Checkpoint | None:
    """The weights that a run directory, checkpoint or link stands for; None for anything else."""

    def named() -> Checkpoint | None:
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which is gone.")
        is_one = (path / "progress.json").exists() or (path / "model" / ".metadata").exists()
        return Checkpoint(path.resolve()) if is_one else None

    if checkpoint := checkers.on_rank_zero(named):
        if damage := checkpoint.verify(checkers, weights_only=True):
            raise InputError(f"{path} is damaged: {damage}.")
        return checkpoint
    folder = path if path.name == "checkpoints" else path / "checkpoints"
    found, passed_over = newest_whole(folder, checkers, weights_only=True)
    for problem in passed_over if checkers.rank == 0 else ():
        log.warning("Passed over %s.", problem)
    if found is None and checkers.on_rank_zero((path / "attempts").is_dir):
        raise InputError(f"The run {path} has no checkpoint yet.")
    return found


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while chunk := stream.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()
