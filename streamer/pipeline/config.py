"""Resolves a run's options: explicit values, then a resumed log, the environment and defaults."""

import os
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamer.asr.base import PhraseRecognizer, Recognizer
from streamer.asr.registry import (
    NO_RECOGNIZER,
    TWO_PASSES,
    VOSK,
    WHISPER,
    AsrConfig,
    RecognizerSpec,
    find_recognizer,
    list_recognizer_names,
)
from streamer.core.errors import MAX_CLUSTERS, StreamerError
from streamer.model_store import whisper_models
from streamer.model_store.cache import ModelUnavailableError, ProgressCallback

if TYPE_CHECKING:
    from streamer.session_log.resume import ResumeState

type PathLike = str | os.PathLike[str]

AUTO, OFF = "auto", "off"
SCORER, SPEAKER, GLOSSARY, ENROL_PREFIX = "scorer", "speaker", "glossary", "enrol:"
"""Keys of `Start.models` and `ResourcePaths.paths`, besides the engines' names."""

_DEFAULTS = {"tags": "mrda", "scorer": "neural", "commit": "balanced", "voices": AUTO}
_ENVIRONMENT_OPTIONS = (
    "recogniser",
    "vosk_model",
    "whisper_model",
    "language_model",
    "voices",
    "speaker_model",
)
"""Each is read from `STREAMER_` and its name in capitals."""
_PRESETS = {
    TWO_PASSES: (VOSK, WHISPER),
    VOSK: (VOSK, NO_RECOGNIZER),
    WHISPER: (WHISPER, NO_RECOGNIZER),
}
"""The first and second pass that each value of `recogniser` stands for."""


@dataclass(frozen=True)
class Options:
    """The options of `live` and `replay`, under the same names."""

    tags: str | None = None
    scorer: str | None = None
    commit: str | None = None
    model: PathLike | None = None
    tuning: str | None = None
    meeting: str | None = None
    mqtt: str | None = None
    log: PathLike | None = None
    resume: PathLike | None = None
    record: bool = False
    drafts: bool = False
    tracks: str | None = None
    recogniser: str | None = None
    vosk_model: PathLike | None = None
    whisper_model: PathLike | None = None
    glossary: PathLike | None = None
    voices: str | int | None = None
    speaker_model: PathLike | None = None
    enrol: Mapping[str, PathLike] | Sequence[str] = ()
    """A speech sample of each speaker: a mapping by name, or `NAME=FILE` strings."""
    enrolled: PathLike | None = None
    """The speaker embeddings that `streamer setup` saved beside a room file."""
    one_meeting: bool = False
    """Replay the files as simultaneous tracks, even if they seem to be separate meetings."""
    first_pass: str | Recognizer | None = None
    """A recognizer, a registered name or `MODULE:ATTRIBUTE`. It overrides `recogniser`."""
    second_pass: str | PhraseRecognizer | None = None
    """As `first_pass`, or "none"."""
    language_model: PathLike | None = None
    """The multilingual Whisper model that detects speech in other languages."""


def resolve_options(options: Options, resume_state: ResumeState | None = None) -> Options:
    """Return `options` with every source merged and validated.

    `recogniser` is expanded into `first_pass` and `second_pass`. A recognizer or model that no
    source names stays None, because only a default may be replaced when it is unavailable.
    """
    environment = {key: os.environ.get(f"STREAMER_{key.upper()}") for key in _ENVIRONMENT_OPTIONS}
    logged = _read_logged_options(resume_state, options) if resume_state else {}
    merged: dict[str, Any] = {}
    for layer in (_DEFAULTS, environment, logged, vars(options)):
        values = {key: value for key, value in layer.items() if value not in (None, "", (), [], {})}
        if (preset := values.pop("recogniser", None)) is not None:
            if preset not in _PRESETS:
                raise StreamerError(
                    f"There is no recogniser {preset!r:.40}; use {', '.join(_PRESETS)}, or name a "
                    "plug-in with --first-pass or --second-pass."
                )
            merged["first_pass"], merged["second_pass"] = _PRESETS[preset]
        merged |= values
    merged["voices"] = parse_voices_option(merged["voices"])
    return Options(**merged)


def parse_voices_option(value: str | int) -> str:
    if str(value) not in (AUTO, OFF, *map(str, range(1, MAX_CLUSTERS + 1))):
        raise StreamerError(
            f"The number of voices is {str(value)!r:.40}; give auto, off, or 1 to {MAX_CLUSTERS}."
        )
    return str(value)


