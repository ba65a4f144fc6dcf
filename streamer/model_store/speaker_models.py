"""Locates the speaker embedding model, downloading it from Hugging Face if necessary."""

from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.model_store.cache import (
    HUB_URL,
    ModelChoice,
    ModelUnavailableError,
    ProgressCallback,
    compute_sha256,
    get_cache_directory,
    ignore_progress,
    install_if_missing,
)

DEFAULT_MODEL = "campplus"
SIZE_BYTES = 28_281_164
SHA256 = "aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2"
REPOSITORY = "csukuangfj/speaker-embedding-models"
REVISION = "0743f301363dec56491a490f6d6cbc9d67f9a3bf"
FILENAME = "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx"


def get_cache_path() -> Path:
    return get_cache_directory() / "speaker" / f"{DEFAULT_MODEL}.onnx"


def is_valid(path: Path) -> bool:
    return path.is_file() and compute_sha256(path) == SHA256


def locate_model(choice: ModelChoice, on_progress: ProgressCallback = ignore_progress) -> Path:
    """Return the path of a custom model, or of the default, downloaded if missing or damaged."""
    if choice and choice != DEFAULT_MODEL:
        if not (custom_path := Path(choice).expanduser()).is_file():
            raise StreamerError(f"There is no speaker model at {custom_path}; name an ONNX file.")
        return custom_path.resolve()

    def install(staging_directory: Path) -> None:
        from streamer.model_store.download import download_hub_file

        download_hub_file(
            REPOSITORY, FILENAME, staging_directory, REVISION, SHA256, on_progress
        ).replace(get_cache_path())

    try:
        return install_if_missing(get_cache_path(), is_valid, install)
    except (OSError, ValueError) as error:
        raise ModelUnavailableError(
            f"Could not fetch the speaker model ({error}); download "
            f"{HUB_URL}/{REPOSITORY}/resolve/{REVISION}/{FILENAME} yourself, "
            "and name the file with --speaker-model or STREAMER_SPEAKER_MODEL."
        ) from error
