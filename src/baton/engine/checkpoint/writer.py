"""Writing a checkpoint: copied aside, written by all ranks, synced, and only then renamed."""

import copy
import logging
import pickle
import shutil
import threading
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from baton.engine.checkpoint import pickling, shards
from baton.engine.loaders.common import digest
from baton.engine.ranks import Ranks
from baton.errors import BatonError
from baton.runs import checkpoint_store
from baton.runs.checkpoints import MANIFEST, PROGRESS, STATE, Checkpoint, Progress
from baton.runs.tensors import local, save_tensors
from baton.storage.atomic import sync

log = logging.getLogger(__name__)

Then = Callable[[Checkpoint, Progress], None]
# The key of the names of what could not be pickled. A resume refuses a checkpoint that has it.
LEFT_OUT = "left_out"
_NOT_NEEDED = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters")


class CheckpointWriter:
    """Writes one checkpoint at a time. All ranks call it together, and all fail together."""

    def __init__(
        self,
        ranks: Ranks,
        module: nn.Module,
        sharded: bool,
        describe: Callable[[Path], None] | None,
    ) -> None:
        self.ranks = ranks.for_another_thread()
        self._module, self._sharded, self._describe = module, sharded, describe
        self._copies: shards.Parts = {}
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._warned: set[str] = set()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def rehearse(self, dump: dict[str, Any]) -> None:
        """Say now what a resume could not load."""
        self._serialise(shards.split(dump, self._module, self.ranks.layout.rank)[0])

    def save(
        self,
        path: Path,
        dump: dict[str, Any],
        progress: Progress,
        *,
        background: bool = False,
        then: Then = lambda checkpoint, progress: None,
    ) -> None:
        """Every rank calls `then` once the checkpoint is in place."""
        self.wait()
        progress = copy.deepcopy(progress)
        progress.more = dict(dump.get(PROGRESS, {}))
        if "current_model_state" in dump:  # as Lightning's WeightAveraging leaves it
            progress.more["averaged_weights"] = True
        names = [name for name, _ in self._module.named_parameters()]
        self._parameter_names = {*names, *(name.removeprefix("model.") for name in names)}
        parts: shards.Parts = {}
        is_replicated = not shards.is_sharded(self._module)
        drifted = self._drifted_ranks() if is_replicated else []
        in_shards = self._sharded or not is_replicated
        if in_shards:
            dump, parts = shards.split(dump, self._module, self.ranks.layout.rank)
            parts = shards.own_share(parts, self.ranks)
            if drifted:
                self._warn(f"Rank {drifted[0]}'s weights are not rank 0's, and one copy is saved.")
        elif self.ranks.layout.rank not in (0, *drifted):
            dump = {k: v for k, v in dump.items() if k not in ("state_dict", "optimizer_states")}
        if not in_shards:  # or else their copies are checked, while training goes on
            self.ranks.on_each(lambda: _check_finite(dict(self._module.named_parameters())))
        state = self._serialise(dump)
        # The writer would copy a GPU's tensors to the host itself, beside the copies kept here.
        if background or any(t.is_cuda for tensors in parts.values() for t in tensors.values()):
            parts = self._copy_aside(parts)
        arguments = path, state, parts, progress, then
        if background:
            self._thread = threading.Thread(
                target=self._write_catching, args=arguments, daemon=True
            )
            self._thread.start()
        else:
            self._write(*arguments)

    def wait(self) -> None:
        """Let a background save end, and raise its failure."""
        if self._thread:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error:
            raise error

    def _drifted_ranks(self) -> list[int]:
        """Replicas part when a weight is unfrozen after DDP began, or a hook changes it."""
        if self.ranks.layout.world_size == 1:
            return []
        sums = [weight.detach().sum().cpu() for weight in self._module.parameters()]
        digests = self.ranks.on_each(lambda: digest(sums))
        return [rank for rank, found in enumerate(digests) if found != digests[0]]

    def _serialise(self, dump: dict[str, Any]) -> bytes:
        if (state := _pickled(dump)) and not pickling.refused_classes(state):
            return state
        dump = dump | {"callbacks": dict(dump.get("callbacks", {})), LEFT_OUT: []}
        pieces = [(dump["callbacks"], key, f"the callback {key}") for key in dump["callbacks"]]
        pieces += [(dump, key, f"`{key}`") for key in dump if key != "callbacks"]
        for holder, key, name in pieces:
            piece = _pickled(holder[key])
            if piece and not (refused := pickling.refused_classes(piece)):
                continue
            if key in _NOT_NEEDED:
                del holder[key]
                continue
            if piece:
                problem = f"holds {refused[0]}, which a resume will refuse"
            else:
                problem = "cannot be pickled, so this run cannot resume"
                dump[LEFT_OUT].append(name)
                del holder[key]
            self._warn(f"The state of {name} {problem}. {pickling.HOW_TO_ALLOW}")
        return pickling.dumps(dump)

    def _warn(self, problem: str) -> None:
        if problem not in self._warned and self.ranks.is_first:
            log.warning("%s", problem)
        self._warned.add(problem)

    def _copy_aside(self, parts: shards.Parts) -> shards.Parts:
        """The copies' memory is kept, because fresh pages cost more than the copying."""

        def copied(tensor: Tensor, old: Tensor | None) -> Tensor:
            if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                return tensor.detach().to("cpu", copy=True)
            local(old).copy_(local(tensor))
            return old

        self._copies = {
            part: {k: copied(v, self._copies.get(part, {}).get(k)) for k, v in tensors.items()}
            for part, tensors in parts.items()
        }
        return self._copies

    def _write_catching(self, *arguments: Any) -> None:
        try:
            self._write(*arguments)
        except Exception as error:
            self._error = error

    def _write(
        self, path: Path, state: bytes, parts: shards.Parts, progress: Progress, then: Then
    ) -> None:
        ranks, staged = self.ranks, Checkpoint(checkpoint_store.staging_path(path))
        rank = ranks.layout.rank

        def begin() -> None:
            shutil.rmtree(staged.path, ignore_errors=True)
            staged.path.mkdir(parents=True)
            (staged.path / "progress.json").write_text(progress.to_json())
            if self._describe:
                self._describe(staged.path)

        def write_own() -> dict[str, Any]:
            own = staged.path / (f"rank_{rank}.ckpt" if rank else STATE)
            own.write_bytes(state)
            sync(own)
            return staged.measure([own, *staged.path.glob(f"*/__{rank}_*.distcp")])

        def finish(measured: list[dict[str, Any]]) -> None:
            contents = list(staged.path.rglob("*"))
            rest = [f for f in contents if f.is_file() and f.suffix not in (".distcp", ".ckpt")]
            staged.write_manifest(dict(ChainMap(staged.measure(rest), *measured)))
            folders = [folder for folder in contents if folder.is_dir()]
            for written in (*rest, staged.path / MANIFEST, *folders, staged.path):
                sync(written)
            checkpoint_store.commit(path)

        # Buffers are spared, since a mask may rightly hold infinities.
        weights = {k: v for k, v in parts.get("model", {}).items() if k in self._parameter_names}
        try:
            ranks.on_each(lambda: _check_finite(weights | parts.get("optimizer", {})))
            ranks.on_rank_zero(begin)
            for part in sorted(set().union(*ranks.on_each(lambda: set(parts)))):
                save_tensors(staged.path / part, parts.get(part, {}), ranks.group)
            measured = ranks.on_each(write_own)
            ranks.on_rank_zero(lambda: finish(measured))
            then(Checkpoint(path), progress)
        except OSError as error:
            if ranks.is_first:
                shutil.rmtree(staged.path, ignore_errors=True)
            raise BatonError(
                f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are "
                "untouched. Make room or mend the folder, and the run can resume."
            ) from None


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        values = local(tensor)
        is_checked = values.is_floating_point() and values.numel()
        if is_checked and not torch.stack(values.aminmax()).isfinite().all():
            raise BatonError(f"The run diverged: {name} is not finite, so it was not saved.")


def _pickled(value: Any) -> bytes | None:
    try:
        return pickling.dumps(value)
    except (pickle.PickleError, TypeError, AttributeError):
        return None
