"""A task's remote data is fetched once, and then read from Baton's cache with no request.

`datasets`' own cache asks the Hub first, and for files named by URL it has no offline mode.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES as FILE_FORMATS

from baton.data.corpus.cache import fingerprint, writable
from baton.errors import BatonError, InputError
from baton.storage import hub
from baton.storage.atomic import whole_folder


@contextmanager
def cached_datasets(cache: Path) -> Iterator[None]:
    """lm-eval has no hook for this, and a task's own code calls `load_dataset` too."""
    datasets.disable_progress_bars()
    hub.replace_dataset_locks()
    with (
        patch.object(datasets, "load_dataset", partial(_load, datasets.load_dataset, cache)),
        # These two ask other hosts, the first even for a local file.
        patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False),
    ):
        yield


def _load(load_dataset: Any, cache: Path, path: str, *args: Any, **options: Any) -> Any:
    request = repr((path, args, sorted(options.items())))
    is_local = (path in FILE_FORMATS or Path(path).is_dir()) and "://" not in request
    if is_local or not path or options.get("streaming"):
        return load_dataset(path, *args, **options)
    name = f"{Path(path).name}-{fingerprint(request)}"
    if not (folder := cache / "tasks" / name).exists():
        folder = writable(cache, "tasks") / name
    if not folder.exists():
        try:
            fetched = load_dataset(path, *args, **options)
        except ConnectionError as error:
            raise InputError(
                f"The dataset {path} is not in {cache}, and cannot be fetched: {error}. Run "
                "`baton prepare` with the same overrides, or `baton eval` with the same tasks, "
                "on a machine that has a network."
            ) from error
        _store(fetched, folder)
    # Otherwise a task's `map` writes its result beside the data.
    return datasets.load_from_disk(str(folder), keep_in_memory=not os.access(folder, os.W_OK))


def _store(dataset: Any, folder: Path) -> None:
    splits = dataset if isinstance(dataset, dict) else {}
    # An empty split would get no file, and could then not be loaded.
    shards = {name: 1 for name, split in splits.items() if not len(split)} or None
    try:
        with whole_folder(folder, overwrite=False) as partial_folder:
            dataset.save_to_disk(str(partial_folder), num_shards=shards)
    except BatonError:
        if not folder.exists():  # or else another run has stored it meanwhile
            raise
