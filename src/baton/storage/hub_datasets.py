"""Datasets on the Hugging Face Hub: listing their files, and streaming ranges of those.

The Hub's own file system is not used for streaming. After a 429 it waits for longer than SLURM's
warning time, and a signal cannot interrupt that wait.
"""

import logging
import posixpath
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from fsspec.spec import AbstractBufferedFile

from baton.cancellation import Cancelled, interruptibly, sleep
from baton.config.schema import DataConfig
from baton.errors import BatonError, InputError, SourceOutage, http_status
from baton.storage import hub
from baton.storage.hub import HubUnreachable, is_from_cdn, is_hub_address

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30.0
LARGEST_REQUEST = 8 << 20
# The Hub allows an anonymous address 3,000 requests for files in five minutes.
MOST_REQUESTS = 2500
IN_SECONDS = 300.0
_MOST_REDIRECTS = 5
_ADVICE_BY_STATUS = {
    401: "It is private, gated or misspelt: set HF_TOKEN to a token with access.",
    403: "Your HF_TOKEN has no access to it: ask for access on the dataset's page.",
    404: "It was not found: check datamodule.path and datamodule.revision.",
}

_request_times: dict[str, deque[float]] = defaultdict(deque)  # The latest ones, for each host.
_request_times_lock = threading.Lock()


def file_url(dataset: str, revision: str, name: str) -> str:
    return f"{hub.endpoint()}/datasets/{dataset}/resolve/{revision}/{quote(name)}"


def list_dataset(config: DataConfig) -> dict[str, Any]:
    """Return the commit that the revision names now, and the [name, size] of each split's files.

    They are under the keys `revision` and `hub`, as in a manifest.
    """
    from huggingface_hub import HfApi

    dataset = str(config.path)
    if dataset.count("/") != 1:
        raise InputError(
            f"datamodule.path={dataset} is neither a local path nor a Hub dataset's id. "
            "An id includes its owner, as in Salesforce/wikitext."
        )
    api = HfApi()
    subject = f"the dataset {dataset}"

    def ask(request: Callable[[], T], timeout: float = 600) -> T:
        try:
            return Downloader(0.1).with_retries(lambda: interruptibly(request, timeout), subject)
        except SourceOutage as outage:  # No run has started, so there is nothing to wait for.
            raise _unreachable(subject, outage.__cause__) from outage

    def sizes_in(folder: str) -> dict[str, int]:
        tree = api.list_repo_tree(dataset, folder or None, repo_type="dataset", revision=commit)
        return {entry.path: getattr(entry, "size", 0) for entry in tree}

    describe = partial(api.dataset_info, dataset, revision=config.revision)
    commit = str(ask(describe, hub.FIRST_CONTACT_SECONDS).sha)
    splits = _choose_splits(config, ask(lambda: _files_by_split(config, commit)))
    folders = {posixpath.dirname(name) for names in splits.values() for name in names}
    sizes: dict[str, int] = {}
    for folder in sorted(folders):
        sizes |= ask(partial(sizes_in, folder))
    listing = {split: [[name, sizes[name]] for name in names] for split, names in splits.items()}
    return {"revision": commit, "hub": listing}


def _files_by_split(config: DataConfig, commit: str) -> dict[str, list[str]]:
    """Let `datasets` apply the dataset card's configurations and its own rules for file names."""
    import datasets  # slow to import

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    hub.replace_dataset_locks()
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


