"""The model cache: its directory, locked installation, and checksum manifests."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from streamer.core.errors import StreamerError

HUB_URL = "https://huggingface.co"

type ModelChoice = str | os.PathLike[str] | None
"""A model's name or path. None selects the default."""
type ProgressCallback = Callable[[int, int | None], None]
"""Receives the number of bytes downloaded, and the total if it is known."""


class ModelUnavailableError(StreamerError):
    """The model is not in the cache, and could not be downloaded."""


class ModelSpec(NamedTuple):
    size: str
    """The size of the download, for display."""
    description: str
    sha256: str | None = None
    """The checksum of the archive (Vosk) or of the weights (Whisper)."""
    revision: str = "main"


class FileDigest(NamedTuple):
    size: int
    sha256: str


def ignore_progress(downloaded_bytes: int, total_bytes: int | None) -> None:
    pass


def get_cache_directory() -> Path:
    return Path(os.environ.get("STREAMER_CACHE") or platformdirs.user_cache_dir("streamer"))


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_digest(path: Path) -> FileDigest:
    return FileDigest(path.stat().st_size, compute_sha256(path))


def write_manifest(manifest_path: Path) -> dict[str, FileDigest]:
    """Store and return the digest of each file under the manifest's directory, by relative path."""
    directory = manifest_path.parent
    paths = filter(Path.is_file, directory.rglob("*"))
    digests = {path.relative_to(directory).as_posix(): compute_file_digest(path) for path in paths}
    manifest_path.write_bytes(msgspec.json.encode(digests))
    return digests


def read_manifest(manifest_path: Path) -> dict[Path, FileDigest]:
    """Return the digests by full path, or none if the manifest is missing or damaged."""
    try:
        digests = msgspec.json.decode(manifest_path.read_bytes(), type=dict[str, FileDigest])
    except OSError, ValueError:
        return {}
    return {manifest_path.parent / name: digest for name, digest in digests.items()}


def verify_manifest(manifest_path: Path, checksums: bool = True) -> bool:
    """Return whether the manifest exists, and each file has its size and optionally checksum."""
    digests = read_manifest(manifest_path)
    return bool(digests) and all(
        path.is_file()
        and path.stat().st_size == size
        and (not checksums or compute_sha256(path) == sha256)
        for path, (size, sha256) in digests.items()
    )


def install_if_missing(
    target: Path, is_valid: Callable[[Path], bool], install: Callable[[Path], object]
) -> Path:
    """Return `target`, after calling `install` with an empty staging directory if it is not valid.

    A file lock excludes other processes. The staging directory has a fixed name, so that the next
    installation removes what a killed one left.
    """
    if is_valid(target):  # Checked before locking, as the cache may be read-only.
        return target
    from filelock import FileLock  # Slow to import, and seldom needed.

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        staging_directory = Path(f"{target}.download")
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            if not is_valid(target):
                install(staging_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return target


def fetch_hub_file(repository: str, filename: str) -> Path:
    """Return the cached path of a file of the main branch, downloading it on first use."""
    path = get_cache_directory() / "hub" / repository / filename

    def install(staging_directory: Path) -> None:
        from streamer.model_store.download import download_hub_file

        download_hub_file(repository, filename, staging_directory).replace(path)

    return install_if_missing(path, Path.is_file, install)
