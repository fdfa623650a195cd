"""Writes a Hugging Face model folder: whole, or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from baton.errors import BatonError, InputError
from baton.model.files import CONFIG, WEIGHTS
from baton.model.gpt import GPT
from baton.model.huggingface import parameter_name, write_config
from baton.model.weights import real_shape


def write_model(folder: Path, model: GPT, context: int, eos_id: int) -> None:
    dtype = str(model.embedding.dtype).removeprefix("torch.")
    for filename, content in (
        (CONFIG, write_config(model.config, context, eos_id, dtype)),
        ("generation_config.json", {f"{use}_token_id": eos_id for use in ("bos", "eos", "pad")}),
    ):
        (folder / filename).write_text(json.dumps(content, indent=2) + "\n")
    tensors = {
        parameter_name(name): tensor[: real_shape(model, name)[0]].cpu()
        for name, tensor in model.state_dict().items()
    }
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


@contextmanager
def whole_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden folder beside `target`, and rename it to `target` once it is filled."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name[:40]}.", dir=target.parent))
    except OSError as error:
        raise InputError(f"Cannot write in {target.parent}: {error.strerror}.") from error
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for path in new.iterdir():
            _flush(path)
        if overwrite and target.exists():
            for path in sorted(target.iterdir()):
                if not (new / path.name).exists():
                    raise InputError(
                        f"{target} holds {path.name}, which is not part of an export and would be "
                        "lost. Move it, or choose another folder."
                    )
            target.rename(old)
        new.rename(target)  # takes the place of an empty folder, and fails on any other
    except (OSError, SafetensorError) as error:
        raise BatonError(f"Could not write {target}: {error}") from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
