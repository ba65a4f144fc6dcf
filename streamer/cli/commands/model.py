"""The `model` command."""

from argparse import Namespace
from pathlib import Path

from streamer.cli.console import show_download_progress
from streamer.cli.main import print_message
from streamer.core.errors import StreamerError
from streamer.model_store import speaker_models, vosk_models, whisper_models
from streamer.model_store.cache import ModelUnavailableError, get_cache_directory

_DEFAULT_MODELS = (
    vosk_models.DEFAULT_MODEL,
    whisper_models.DEFAULT_MODEL,
    speaker_models.DEFAULT_MODEL,
    whisper_models.LANGUAGE_MODEL,
)


def run_model(arguments: Namespace) -> None:
    if arguments.action == "list":
        _print_models()
        return
    errors = []
    for name in [arguments.name] if arguments.name else _DEFAULT_MODELS:
        try:
            print(_fetch_model(name))
        except ModelUnavailableError as error:
            errors.append(str(error))
    if errors:
        raise StreamerError(" ".join(errors))


def _fetch_model(name: str) -> Path:
    is_vosk = name.startswith("vosk") or vosk_models.is_model(Path(name).expanduser())
    with show_download_progress() as on_download:
        if name == speaker_models.DEFAULT_MODEL:
            return speaker_models.locate_model(name, on_download)
        try:
            return (vosk_models if is_vosk else whisper_models).fetch_model(name, on_download)
        except vosk_models.UncheckedModelError as error:
            print_message(str(error))
            return get_cache_directory() / name


def _print_row(name: str, size: str, is_damaged: bool, is_cached: bool, description: str) -> None:
    print(
        f"  {name:30}{size:>7}  {'damaged' if is_damaged else 'fetched' * is_cached:9}{description}"
    )


def _print_models() -> None:
    print("Vosk, the first pass:")
    for name, vosk in vosk_models.KNOWN_MODELS.items():
        is_cached = vosk_models.is_model(get_cache_directory() / name)
        _print_row(name, vosk.size, vosk_models.is_damaged(name), is_cached, vosk.description)
    print("Whisper, the second pass:")
    for name, whisper in whisper_models.KNOWN_MODELS.items():
        _print_row(name, whisper.size, False, whisper_models.is_cached(name), whisper.description)
    print("The speaker embedding model, for diarization:")
    path, size = speaker_models.get_cache_path(), f"{speaker_models.SIZE_BYTES / 1e6:.0f} MB"
    is_damaged = path.exists() and not speaker_models.is_valid(path)
    _print_row(speaker_models.DEFAULT_MODEL, size, is_damaged, path.exists(), "3D-Speaker's CAM++")
    print(f"Models are cached in {get_cache_directory()}")
