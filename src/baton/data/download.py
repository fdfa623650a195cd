"""Requests to the Hugging Face Hub that outlast its outages, and files read by ranges."""

import io
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from baton.data.files import File
from baton.errors import BatonError, InputError, SourceOutage, http_status
from baton.threads import Stop, Stopped

log = logging.getLogger(__name__)
T = TypeVar("T")

FIRST_CONTACT_SECONDS = 12.0
FIRST_BACKOFF_SECONDS = 0.5
LARGEST_REQUEST = 8 << 20
_WAYS_OUT = (
    "Run `baton prepare` with the same overrides on a machine that has a network, "
    "or set datamodule.path to a local copy of the dataset."
)


class HubUnreachable(InputError):
    """The Hub did not answer before the run had started."""


class Downloader:
    """Makes requests to the Hub, and retries those that may succeed later."""

    def __init__(self, retry_minutes: float, stop: Stop) -> None:
        self.started = False  # Until then, a Hub that cannot be reached is the user's to mend.
        self.before_request: Callable[[], None] = lambda: None
        self._patience = retry_minutes * 60
        self._stop = stop

    def read(self, file: File, start: int, end: int) -> bytes:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        def request() -> bytes:
            wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            response = get_session().get(
                file.location,
                headers=build_hf_headers() | wanted,
                follow_redirects=True,
                timeout=30,
            )
            response.raise_for_status()
            content = (
                response.content if response.status_code == 206 else response.content[start:end]
            )
            if len(content) != end - start:
                raise ConnectionError("the answer was cut short")
            return content

        self.before_request()
        return self.retrying(request, file.location, timeout=300)

    def retrying(self, request: Callable[[], T], what: str, timeout: float) -> T:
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
            sleep=self._stop.sleep,
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retry(lambda: self._stop.call(request, timeout))
        except (Stopped, BatonError):
            raise
        except Exception as error:
            if http_status(error) and not _may_pass(error):
                raise _refusal(what, error) from error
            if has_started(error):
                raise SourceOutage(
                    f"Gave up on {what} ({_cause(error)}); datamodule.retry_minutes is "
                    f"{self._patience / 60:g}. The same command resumes once the Hub is back."
                ) from error
            raise unreachable(what, error) from error


class RemoteFile(io.RawIOBase):
    """A file on the Hub. Requests grow while reading goes forward, and stop at `until`."""

    def __init__(self, file: File, downloader: Downloader, ahead: int, until: int | None) -> None:
        self._file, self._downloader = file, downloader
        self._ahead, self._until = ahead, until or file.size
        self._position = self._buffer_start = 0
        self._buffer = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        wanted = max(0, min(len(target), self._file.size - self._position))
        filled = 0
        while filled < wanted:
            if not 0 <= self._position - self._buffer_start < len(self._buffer):
                needed = self._position + min(wanted - filled, LARGEST_REQUEST)
                end = max(needed, min(self._position + self._ahead, self._until))
                self._buffer = self._downloader.read(self._file, self._position, end)
                self._buffer_start = self._position
                self._ahead = min(2 * self._ahead, LARGEST_REQUEST)
            offset = self._position - self._buffer_start
            chunk = self._buffer[offset : offset + wanted - filled]
            target[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            self._position += len(chunk)
        return filled


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _cause(error: BaseException | None) -> str:
    return (
        f"HTTP {http_status(error)}" if http_status(error) else str(error) or type(error).__name__
    )


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if status := http_status(error):
        return status in (408, 429) or status >= 500
    return isinstance(error, Exception) and not isinstance(
        error, Stopped | BatonError | OfflineModeIsEnabled
    )


def unreachable(what: str, error: BaseException | None) -> HubUnreachable:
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