def _choose_splits(config: DataConfig, available: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the files of the splits that the config names, under Baton's names for the splits."""
    names = {"train": config.train_split, "validation": config.val_split, "test": config.test_split}
    splits = {}
    for split, name in names.items():
        # Many datasets lack the usual validation or test split, but any other name must exist.
        is_optional = split != "train" and name == split
        if name in available:
            splits[split] = available[name]
        elif name and not is_optional:
            known = ", ".join(available)
            raise InputError(f"{config.path} has no split '{name}'. It has: {known}.")
    return splits


class Downloader:
    """Makes a dataset's requests, and retries those that may succeed later."""

    def __init__(self, retry_minutes: float) -> None:
        # Until the run has started, a Hub that cannot be reached is an error for the user to mend.
        # From then on it is an outage to wait out.
        self.started = False
        self.before_request: Callable[[], None] = lambda: None  # It may raise to refuse a read.
        self._retry_minutes = retry_minutes
        self._addresses: dict[str, str] = {}  # Where the Hub redirects each file's URL to.
        self._resolving: dict[str, threading.Lock] = {}

    def read(self, url: str, start: int, end: int) -> bytes:
        """Return the bytes from `start` up to `end` of a file on the Hub."""
        self.before_request()
        return self.with_retries(lambda: self._read_once(url, start, end), url)

    def with_retries(self, request: Callable[[], T], subject: str) -> T:
        """Return the result of `request`, or raise an error about `subject` for the user."""
        from huggingface_hub.errors import OfflineModeIsEnabled

        began = time.monotonic()
        backoff = FIRST_BACKOFF_SECONDS
        is_first_failure = True
        while True:
            try:
                return request()
            except (Cancelled, BatonError):
                raise
            except Exception as error:
                _raise_if_refused(error, subject)
                # Any HTTP status shows that this node has a network.
                is_outage = self.started or http_status(error) is not None
                patience = 60 * self._retry_minutes
                if not is_outage:
                    patience = min(patience, hub.FIRST_CONTACT_SECONDS / 2)
                remaining = patience - (time.monotonic() - began)
                if remaining <= 0 or isinstance(error, OfflineModeIsEnabled):
                    if not is_outage:
                        raise _unreachable(subject, error) from error
                    raise SourceOutage(
                        f"Gave up on {subject} ({_cause(error)}); datamodule.retry_minutes is "
                        f"{self._retry_minutes:g}. It can go on once the Hub is back."
                    ) from error
                pause = min(max(backoff, _retry_after(error)), remaining)
                if is_outage and not is_first_failure:
                    log.warning("%s: %s. Trying again in %.0f s.", subject, _cause(error), pause)
            sleep(pause)
            backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
            is_first_failure = False

    def _read_once(self, url: str, start: int, end: int) -> bytes:
        address = self._addresses.get(url)
        if address:
            try:
                return _get_range(address, start, end)
            except Exception as error:
                # The CDN's address is signed and may have expired, so ask the Hub for a new one.
                may_have_expired = is_from_cdn(error) and 400 <= (http_status(error) or 0) < 500
                if not may_have_expired:
                    raise
        return _get_range(self._resolve(url, stale=address), start, end)

    def _resolve(self, url: str, stale: str | None) -> str:
        """Return where a file's bytes are. Threads that want the same file share one request."""
        with self._resolving.setdefault(url, threading.Lock()):
            if self._addresses.get(url) == stale:
                _wait_for_rate_limit(url)
                self._addresses[url] = interruptibly(partial(_follow_redirects, url), 300)
            return self._addresses[url]


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A dataset's file. It reads `ahead` bytes, twice as many each time, but not past `until`."""

    def __init__(
        self, url: str, size: int, downloader: Downloader, ahead: int, until: int | None = None
    ) -> None:
        self._downloader = downloader
        self._ahead = ahead
        self._until = until or size
        self.details = {"name": url, "size": size}
        super().__init__(fs=None, path=url, cache_type="readahead")

    def read(self, length: int = -1) -> Any:
        # fsspec fetches `blocksize` bytes beyond what is asked for.
        self.cache.blocksize = max(0, min(self._ahead, self._until - self.loc) - length)
        return super().read(length)

    def _fetch_range(self, start: int, end: int) -> bytes:
        self._ahead = min(2 * self._ahead, LARGEST_REQUEST)
        return b"".join(
            self._downloader.read(self.path, first, min(first + LARGEST_REQUEST, end))
            for first in range(start, end, LARGEST_REQUEST)
        )


def _get_range(address: str, start: int, end: int) -> bytes:
    from huggingface_hub import get_session

    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    if is_hub_address(address):  # A CDN must not get the token, and does not limit requests.
        headers = _hub_headers() | headers
        _wait_for_rate_limit(address)
    get = partial(get_session().get, address, headers=headers, follow_redirects=True, timeout=30)
    response = interruptibly(get, 300)
    response.raise_for_status()
    content = response.content
    if response.status_code != 206:  # The server has ignored the range.
        content = content[start:end]
    if len(content) != end - start:
        raise ConnectionError("the answer was cut short")
    return content


def _follow_redirects(url: str) -> str:
    """Return the address that the Hub serves a file from.

    The request has no `Range`, which the Hub would sign into an address that serves no other.
    """
    from huggingface_hub import get_session

    for _ in range(_MOST_REDIRECTS):  # The Hub also redirects to itself, as for a renamed dataset.
        response = get_session().head(
            url, headers=_hub_headers(), follow_redirects=False, timeout=30
        )
        if not response.has_redirect_location:
            response.raise_for_status()
            break
        url = urljoin(url, response.headers["Location"])
        if not is_hub_address(url):
            break
    return url


def _hub_headers() -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    return build_hf_headers()


def _wait_for_rate_limit(url: str) -> None:
    with _request_times_lock:
        times = _request_times[urlsplit(url).netloc]
        now = time.monotonic()
        allowed_at = now
        if len(times) >= MOST_REQUESTS:
            allowed_at = max(now, times.popleft() + IN_SECONDS)
        times.append(allowed_at)
    sleep(allowed_at - now)


def _raise_if_refused(error: Exception, subject: str) -> None:
    """Raise an `InputError` if the Hub gave an answer that asking again would not change."""
    status = http_status(error)
    if not status or status in (408, 429) or status >= 500 or is_from_cdn(error):
        return
    advice = _ADVICE_BY_STATUS.get(status, "")
    raise InputError(f"The Hub refused {subject} ({_cause(error)}). {advice}") from error


def _retry_after(error: Exception) -> int:
    """Return the seconds that the server has asked the client to wait."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    seconds = str(headers.get("Retry-After", ""))
    if seconds.isdigit():
        return int(seconds)
    return 0


def _cause(error: BaseException | None) -> str:
    status = http_status(error)
    if is_from_cdn(error):
        return f"HTTP {status} from the Hub's CDN"
    if status:
        return f"HTTP {status}"
    return str(error) or type(error).__name__


def _unreachable(subject: str, error: BaseException | None) -> HubUnreachable:
    return HubUnreachable(
        f"Cannot reach the Hugging Face Hub for {subject} ({_cause(error)}). Run `baton prepare` "
        "with the same overrides on a machine that has a network, or set datamodule.path to a "
        "local copy of the dataset."
    )
