"""The client of the Hugging Face Hub: datasets, models and tokenizers. Imports no torch."""

import logging
import os
import posixpath
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha1
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

import tenacity
from fsspec.spec import AbstractBufferedFile

from baton.cancellation import Cancelled, interruptibly, sleep
from baton.config.schema import DataConfig
from baton.errors import BatonError, InputError, SourceOutage, http_status
from baton.storage.lock import claim

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_CONTACT_SECONDS = 12.0
FIRST_BACKOFF_SECONDS = 0.5
LARGEST_REQUEST = 8 << 20
# The Hub allows an anonymous address 3,000 requests for files in five minutes.
MOST_REQUESTS, IN_SECONDS = 2500, 300.0
_MOST_REDIRECTS = 5
_turns: dict[str, deque[float]] = defaultdict(deque)
_turns_lock = threading.Lock()
_unanswered: set[Path] = set()  # snapshots that could not be completed, so that none waits twice
_WAYS_OUT = (
    "Run `baton prepare` with the same overrides on a machine that has a network, "
    "or set datamodule.path to a local copy of the dataset."
)


class HubUnreachable(InputError):
    """The Hub did not answer before the run had started."""


class FetchFailed(Exception):
    """A repository's file could not be had. The caller knows what to advise."""

    def __init__(self, filename: str, error: Exception) -> None:
        from huggingface_hub.errors import GatedRepoError

        super().__init__((str(error) or "no answer").splitlines()[0])
        self.filename, self.status = filename, http_status(error)
        self.gated = isinstance(error, GatedRepoError)
        self.from_cdn = _is_from_cdn(error)


