"""Brings a tokenizer's files from the Hub into its cache."""

from pathlib import Path

from baton.data.tokenizer.settings import MORE_TEMPLATES, SETTINGS, TEMPLATE, TOKENS_MAP
from baton.errors import InputError
from baton.storage.hub import FetchFailed, Repository

_BESIDE_THE_VOCABULARY = (TOKENS_MAP, SETTINGS, TEMPLATE)


def cached_folder(name: str) -> Path | None:
    vocabularies = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")
    return next((path.parent for path in map(Repository(name).cached, vocabularies) if path), None)


def hub_folder(name: str) -> Path:
    """Its folder in the cache, which another program may have filled only in part."""
    folder = cached_folder(name) or _fetch(name)
    repo = Repository(name, revision=folder.name)
    repo.complete(folder, *_BESIDE_THE_VOCABULARY)
    if (folder / TEMPLATE).exists():
        repo.complete(folder, f"{MORE_TEMPLATES}/")
    return folder


def _fetch(name: str) -> Path:
    """Download the tokenizer, and return its folder in the Hub's cache."""
    repo = Repository(name)
    if not repo.has_valid_name():
        raise InputError(f"The tokenizer {name} is not `bytes`, a file, a folder or a Hub id.")

    def present(*files: str) -> list[str]:
        # Mirrors answer a bare 403 or 404 for a missing file.
        return [file for file in files if repo.has(file, absent=(403, 404))]

    try:
        older = ("config.json", "merges.txt", "vocab.json", "tokenizer.model", "vocab.txt")
        files = ["tokenizer.json"] if repo.has("tokenizer.json") else present(*older)
        if not files:
            raise InputError(f"The Hub repository {name} holds no tokenizer.")
        # The vocabulary comes last: once it is in the cache, the rest is there too.
        files = present(*_BESIDE_THE_VOCABULARY) + files
        paths = [repo.download(file, quiet=True) for file in files]
        return paths[-1].parent
    except FetchFailed as error:
        if error.status in (401, 403, 404) and not error.from_cdn:
            raise InputError(
                f"The tokenizer {name} is not a folder, and the Hub answers {error.status} for it. "
                "Check the spelling; for a gated or private model, set HF_TOKEN."
            ) from error
        raise InputError(
            f"Cannot reach the Hugging Face Hub for the tokenizer {name} "
            f"({error.status or error}). Run `baton prepare` with the same overrides on a machine "
            "that has a network, or set datamodule.tokenizer to a local folder or to `bytes`."
        ) from error
