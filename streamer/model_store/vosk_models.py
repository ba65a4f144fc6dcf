"""Locates a Vosk model, downloading it from its publisher if necessary."""

import os
import zipfile
from itertools import count
from pathlib import Path

import msgspec

from streamer.core.errors import StreamerError
from streamer.model_store.cache import (
    ModelChoice,
    ModelSpec,
    ModelUnavailableError,
    ProgressCallback,
    compute_file_digest,
    get_cache_directory,
    ignore_progress,
    install_if_missing,
    read_manifest,
    verify_manifest,
    write_manifest,
)

DEFAULT_MODEL = "vosk-model-small-en-us-0.15"
_PUBLISHER_URL = "https://alphacephei.com/vosk/models"
_MANIFEST_NAME = "streamer-manifest.json"
"""It is absent from a model that was unzipped manually."""


KNOWN_MODELS = {
    DEFAULT_MODEL: ModelSpec(
        "40 MB",
        "the default, and the one used for all published results",
        "30f26242c4eb449f948e42cb302dd7a686cb29a3423a8367f99ff41780942498",
    ),
    "vosk-model-en-us-0.22-lgraph": ModelSpec("128 MB", "fewer errors by its publisher's figures"),
    "vosk-model-en-us-0.22": ModelSpec(
        "1.8 GB", "the publisher's most accurate; needs much memory"
    ),
}


class UncheckedModelError(ModelUnavailableError):
    """A cached model has no manifest, and could not be downloaded again for comparison."""


def is_model(directory: Path) -> bool:
    return (directory / "am/final.mdl").is_file() and (directory / "conf/model.conf").is_file()


def is_damaged(name: str) -> bool:
    """Return whether a cached model has a missing or truncated file, without reading the files."""
    directory = get_cache_directory() / name
    if not is_model(directory):
        return any(directory.glob("*"))
    return any(
        not path.is_file() or path.stat().st_size < digest.size
        for path, digest in read_manifest(directory / _MANIFEST_NAME).items()
    )


def locate_model(choice: ModelChoice, on_progress: ProgressCallback = ignore_progress) -> Path:
    """Return the directory of a model given by name or path, downloading it on first use."""
    choice = os.fspath(choice or DEFAULT_MODEL)
    if custom_directory := _find_custom_model(choice):
        return custom_directory
    directory = get_cache_directory() / choice
    if is_damaged(choice):
        raise StreamerError(
            f"The Vosk model in {directory} is damaged; run `streamer model fetch {choice}`."
        )
    return directory if is_model(directory) else fetch_model(choice, on_progress)


def fetch_model(choice: str, on_progress: ProgressCallback) -> Path:
    """Like `locate_model`, but verify the checksums of a cached model, and repair it."""
    if custom_directory := _find_custom_model(choice):
        return custom_directory
    base_url = os.environ.get("STREAMER_VOSK_MIRROR", _PUBLISHER_URL).rstrip("/")
    directory = get_cache_directory() / choice

    def install(staging_directory: Path) -> None:
        with zipfile.ZipFile(
            _download_archive(base_url, choice, staging_directory, on_progress)
        ) as archive:
            archive.extractall(staging_directory)
        _install_files(staging_directory / choice, directory)

    try:
        return install_if_missing(
            directory, lambda path: verify_manifest(path / _MANIFEST_NAME), install
        )
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        if is_model(directory) and not read_manifest(directory / _MANIFEST_NAME):
            raise UncheckedModelError(
                f"The model in the cache was not checked, as it could not be fetched again "
                f"({error}); if it does not work, run this again with a connection."
            ) from error
        raise ModelUnavailableError(
            f"Could not fetch the Vosk model ({error}); download {base_url}/{choice}.zip yourself, "
            "unzip it, and name the directory with --vosk-model or STREAMER_VOSK_MODEL."
        ) from error


def _find_custom_model(choice: str) -> Path | None:
    """Return a user-managed directory, which is never modified, or None for a cached model."""
    given_path, cached_path = Path(choice).expanduser(), get_cache_directory() / choice
    is_managed = choice in KNOWN_MODELS and not cached_path.is_symlink()
    # Unzipping often nests the model in a directory of the same name.
    for directory in (given_path, given_path / given_path.name, cached_path):
        if is_model(directory) and not (
            is_managed and directory.resolve() == cached_path.resolve()
        ):
            return directory
    if is_managed:
        return None
    if choice in KNOWN_MODELS:
        raise StreamerError(f"{cached_path} links to an incomplete Vosk model; fix or remove it.")
    raise StreamerError(
        f"{choice} is neither a directory with a Vosk model (am/final.mdl and conf/model.conf) "
        "nor a model's name; `streamer model list` shows the names."
    )


def _install_files(extracted: Path, directory: Path) -> None:
    """Move the files into `directory`. A differing file may be a user edit, so it is renamed."""
    digests = write_manifest(extracted / _MANIFEST_NAME)
    if not directory.exists():
        extracted.rename(directory)
        return
    # The manifest is moved first, so that an interrupted repair is detected as damage.
    (extracted / _MANIFEST_NAME).replace(directory / _MANIFEST_NAME)
    for name, digest in digests.items():
        if (path := directory / name).is_file() and compute_file_digest(path) == digest:
            continue
        if path.exists():
            backup_paths = (Path(f"{path}.replaced-{number}") for number in count(1))
            path.rename(next(backup for backup in backup_paths if not backup.exists()))
        path.parent.mkdir(parents=True, exist_ok=True)
        (extracted / name).rename(path)


class _ModelListEntry(msgspec.Struct):
    name: str
    md5: str = ""


def _download_archive(
    base_url: str, name: str, directory: Path, on_progress: ProgressCallback
) -> Path:
    from streamer.model_store.download import download_url

    if sha256 := KNOWN_MODELS[name].sha256:
        checksum = f"sha256:{sha256}"
    else:  # No checksum is pinned, so use the publisher's.
        listing = download_url(f"{base_url}/model-list.json", directory).read_bytes()
        entries = msgspec.json.decode(listing, type=list[_ModelListEntry])
        checksum = "md5:" + next((model.md5 for model in entries if model.name == name), "")
    return download_url(f"{base_url}/{name}.zip", directory, checksum, on_progress)
