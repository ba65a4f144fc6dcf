"""Model downloads: huggingface_hub for the hub, and pooch for any other URL.

Both use httpx2, which trusts the system's certificate store or `SSL_CERT_FILE`. This module is slow
to import, so callers import it only when a model is not in the cache.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import httpx2
import pooch
import tenacity
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from tqdm import tqdm

from streamer.model_store.cache import HUB_URL, ProgressCallback, ignore_progress

_TIMEOUT = httpx2.Timeout(10, connect=4)
_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_ATTEMPTS = 6
_MAX_RETRY_DELAY_S = 60

# Set as constants, because the library reads its environment variables only on its first import.
constants.HF_HUB_DISABLE_TELEMETRY = True
constants.HF_HUB_DISABLE_XET = True  # Xet is a separate client, with its own TLS and log files.
# This setting overrides any `etag_timeout` argument, and a very large value overflows the socket's.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 600)
pooch.get_logger().setLevel(logging.WARNING)


class DownloadError(OSError):
    """The message is a short cause, for use inside a longer error message."""


class RemoteFileNotFoundError(DownloadError):
    """The server answered with status 404."""


def _is_transient(error: BaseException) -> bool:
    """An unreachable server is not retried, so that an offline run starts without delay."""
    if isinstance(error, httpx2.HTTPStatusError | errors.HfHubHTTPError):
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(error, httpx2.TransportError) and not isinstance(error, _CONNECT_ERRORS)


def _get_retry_delay_s(state: tenacity.RetryCallState) -> float:
    """Return the server's `Retry-After`, or else an exponential backoff."""
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    retry_after = "" if response is None else response.headers.get("Retry-After", "")
    delay_s = int(retry_after) if retry_after.isdecimal() else 2 ** (state.attempt_number - 2)
    return min(delay_s, _MAX_RETRY_DELAY_S)


_retry_transient_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    wait=_get_retry_delay_s,
    stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
    reraise=True,
)


@contextmanager
def _translate_errors(filename: str) -> Iterator[None]:
    """Raise `DownloadError` in place of the libraries' errors, which span many lines."""
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError("HF_HUB_OFFLINE is set") from error
    except (httpx2.HTTPStatusError, errors.HfHubHTTPError) as error:
        status = error.response.status_code
        error_type = RemoteFileNotFoundError if status == 404 else DownloadError
        hint = ", which is missing or needs a valid HF_TOKEN" if status == 401 else ""
        raise error_type(f"status {status} for {filename}{hint}") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise DownloadError(f"{type(error).__name__}: {error}") from error


def download_hub_file(
    repository: str,
    filename: str,
    directory: Path,
    revision: str = "main",
    sha256: str | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Download `filename` into `directory`, and return its path. Sends `HF_TOKEN` if set."""
    endpoint = (os.environ.get("HF_ENDPOINT") or HUB_URL).rstrip("/")

    class ProgressAdapter(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_progress(int(self.n), int(self.total or 0) or None)

    @_retry_transient_errors
    def download() -> str:
        # `hf_hub_download` alone retries an unreachable server for 23 s or more.
        url = hf_hub_url(repository, filename, revision=revision, endpoint=endpoint)
        get_hf_file_metadata(url, endpoint=endpoint, timeout=_TIMEOUT.read)
        return hf_hub_download(
            repository,
            filename,
            revision=revision,
            endpoint=endpoint,
            local_dir=directory,
            force_download=True,
            tqdm_class=ProgressAdapter,
        )

    with _translate_errors(filename):
        path = Path(download())
    if sha256 and pooch.file_hash(str(path)) != sha256:
        path.unlink()
        raise DownloadError(f"the checksum of {filename} is wrong")
    return path


def download_url(
    url: str,
    directory: Path,
    checksum: str | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> Path:
    """Download `url` into `directory`, and return its path. `checksum` is `ALGORITHM:DIGEST`."""
    filename = url.rpartition("/")[2]

    def download(url: str, path: str, *_: object, **__: object) -> None:
        with _translate_errors(filename), open(path, "wb") as file:
            _append_remaining_bytes(url, file, on_progress)

    try:
        return Path(pooch.retrieve(url, checksum, filename, directory, downloader=download))
    except ValueError as error:
        raise DownloadError(f"the checksum of {filename} is wrong") from error


@_retry_transient_errors
def _append_remaining_bytes(url: str, file: IO[bytes], on_progress: ProgressCallback) -> None:
    """Replaces pooch's own downloader, which cannot resume and trusts only certifi."""
    headers = {"Accept-Encoding": "identity"}
    if file.tell():
        headers["Range"] = f"bytes={file.tell()}-"
    with httpx2.stream(
        "GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True
    ) as response:
        if response.raise_for_status().status_code != httpx2.codes.PARTIAL_CONTENT:
            file.truncate(file.seek(0))
        length = response.headers.get("Content-Length")
        total = file.tell() + int(length) if length else None
        for chunk in response.iter_bytes():
            file.write(chunk)
            on_progress(file.tell(), total)
