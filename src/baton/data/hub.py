"""Which files a dataset on the Hugging Face Hub has."""

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from baton.config.schema import DataConfig
from baton.data.download import FIRST_CONTACT_SECONDS, Downloader, unreachable
from baton.errors import InputError, SourceOutage
from baton.threads import Stop

T = TypeVar("T")


def file_url(dataset: str, revision: str, name: str) -> str:
    from huggingface_hub import constants

    return f"{constants.ENDPOINT}/datasets/{dataset}/resolve/{revision}/{quote(name)}"


def list_dataset(config: DataConfig) -> dict[str, Any]:
    """The commit that the revision names now, and the (name, size) of each split's files."""
    from huggingface_hub import HfApi

    dataset, api = str(config.path), HfApi()
    if dataset.count("/") != 1:
        raise InputError(
            f"datamodule.path={dataset} is neither a local path nor a Hub dataset's id. "
            "An id includes its owner, as in Salesforce/wikitext."
        )

    def ask(request: Callable[[], T], timeout: float) -> T:
        try:
            return Downloader(0.1, Stop()).retrying(request, f"the dataset {dataset}", timeout)
        except SourceOutage as outage:
            raise unreachable(f"the dataset {dataset}", outage.__cause__) from outage

    def sizes_in(folder: str) -> dict[str, int]:
        tree = api.list_repo_tree(dataset, folder or None, repo_type="dataset", revision=commit)
        return {entry.path: getattr(entry, "size", 0) for entry in tree}

    info = ask(lambda: api.dataset_info(dataset, revision=config.revision), FIRST_CONTACT_SECONDS)
    commit = str(info.sha)
    available = ask(lambda: _resolve_splits(config, commit), timeout=600)
    wanted = {
        "train": config.train_split,
        "validation": config.val_split,
        "test": config.test_split,
    }
    for split, name in wanted.items():
        # Many datasets lack the usual validation or test split, but any other name must exist.
        if name and name not in available and (split == "train" or name != split):
            raise InputError(f"{dataset} has no split '{name}'. It has: {', '.join(available)}.")
    splits = {split: available[name] for split, name in wanted.items() if name in available}
    folders = {posixpath.dirname(name) for names in splits.values() for name in names}
    sizes = ask(lambda: {n: s for f in sorted(folders) for n, s in sizes_in(f).items()}, 600)
    listing = {split: [[name, sizes[name]] for name in names] for split, names in splits.items()}
    return {"revision": commit, "hub": listing}


def _resolve_splits(config: DataConfig, commit: str) -> dict[str, list[str]]:
    """Let `datasets` apply the dataset card's configurations and its own rules for file names."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(config.path, config.config, revision=commit)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot use the dataset {config.path} (datamodule.config={config.config}): {error}"
        ) from error
    return {
        str(split): sorted(url.partition(f"@{commit}/")[2] for url in urls)
        for split, urls in builder.config.data_files.items()
    }