@dataclass
class Repository:
    """A model's or a tokenizer's files, which are fetched whole into the Hub's own cache."""

    name: str
    revision: str | None = None

    def has_valid_name(self) -> bool:
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        try:
            validate_repo_id(self.name)
        except ValueError:
            return False
        return True

    def cached(self, filename: str) -> Path | None:
        """Needs no network."""
        from huggingface_hub import try_to_load_from_cache

        if not self.has_valid_name():
            return None
        path = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def has(self, filename: str, absent: Container[int] = ()) -> bool:
        """Ask the Hub, briefly. The HTTP statuses in `absent` mean no, rather than a failure."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        url, seconds = (
            hf_hub_url(self.name, filename, revision=self.revision),
            FIRST_CONTACT_SECONDS,
        )
        try:
            # The client's timeout covers neither DNS nor the sum over a host's addresses.
            interruptibly(lambda: get_hf_file_metadata(url, timeout=seconds), seconds)
        except errors.EntryNotFoundError:
            return False
        except Exception as error:
            failure = FetchFailed(filename, error)
            if failure.status in absent and not failure.gated:
                return False
            raise failure from error
        return True

    def download(self, filename: str, quiet: bool = False) -> Path:
        from huggingface_hub import hf_hub_download, utils

        _replace_locks("huggingface_hub.file_download", "WeakFileLock")
        try:
            with utils.disable_progress_bars() if quiet else nullcontext():  # type: ignore[attr-defined]
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:  # the client lets its HTTP library's errors through
            raise FetchFailed(filename, error) from error

    def complete(self, snapshot: Path, *names: str) -> None:
        """Add to a cached snapshot the optional files, or `folders/`, that the Hub has.

        The Hub is asked once for each. A cached model needs no network, so a failure only warns.
        """
        # The client notes in `.no_exist` what the Hub lacks, but not what a mirror lacks.
        ours, theirs = (snapshot.parents[1] / n / snapshot.name for n in (".asked", ".no_exist"))
        for name in names:
            is_known = any((folder / name).is_file() for folder in (snapshot, ours, theirs))
            if is_known or snapshot in _unanswered:
                continue
            try:
                for filename in self._matching(name):
                    self.download(filename, quiet=True)
            except FetchFailed as error:
                _unanswered.add(snapshot)
                log.warning(
                    "Cannot ask the Hub whether %s has %s (%s). Going on with what is cached.",
                    *(self.name, name, error.status or error),
                )
            else:
                with suppress(OSError):  # a shared cache may be read-only
                    ours.mkdir(parents=True, exist_ok=True)
                    (ours / name).touch()

    def _matching(self, name: str) -> list[str]:
        from huggingface_hub import HfApi

        if not name.endswith("/"):
            return [name] if self.has(name, absent=(404,)) else []
        tree = HfApi().list_repo_tree(self.name, name.rstrip("/"), revision=self.revision)
        try:
            return interruptibly(lambda: [entry.path for entry in tree], FIRST_CONTACT_SECONDS)
        except Exception as error:
            if http_status(error) == 404:
                return []
            raise FetchFailed(name, error) from error


class Downloader:
    """Makes a dataset's requests, and retries those that may succeed later."""

    def __init__(self, retry_minutes: float) -> None:
        self.started = False  # Until then, a Hub that cannot be reached is the user's to mend.
        self.before_request: Callable[[], None] = lambda: None
        self._patience = retry_minutes * 60
        self._addresses: dict[str, str] = {}  # where the Hub sends each file's download
        self._resolving: dict[str, threading.Lock] = {}

    def read(self, url: str, start: int, end: int) -> bytes:
        def request() -> bytes:
            if known := self._addresses.get(url):
                try:
                    return self._get_range(known, start, end)
                except Exception as error:
                    if not (_is_from_cdn(error) and 400 <= (http_status(error) or 0) < 500):
                        raise
                    # The CDN's address is signed, and may have expired.
            return self._get_range(self._resolve(url, stale=known), start, end)

        self.before_request()
        return self._retrying(request, url)

    def _resolve(self, url: str, stale: str | None) -> str:
        """Where a file's bytes are. Threads that want the same file share one question."""
        with self._resolving.setdefault(url, threading.Lock()):
            if self._addresses.get(url) == stale:
                self._wait_for_a_turn(url)
                self._addresses[url] = interruptibly(partial(_address_of, url), 300)
            return self._addresses[url]

    def _get_range(self, address: str, start: int, end: int) -> bytes:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if _is_the_hubs(address):  # a CDN gets no token, and has no limit on requests
            headers = build_hf_headers() | headers
            self._wait_for_a_turn(address)
        get = partial(
            get_session().get, address, headers=headers, follow_redirects=True, timeout=30
        )
        response = interruptibly(get, 300)
        response.raise_for_status()
        content = response.content if response.status_code == 206 else response.content[start:end]
        if len(content) != end - start:
            raise ConnectionError("the answer was cut short")
        return content

    def _wait_for_a_turn(self, url: str) -> None:
        with _turns_lock:
            turns, now = _turns[urlsplit(url).netloc], time.monotonic()
            is_full = len(turns) >= MOST_REQUESTS
            turn = max(now, turns.popleft() + IN_SECONDS) if is_full else now
            turns.append(turn)
        sleep(turn - now)

    def retrying(self, request: Callable[[], T], what: str, timeout: float) -> T:
        return self._retrying(lambda: interruptibly(request, timeout), what)

    def _retrying(self, request: Callable[[], T], what: str) -> T:
        def has_started(error: BaseException | None) -> bool:
            return self.started or http_status(error) is not None

        def give_up(state: tenacity.RetryCallState) -> bool:
            early = min(self._patience, FIRST_CONTACT_SECONDS / 2)
            patience = self._patience if has_started(_error(state)) else early
            return (state.seconds_since_start or 0) >= patience

        def pause(state: tenacity.RetryCallState) -> float:
            headers = getattr(getattr(_error(state), "response", None), "headers", {})
            asked = str(headers.get("Retry-After", ""))
            backoff = tenacity.wait_exponential(FIRST_BACKOFF_SECONDS, max=30)(state)
            left = self._patience - (state.seconds_since_start or 0)
            return max(0.0, min(max(backoff, int(asked) if asked.isdigit() else 0), left))

        def warn(state: tenacity.RetryCallState) -> None:
            if state.attempt_number > 1 and has_started(_error(state)):
                cause = _cause(_error(state))
                log.warning("%s: %s. Trying again in %.0f s.", what, cause, state.upcoming_sleep)

        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=give_up,
            wait=pause,
            sleep=sleep,
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retry(request)
        except (Cancelled, BatonError):
            raise
        except Exception as error:
            if http_status(error) and not _may_pass(error):
                raise _refusal(what, error) from error
            if has_started(error):
                raise SourceOutage(
                    f"Gave up on {what} ({_cause(error)}); datamodule.retry_minutes is "
                    f"{self._patience / 60:g}. It can go on once the Hub is back."
                ) from error
            raise _unreachable(what, error) from error


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A dataset's file. Requests grow while reading goes on, and read ahead up to `until`."""

    def __init__(
        self, url: str, size: int, downloader: Downloader, ahead: int, until: int | None = None
    ) -> None:
        self._downloader, self._ahead, self._until = downloader, ahead, until or size
        self.details = {"name": url, "size": size}
        super().__init__(fs=None, path=url, cache_type="readahead")

    def read(self, length: int = -1) -> Any:
        # fsspec fetches this much beyond what is asked for.
        self.cache.blocksize = max(0, min(self._ahead, self._until - self.loc) - length)
        return super().read(length)

    def _fetch_range(self, start: int, end: int) -> bytes:
        self._ahead = min(2 * self._ahead, LARGEST_REQUEST)
        return b"".join(
            self._downloader.read(self.path, first, min(first + LARGEST_REQUEST, end))
            for first in range(start, end, LARGEST_REQUEST)
        )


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
            return Downloader(0.1).retrying(request, f"the dataset {dataset}", timeout)
        except SourceOutage as outage:
            raise _unreachable(f"the dataset {dataset}", outage.__cause__) from outage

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
    replace_dataset_locks()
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


