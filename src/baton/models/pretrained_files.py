"""The files of a Hugging Face model, in a folder or on the Hub. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from baton.errors import InputError, http_status
from baton.models.huggingface import UnsupportedModel
from baton.threads import Stop

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
HUB_SECONDS = 15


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
        self.revision: str | None = None
        config = self._at_hand(CONFIG) if self._is_hub_id() or not self.on_hub else None
        # A mistyped path should not wait for the Hub.
        if config is None and self._is_hub_id() and not ("/" in name and path.parent.is_dir()):
            config = self._download(CONFIG) if self._hub_has(CONFIG) else None
        if config is None:
            found = "holds no checkpoint and no config.json" if path.exists() else "was not found"
            raise InputError(
                f"{name!r} {found}. Give a run directory, a checkpoint, a Hugging Face model "
                "folder or a Hub id (with HF_TOKEN set if the model is private)."
            )
        self.config = read_json(config)
        if self.on_hub:
            self.revision = config.parent.name  # the other files come from the same commit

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

    def _is_hub_id(self) -> bool:
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        try:
            validate_repo_id(self.name)
        except ValueError:
            return False
        return not Path(self.name).exists()

    def _at_hand(self, filename: str) -> Path | None:
        if not self.on_hub:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _hub_has(self, filename: str) -> bool:
        if not self.on_hub:
            return False
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, filename, revision=self.revision)
        try:
            # The client's timeout covers neither DNS nor the sum over a host's addresses.
            Stop().call(lambda: get_hf_file_metadata(url, timeout=HUB_SECONDS), HUB_SECONDS)
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated: accept its terms on the Hub, and set HF_TOKEN."
            ) from error
        except Exception as error:
            if http_status(error) in (401, 404):
                return False
            raise self._unreachable(filename, error) from error
        return True

    def _download(self, filename: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:  # the client lets its HTTP library's errors through
            raise self._unreachable(filename, error) from error

    def _unreachable(self, filename: str, error: Exception) -> InputError:
        reason = (str(error) or "no answer").splitlines()[0]
        return InputError(
            f"{self.name} is not a local path, and its {filename} could not be fetched from the "
            f"Hub ({reason}). Check the name and the network, or run `hf download {self.name}` "
            "where there is a network and give the folder."
        )
