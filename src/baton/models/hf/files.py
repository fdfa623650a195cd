"""The files of a Hugging Face model, in a folder or on the Hub. Imports no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton.errors import InputError
from baton.models.hf.llama import UnsupportedModel
from baton.storage.hub import FetchFailed, Repository

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return content


class ModelFiles:
    """A Hub model's files come from the cache where they are in it, with no network."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.on_hub = not path.is_dir()
        self.name = name if self.on_hub else str(path)
        self._repo = Repository(name)
        is_id = self.on_hub and not Path(name).exists() and self._repo.has_valid_name()
        config = self._at_hand(CONFIG) if is_id or not self.on_hub else None
        # A mistyped path should not wait for the Hub.
        if config is None and is_id and not ("/" in name and path.parent.is_dir()):
            config = self._download(CONFIG) if self._hub_has(CONFIG) else None
        if config is None:
            found = "holds no checkpoint and no config.json" if path.exists() else "was not found"
            raise InputError(
                f"{name!r} {found}. Give a run directory, a checkpoint, a Hugging Face model "
                "folder or a Hub id (with HF_TOKEN set if the model is private)."
            )
        self.config = read_json(config)
        self._folder = config.parent
        if self.on_hub:
            self._repo.revision = config.parent.name  # the other files come from the same commit

    def optional(self, filename: str) -> Path | None:
        """A file that not every model has."""
        if self.on_hub:
            self._repo.complete(self._folder, filename)
        return self._at_hand(filename)

    def weights_entry(self) -> str:
        """The name of the one weights file, or of the index of several."""
        for present in (self._at_hand, self._hub_has):
            for filename in (WEIGHTS, WEIGHTS_INDEX):
                if present(filename):
                    return filename
        raise UnsupportedModel(self.name, f"no {WEIGHTS} (pickled weights are not read)")

    def weights(self) -> list[Path]:
        """Every weights file, downloaded if need be."""
        entry = self._fetch(self.weights_entry())
        if entry.name == WEIGHTS:
            return [entry]
        shards = read_json(entry).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f"{entry} has no weight_map.")
        return [self._fetch(shard) for shard in sorted(set(map(str, shards.values())))]

    def _fetch(self, filename: str) -> Path:
        if path := self._at_hand(filename):
            return path
        if not self._hub_has(filename):
            raise InputError(f"{self.name} lacks its file {filename}.")
        return self._download(filename)

    def _at_hand(self, filename: str) -> Path | None:
        if self.on_hub:
            return self._repo.cached(filename)
        path = Path(self.name, filename)
        return path if path.is_file() else None

    def _hub_has(self, filename: str) -> bool:
        with self._explaining():
            return self.on_hub and self._repo.has(filename, absent=(401, 404))

    def _download(self, filename: str) -> Path:
        with self._explaining():
            return self._repo.download(filename)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except FetchFailed as error:
            if error.gated:
                raise InputError(
                    f"{self.name} is gated: accept its terms on the Hub, and set HF_TOKEN."
                ) from error
            raise InputError(
                f"{self.name} is not a local path, and its {error.filename} could not be fetched "
                f"from the Hub ({error}). Check the name and the network, or run "
                f"`hf download {self.name}` where there is a network and give the folder."
            ) from error
