"""Finds the files of a Hugging Face model, in a folder or on the Hub. This imports no torch."""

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
    """Return the JSON object in a file. Raises `InputError` if the file holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return content


class ModelFiles:
    """The files of one model. Those of a Hub model come from the cache if they can, offline.

    Attributes:
        name: The model's Hub id, or the path of its folder.
        config: The content of its config.json.
        folder: Where its files are, which for a Hub model is in the cache.
    """

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.on_hub = not path.is_dir()
        self.name = name if self.on_hub else str(path)
        self._repo = Repository(name)
        config_file = self._find_config(path)
        if config_file is None:
            problem = "was not found"
            if path.exists():
                problem = "holds no checkpoint and no config.json"
            raise InputError(
                f"{name!r} {problem}. Give a run directory, a checkpoint, a Hugging Face model "
                "folder or a Hub id (with HF_TOKEN set if the model is private)."
            )
        self.config = read_json(config_file)
        self.folder = config_file.parent
        if self.on_hub:
            # The cache names a folder after its commit. All other files must be of that commit.
            self._repo.revision = self.folder.name

    @property
    def vocab_size(self) -> int | None:
        """The rows of its embedding, if its config states them at the top level."""
        return self.config.get("vocab_size")

    def optional(self, filename: str) -> Path | None:
        """Return the path of a file that not every model has, or None if this one lacks it."""
        if self.on_hub:
            self._repo.complete(self.folder, filename)
        return self._local(filename)

    def weights_entry(self) -> str:
        """Return the name of the one weights file, or of the index of several, with no download."""
        for exists in (self._local, self._hub_has):
            for filename in (WEIGHTS, WEIGHTS_INDEX):
                if exists(filename):
                    return filename
        raise UnsupportedModel(self.name, f"no {WEIGHTS} (pickled weights are not read)")

    def weights(self) -> list[Path]:
        """Return the path of every weights file, and download those that the cache lacks."""
        entry = self._fetch(self.weights_entry())
        if entry.name == WEIGHTS:
            return [entry]
        weight_map = read_json(entry).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{entry} has no weight_map.")
        shards = {str(shard) for shard in weight_map.values()}
        return [self._fetch(shard) for shard in sorted(shards)]

    def _find_config(self, path: Path) -> Path | None:
        """Look for config.json in the folder `path`, or else in the cache and then on the Hub."""
        if not self.on_hub:
            return self._local(CONFIG)
        if path.exists() or not self._repo.has_valid_name():
            return None
        cached = self._local(CONFIG)
        if cached:
            return cached
        # A name such as `logs/typo`, where `logs` exists, is a mistyped path. Do not ask the Hub.
        is_in_a_folder = "/" in self.name and path.parent.is_dir()
        if is_in_a_folder or not self._hub_has(CONFIG):
            return None
        return self._download(CONFIG)

    def _fetch(self, filename: str) -> Path:
        path = self._local(filename)
        if path:
            return path
        if not self._hub_has(filename):
            raise InputError(f"{self.name} lacks its file {filename}.")
        return self._download(filename)

    def _local(self, filename: str) -> Path | None:
        """Return a file's path in the model's folder or in the Hub's cache, if it is there."""
        if self.on_hub:
            return self._repo.cached(filename)
        path = Path(self.name, filename)
        if path.is_file():
            return path
        return None

    def _hub_has(self, filename: str) -> bool:
        with self._explaining_failure():
            # The Hub answers 401 for a repository that does not exist, as for a private one.
            return self.on_hub and self._repo.has(filename, absent=(401, 404))

    def _download(self, filename: str) -> Path:
        with self._explaining_failure():
            return self._repo.download(filename)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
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
