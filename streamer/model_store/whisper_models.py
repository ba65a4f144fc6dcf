"""Locates a Whisper model, downloading it from Hugging Face and converting it if necessary."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.model_store.cache import (
    HUB_URL,
    ModelChoice,
    ModelSpec,
    ModelUnavailableError,
    ProgressCallback,
    get_cache_directory,
    ignore_progress,
    install_if_missing,
    verify_manifest,
    write_manifest,
)

DEFAULT_MODEL = "base.en"
LANGUAGE_MODEL = "base"
"""The multilingual model for language identification. `tiny` misclassifies far-field English."""
_WEIGHTS_FILE = "model.safetensors"
_SOURCE_FILES = (_WEIGHTS_FILE, "config.json", "tokenizer.json")
_CONVERTED_FILES = ("model.bin", "config.json", "tokenizer.json")
_MANIFEST_NAME = "contents.json"
_SHORT_NAME = re.compile(r"(tiny|base|small|medium)(\.en)?|large(-v\d(-turbo)?)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


KNOWN_MODELS = {
    "tiny.en": ModelSpec(
        "151 MB",
        "for a slow machine",
        "db59695928ded6043adaef491a53ef4e12da9611184d77c53baa691a60b958ad",
        "87c7102498dcde7456f24cfd30239ca606ed9063",
    ),
    DEFAULT_MODEL: ModelSpec(
        "290 MB",
        "the default",
        "d4dd5542fd6a1d35639e21384238f3bfe6c557c849d392b5905d33ee29e71db5",
        "911407f4214e0e1d82085af863093ec0b66f9cd6",
    ),
    "base": ModelSpec(
        "290 MB",
        "multilingual; detects speech that is not English",
        "07cadb9f25677c8d50df603e66a98fbd842cce45047139baeb16e6219a1e807b",
        "e37978b90ca9030d5170a5c07aadb050351a65bb",
    ),
    "small.en": ModelSpec(
        "967 MB",
        "fewer errors, for three times the CPU",
        "6014ac49b506df900f66f4aca6b0801eed7245594ace97bcaf73e0ae5b863066",
        "e8727524f962ee844a7319d92be39ac1bd25655a",
    ),
}
"""A converted model is about a quarter of the size of its download."""


def locate_model(
    choice: ModelChoice, on_progress: ProgressCallback = ignore_progress, checksums: bool = False
) -> Path:
    """Return the directory of a converted model, downloading and converting it if necessary.

    A cached model is replaced if a file has the wrong size or, with `checksums`, content.
    """
    source = _resolve_source(choice)
    if _has_files(source, _CONVERTED_FILES):
        return Path(source)
    directory = _get_cache_path(source)
    try:
        return install_if_missing(
            directory,
            lambda path: verify_manifest(path / _MANIFEST_NAME, checksums),
            lambda staging_directory: _install_model(
                source, directory, staging_directory, on_progress
            ),
        )
    except (OSError, ValueError) as error:
        raise ModelUnavailableError(
            f"Could not fetch the Whisper model ({error}); download {', '.join(_SOURCE_FILES)} "
            f"and generation_config.json from {HUB_URL}/{source} yourself, and name their "
            "directory with --whisper-model or STREAMER_WHISPER_MODEL."
            if isinstance(source, str)
            else f"Could not convert the Whisper model in {source} ({error}); check its files, "
            f"and that {directory.parent} is writable."
        ) from error


def fetch_model(choice: ModelChoice, on_progress: ProgressCallback = ignore_progress) -> Path:
    """Like `locate_model`, but verify the checksums of a cached model."""
    return locate_model(choice, on_progress, checksums=True)


def is_cached(choice: ModelChoice) -> bool:
    source = _resolve_source(choice)
    return _has_files(source, _CONVERTED_FILES) or verify_manifest(
        _get_cache_path(source) / _MANIFEST_NAME, checksums=False
    )


def _resolve_source(choice: ModelChoice) -> Path | str:
    """Return a local model directory, or a Hugging Face repository ID."""
    name = os.fspath(choice or DEFAULT_MODEL)
    directory = Path(os.path.expanduser(name))
    if _has_files(directory, _CONVERTED_FILES) or _has_files(directory, _SOURCE_FILES):
        return directory
    if _SHORT_NAME.fullmatch(name):
        return f"openai/whisper-{name}"
    if _HUB_ID.fullmatch(name) and not os.path.exists(directory):
        return name
    raise StreamerError(
        f"{name} is neither a directory with a Whisper model ({', '.join(_SOURCE_FILES)}) "
        "nor a model's name; `streamer model list` shows the names."
    )


def _has_files(source: Path | str, filenames: tuple[str, ...]) -> bool:
    return isinstance(source, Path) and all(
        os.path.isfile(source / filename) for filename in filenames
    )


def _get_cache_path(source: Path | str) -> Path:
    if isinstance(source, str):
        return get_cache_directory() / "whisper" / source.replace("/", "--")
    stats = [(source / filename).stat() for filename in _SOURCE_FILES]
    identity = repr((source.resolve(), [(stat.st_size, stat.st_mtime_ns) for stat in stats]))
    return get_cache_directory() / "whisper" / hashlib.sha256(identity.encode()).hexdigest()[:16]


def _install_model(
    source: Path | str, directory: Path, staging_directory: Path, on_progress: ProgressCallback
) -> None:
    (converted := staging_directory / "converted").mkdir()
    if isinstance(source, str):
        _download_files(source, staging_directory, on_progress)
    _convert_model(staging_directory if isinstance(source, str) else source, converted)
    write_manifest(converted / _MANIFEST_NAME)
    if directory.exists():
        directory.rename(staging_directory / "damaged")
    converted.rename(directory)


def _download_files(hub_id: str, directory: Path, on_progress: ProgressCallback) -> None:
    from streamer.model_store.download import RemoteFileNotFoundError, download_hub_file

    spec = KNOWN_MODELS.get(hub_id.removeprefix("openai/whisper-"))
    revision, sha256 = (spec.revision, spec.sha256) if spec else ("main", None)
    for name in ("config.json", "tokenizer.json", "generation_config.json"):
        try:
            download_hub_file(hub_id, name, directory, revision)
        except RemoteFileNotFoundError:
            if spec or name in _SOURCE_FILES:
                raise
    download_hub_file(hub_id, _WEIGHTS_FILE, directory, revision, sha256, on_progress)


def _convert_model(source: Path, target: Path) -> None:
    """Use a subprocess to release the memory, which is several times the model's size."""
    script = Path(__file__).parents[1] / "asr" / "whisper_conversion.py"
    command = [sys.executable, "-P", str(script), str(source), str(target)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        stderr_text = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(stderr_text or "the conversion process was killed")
