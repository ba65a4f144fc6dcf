"""Finds a recognizer by name: a built-in engine, an entry point, or `MODULE:ATTRIBUTE`."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamer.asr.base import PhraseRecognizer, Recognizer, StreamingRecognizer
from streamer.core.errors import StreamerError, check_name
from streamer.model_store import vosk_models, whisper_models
from streamer.model_store.cache import ProgressCallback, ignore_progress
from streamer.utils.resources import cache_model

if TYPE_CHECKING:
    from streamer.asr.first_pass import FirstPassRecognizer
    from streamer.asr.language import LanguageModel
    from streamer.asr.second_pass import SecondPassRecognizer

ENTRY_POINT_GROUP = "streamer.recognizers"
VOSK, WHISPER = "vosk", "whisper"
NO_RECOGNIZER = "none"
TWO_PASSES = "both"
"""The `--recogniser` preset for the default engines, and `Start.recogniser` of any two passes."""

type ModelChoice = str | os.PathLike[str]


class RecognizerSpec(NamedTuple):
    """A recognizer before it is loaded. It can be pickled unless `choice` is an instance."""

    name: str
    choice: str | Recognizer
    """The value of `--first-pass` or `--second-pass` that selects it."""
    is_streaming: bool
    path: Path | None
    """Identifies its version: a built-in engine's model directory, or a plug-in's source file."""
    model: ModelChoice | None = None
    """A built-in engine's model: a name, or a `Path` for the user's own directory."""

    def load(self, has_second_pass: bool = False) -> Recognizer:
        if not isinstance(self.choice, str):
            return self.choice
        if engine := _ENGINES.get(self.choice):
            assert self.path
            return engine.load(self.path, has_second_pass)
        return _import_plugin(self.choice)


class AsrConfig(NamedTuple):
    """The recognizers of a run."""

    first_pass: RecognizerSpec
    second_pass: RecognizerSpec | None = None
    glossary: Sequence[str] = ()
    language_model_path: Path | None = None
    unavailable: tuple[str, ...] = ()
    """The default engines that were left out, because their models could not be fetched."""

    @property
    def specs(self) -> list[RecognizerSpec]:
        return [spec for spec in (self.first_pass, self.second_pass) if spec]

    @property
    def model_paths(self) -> list[Path]:
        return [path for path in (*(s.path for s in self.specs), self.language_model_path) if path]

    def load_first_pass(self) -> FirstPassRecognizer:
        from streamer.asr.first_pass import FirstPassRecognizer

        recognizer = self.first_pass.load(has_second_pass=self.second_pass is not None)
        if self.second_pass:
            return FirstPassRecognizer(recognizer)
        return FirstPassRecognizer(recognizer, self.glossary, self._load_language_model())

    def load_second_pass(self, speakers: Sequence[str]) -> SecondPassRecognizer | None:
        if not self.second_pass:
            return None
        from streamer.asr.second_pass import SecondPassRecognizer

        recognizer = self.second_pass.load()
        assert isinstance(recognizer, PhraseRecognizer)
        return SecondPassRecognizer(
            recognizer, speakers, self.glossary, self._load_language_model()
        )

    def _load_language_model(self) -> LanguageModel | None:
        if not self.language_model_path:
            return None
        from streamer.asr.whisper import load_language_model

        return load_language_model(self.language_model_path)


class _Engine(NamedTuple):
    default_model: str
    locate_model: Callable[[ModelChoice, ProgressCallback], Path]
    load: Callable[[Path, bool], Recognizer]
    """Takes the model directory, and whether a second pass follows."""
    is_streaming: bool


def _create_vosk(directory: Path, is_first_pass: bool) -> Recognizer:
    from streamer.asr.vosk import VoskRecognizer  # The engines are slow to import.

    return VoskRecognizer(directory, is_first_pass=is_first_pass)


@cache
def _get_vosk_loader(is_first_pass: bool) -> Callable[[Path], Recognizer]:
    return cache_model(partial(_create_vosk, is_first_pass=is_first_pass))


def _load_vosk(directory: Path, has_second_pass: bool) -> Recognizer:
    return _get_vosk_loader(has_second_pass)(directory)


def _load_whisper(directory: Path, _: bool) -> Recognizer:
    from streamer.asr.whisper import load_whisper

    return load_whisper(directory)


_ENGINES = {
    VOSK: _Engine(vosk_models.DEFAULT_MODEL, vosk_models.locate_model, _load_vosk, True),
    WHISPER: _Engine(
        whisper_models.DEFAULT_MODEL, whisper_models.locate_model, _load_whisper, False
    ),
}


def list_recognizer_names() -> list[str]:
    return [*_ENGINES, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - _ENGINES.keys())]


def find_recognizer(
    choice: str | Recognizer,
    model: ModelChoice | None = None,
    on_download: ProgressCallback = ignore_progress,
) -> RecognizerSpec:
    """Resolve `choice`. For a built-in engine, locate `model`, and download it if necessary."""
    if isinstance(choice, str) and (engine := _ENGINES.get(choice)):
        path = engine.locate_model(model or engine.default_model, on_download)
        is_directory = model and (directory := Path(model).expanduser()).is_dir()
        model = directory.resolve() if is_directory else os.fspath(model or engine.default_model)
        return RecognizerSpec(choice, choice, engine.is_streaming, path, model)
    recognizer = _import_plugin(choice) if isinstance(choice, str) else _check_plugin(choice)
    source_file = getattr(inspect.getmodule(type(recognizer)), "__file__", None)
    source_path = Path(source_file) if source_file and os.path.isfile(source_file) else None
    is_streaming = isinstance(recognizer, StreamingRecognizer)
    return RecognizerSpec(recognizer.name, choice, is_streaming, source_path)


@cache
def _import_plugin(choice: str) -> Recognizer:
    """The attribute may be a recognizer, or a class or function that creates one."""
    entry_point = next(iter(entry_points(group=ENTRY_POINT_GROUP, name=choice)), None)
    if not entry_point and ":" not in choice:
        raise StreamerError(
            f"There is no recognizer {choice!r:.60}; use {', '.join(list_recognizer_names())}, "
            "or MODULE:ATTRIBUTE."
        )
    if not entry_point and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that it cannot shadow an installed module.
    try:
        target = entry_point.load() if entry_point else pkgutil.resolve_name(choice)
        recognizer = target() if inspect.isclass(target) or inspect.isroutine(target) else target
    except Exception as error:
        raise StreamerError(
            f"Could not load the recognizer {choice!r:.60} ({type(error).__name__}: {error})."
        ) from error
    return _check_plugin(recognizer)


def _check_plugin(recognizer: object) -> Recognizer:
    is_valid = isinstance(recognizer, PhraseRecognizer | StreamingRecognizer)
    if not is_valid or inspect.isclass(recognizer):
        raise StreamerError(
            f"{recognizer!r:.60} is not a recognizer; expected an instance with `name`, and "
            "`transcribe` or `create_stream`."
        )
    assert isinstance(recognizer, PhraseRecognizer | StreamingRecognizer)
    if not isinstance(recognizer.name, str) or recognizer.name in (NO_RECOGNIZER, TWO_PASSES):
        raise StreamerError(f"Invalid recognizer name {recognizer.name!r:.40}; choose another.")
    check_name(recognizer.name, "recognizer")
    return recognizer