def parse_enrol_options(options: Options) -> list[tuple[str, Path]]:
    """Return (speaker name, sample path) for each entry of `options.enrol`."""
    entries = [options.enrol] if isinstance(options.enrol, str) else options.enrol or ()
    pairs = (
        entries.items()
        if isinstance(entries, Mapping)
        else [str(entry).partition("=")[::2] for entry in entries]
    )
    for name, file in pairs:
        if not (isinstance(name, str) and name.strip() and file):
            raise StreamerError(f"Invalid --enrol value {name!r:.40}: expected NAME=FILE.")
    return [(unicodedata.normalize("NFC", n.strip()), Path(f).expanduser()) for n, f in pairs]


def resolve_asr_config(
    options: Options, on_download: ProgressCallback, on_warning: Callable[[str], None]
) -> AsrConfig:
    """Find the recognizers of resolved `options`, and download their models if necessary.

    If a default engine's model is unavailable, the other recognizer runs alone.
    """
    errors: dict[str, ModelUnavailableError] = {}
    models = {VOSK: options.vosk_model, WHISPER: options.whisper_model}

    def find(choice: str | Recognizer | None, default: str) -> RecognizerSpec | None:
        selected = default if choice is None else choice
        model = models.get(selected) if isinstance(selected, str) else None
        try:
            return find_recognizer(selected, model, on_download)
        except ModelUnavailableError as error:
            if choice or model or (options.glossary and default == WHISPER):
                raise
            errors[default] = error
            return None

    glossary = _read_glossary(options)
    first_pass, second_pass = find(options.first_pass, VOSK), None
    is_redundant = options.second_pass is None and first_pass and not first_pass.is_streaming
    if options.second_pass != NO_RECOGNIZER and not is_redundant:
        second_pass = find(options.second_pass, WHISPER)
    if second_pass and second_pass.is_streaming:
        raise StreamerError(f"{second_pass.name} cannot be a second pass: it has no `transcribe`.")
    if not first_pass:
        if not second_pass:
            raise ModelUnavailableError(" ".join(map(str, errors.values())))
        first_pass, second_pass = second_pass, None
    for error in errors.values():
        on_warning(f"{error} Continuing with {first_pass.name.capitalize()} alone.")
    has_phrase_recognizer = not (second_pass or first_pass).is_streaming
    if options.glossary and not has_phrase_recognizer:
        raise StreamerError("A glossary needs Whisper; drop --glossary or --recogniser vosk.")
    language_model_path = (
        _locate_language_model(options, on_download, on_warning) if has_phrase_recognizer else None
    )
    return AsrConfig(first_pass, second_pass, glossary, language_model_path, tuple(errors))


def _read_glossary(options: Options) -> Sequence[str]:
    if not options.glossary:
        return ()
    from streamer.asr.glossary import read_glossary  # Slow to import.

    return tuple(read_glossary(Path(options.glossary)))


def _locate_language_model(
    options: Options, on_download: ProgressCallback, on_warning: Callable[[str], None]
) -> Path | None:
    choice = options.language_model or whisper_models.LANGUAGE_MODEL
    try:
        return whisper_models.locate_model(choice, on_download)
    except ModelUnavailableError as error:
        on_warning(
            "Speech in other languages will not be detected, as the language identification "
            f"model is unavailable ({error.__cause__ or error}); run `streamer model fetch`, "
            "or set STREAMER_LANGUAGE_MODEL to a directory with openai/whisper-base."
        )
        return None


def _read_logged_options(state: ResumeState, options: Options) -> dict[str, object]:
    start, paths = state.start, state.resource_paths.paths
    resources = start.models | paths
    # Version 0.1.0 logged no recognizer, and 0.2.0 no `second_pass`.
    passes = {
        "first_pass": start.first_pass_name or VOSK,
        "second_pass": start.second_pass or (WHISPER if start.first_pass else NO_RECOGNIZER),
    }
    for key, name in passes.items():
        # A log is data, so it selects only registered recognizers, and never a module to import.
        is_known = name in (NO_RECOGNIZER, VOSK, WHISPER) or name in list_recognizer_names()
        if not is_known and getattr(options, key) is None:
            raise StreamerError(
                f"{state.log.path} was made with the recognizer {name!r:.60}, which is not "
                f"registered; name it again with --{key.replace('_', '-')}."
            )
    return passes | {
        "tags": start.tags,
        "scorer": start.scorer,
        "commit": start.commit,
        "tuning": start.tuning,
        "tracks": start.tracks,
        "model": None if options.tags or options.scorer else paths.get(SCORER),
        "vosk_model": resources.get(VOSK),
        "whisper_model": resources.get(WHISPER),
        "glossary": resources.get(GLOSSARY),
        "voices": start.voices or OFF,
        "speaker_model": resources.get(SPEAKER),
        "enrol": [value for key, value in paths.items() if key.startswith(ENROL_PREFIX)],
    }