def replace_dataset_locks() -> None:
    _replace_locks("huggingface_hub.file_download", "WeakFileLock")
    _replace_locks("datasets.builder", "FileLock")


def _replace_locks(module: str, name: str) -> None:
    """The clients' locks fail on NFS without them, and on Lustre can outlive a killed holder."""

    @contextmanager
    def in_turn(path: str | Path, **_: object) -> Iterator[None]:
        while True:
            with claim(
                Path(path).with_name(f"{sha1(os.fsencode(path)).hexdigest()}.claim")
            ) as ours:
                if ours:
                    yield
                    return
            time.sleep(0.1)

    setattr(import_module(module), name, in_turn)


def _address_of(url: str) -> str:
    """Asked with no `Range`, which the Hub would sign into an address that serves no other."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    for _ in range(_MOST_REDIRECTS):  # the Hub also redirects to itself, as for a renamed dataset
        session, headers = get_session(), build_hf_headers()
        response = session.head(url, headers=headers, follow_redirects=False, timeout=30)
        if not response.has_redirect_location:
            response.raise_for_status()
            break
        url = urljoin(url, response.headers["Location"])
        if not _is_the_hubs(url):
            break
    return url


def _is_the_hubs(url: str) -> bool:
    from huggingface_hub import constants

    return urlsplit(url).netloc == urlsplit(constants.ENDPOINT).netloc


def _is_from_cdn(error: BaseException | None) -> bool:
    """The Hub redirects a download only once it has granted it, so the token is not at fault."""
    response: Any = getattr(error, "response", None)
    if not http_status(error) or "X-Error-Code" in response.headers:  # the Hub, behind a mirror
        return False
    return not _is_the_hubs(str(response.url))


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _cause(error: BaseException | None) -> str:
    if status := http_status(error):
        return f"HTTP {status}" + " from the Hub's CDN" * _is_from_cdn(error)
    return str(error) or type(error).__name__


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if status := http_status(error):
        return status in (408, 429) or status >= 500 or _is_from_cdn(error)
    return isinstance(error, Exception) and not isinstance(
        error, Cancelled | BatonError | OfflineModeIsEnabled
    )


def _unreachable(what: str, error: BaseException | None) -> HubUnreachable:
    return HubUnreachable(
        f"Cannot reach the Hugging Face Hub for {what} ({_cause(error)}). {_WAYS_OUT}"
    )


def _refusal(what: str, error: BaseException) -> InputError:
    advice = {
        401: "It is private, gated or misspelt: set HF_TOKEN to a token with access.",
        403: "Your HF_TOKEN has no access to it: ask for access on the dataset's page.",
        404: "It was not found: check datamodule.path and datamodule.revision.",
    }
    return InputError(
        f"The Hub refused {what} ({_cause(error)}). {advice.get(http_status(error) or 0, '')}"
    )
