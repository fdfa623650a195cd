"""Writing a checkpoint: copied aside, written by all ranks, synced, and only then renamed."""

import copy
import io
import json
import logging
import pickle
import shutil
import threading
from collections import ChainMap
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.data.tokenizer import Tokenizer
from baton.errors import BatonError
from baton.resilience.ranks import Ranks
from baton.runs import checkpoint_store
from baton.runs.atomic import sync
from baton.runs.checkpoints import MANIFEST, Checkpoint, Progress
from baton.runs.tensors import save_tensors
from baton.training.sharding import local

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]


class CheckpointWriter:
    """Writes one checkpoint at a time. All ranks call it together, and all fail together."""

    def __init__(
        self, ranks: Ranks, config: Config, tokenizer: Tokenizer, pin: dict[str, Any]
    ) -> None:
        self._ranks = ranks.for_another_thread()
        self._tokenizer = tokenizer
        self._texts = {"config.yaml": to_yaml(config), "data.json": json.dumps(pin)}
        self._copies: dict[str, Tensors] = {}
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def failed(self) -> bool:
        return self._error is not None

    def save(
        self,
        path: Path,
        parts: dict[str, Tensors],
        progress: Progress,
        callbacks: dict[str, Any],
        *,
        background: bool = False,
        then: Callable[[Checkpoint], None] = lambda checkpoint: None,
    ) -> None:
        """Each of `parts` gets a folder. Rank 0 calls `then` once the checkpoint is in place."""
        self.wait()
        texts = self._texts | {"progress.json": json.dumps(asdict(progress), indent=1)}
        # The writer would copy a GPU's tensors to the host itself, beside the copies kept here.
        if background or any(tensor.is_cuda for tensor in parts["model"].values()):
            parts = self._copy_aside(parts)
        if not background:
            self._write(path, parts, texts, callbacks, then)
            return
        arguments = path, parts, texts, copy.deepcopy(callbacks), then
        self._thread = threading.Thread(target=self._write_catching, args=arguments, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Let a background save end, and raise its failure."""
        if self._thread:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error:
            raise error

    def _copy_aside(self, parts: dict[str, Tensors]) -> dict[str, Tensors]:
        """The copies' memory is kept, because fresh pages cost more than the copying."""
        for part, tensors in parts.items():
            copies = self._copies.setdefault(part, {})
            for name, tensor in tensors.items():
                if name in copies:
                    local(copies[name]).copy_(local(tensor))
                else:
                    copies[name] = tensor.detach().to("cpu", copy=True)
        return {part: self._copies[part] for part in parts}

    def _write_catching(self, *arguments: Any) -> None:
        try:
            self._write(*arguments)
        except Exception as error:
            self._error = error

    def _write(
        self,
        path: Path,
        parts: dict[str, Tensors],
        texts: dict[str, str],
        callbacks: dict[str, Any],
        then: Callable[[Checkpoint], None],
    ) -> None:
        ranks, staged = self._ranks, Checkpoint(checkpoint_store.staging_path(path))

        def begin() -> None:
            shutil.rmtree(staged.path, ignore_errors=True)
            staged.tokenizer_dir.mkdir(parents=True)
            self._tokenizer.save(staged.tokenizer_dir)
            for name, text in texts.items():
                (staged.path / name).write_text(text, encoding="utf-8")
            (staged.path / "callbacks.pt").write_bytes(_serialise(_loadable(callbacks)))

        def finish(shards: list[dict[str, Any]]) -> None:
            contents = list(staged.path.rglob("*"))
            small = [file for file in contents if file.is_file() and file.suffix != ".distcp"]
            staged.write_manifest(dict(ChainMap(staged.measure(small), *shards)))
            folders = [folder for folder in contents if folder.is_dir()]
            for written in (*small, staged.path / MANIFEST, *folders, staged.path):
                sync(written)
            checkpoint_store.commit(path)
            then(Checkpoint(path))

        try:
            ranks.on_each(lambda: _check_finite(parts))
            ranks.on_rank_zero(begin)
            for part, tensors in parts.items():
                save_tensors(staged.path / part, tensors, ranks.group)
            own_shards = f"*/__{ranks.layout.rank}_*.distcp"
            shards = ranks.on_each(lambda: staged.measure(staged.path.glob(own_shards)))
            ranks.on_rank_zero(lambda: finish(shards))
        except OSError as error:
            if ranks.is_first:
                shutil.rmtree(staged.path, ignore_errors=True)
            raise BatonError(
                f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are "
                "untouched. Make room or mend the folder, then run the same command to resume."
            ) from None


def _serialise(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def _loadable(callbacks: dict[str, Any]) -> dict[str, Any]:
    """Without the states that a resume would refuse to unpickle, and so stop at."""
    kept = {}
    for name, state in callbacks.items():
        try:
            torch.load(io.BytesIO(_serialise(state)), "cpu", weights_only=True)
            kept[name] = state
        except (pickle.PickleError, TypeError, AttributeError):
            log.warning(
                "The state of the callback %s is not saved, so it will start afresh on resume: "
                "it may hold only tensors, numbers, text, lists and dicts.",
                name,
            )
    return kept


def _check_finite(parts: dict[str, Tensors]) -> None:
    for tensors in parts.values():
        for name, tensor in tensors.items():
            values = local(tensor)
            if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
                raise BatonError(f"The run diverged: {name} is not finite, so it was not saved.")
