"""Detects the format of a JSON transcript from its fields, and dispatches to its reader."""

from collections.abc import Callable, Iterator
from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.transcripts import cloud_json, whisper_json
from streamer.transcripts.json_document import JsonDocument
from streamer.transcripts.rows import Row

_REMEDY = (
    "give the JSON of Whisper, WhisperX, whisper.cpp, OpenAI, Deepgram, AssemblyAI, ElevenLabs, "
    "Amazon Transcribe or Vosk, or SegLST, with timestamps"
)


def read_json(path: Path) -> Iterator[Row]:
    try:
        document = JsonDocument(path)
        for row in _select_reader(document)(document):
            yield row._replace(
                text=_replace_surrogates(row.text),
                speaker=row.speaker and _replace_surrogates(row.speaker),
                meeting=_replace_surrogates(row.meeting),
            )
    except (ValueError, ArithmeticError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        cause = _replace_surrogates(cause).partition("\n")[0].rstrip(".")[:200]
        raise StreamerError(f"{path} is not a transcript ({cause}); {_REMEDY}.") from error


def _replace_surrogates(text: str) -> str:
    """A JSON escape can denote a lone surrogate, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def _select_reader(document: JsonDocument) -> Callable[[JsonDocument], Iterator[Row]]:
    has = document.has
    if _is_vosk(document):
        return cloud_json.read_vosk
    if _is_seglst(document):
        return cloud_json.read_seglst
    if len(document.select("")) > 1:
        raise ValueError("it has several top-level values")
    if has("results.channels.*.alternatives.*.words"):
        return cloud_json.read_deepgram
    if has("results.items", "results.channel_labels"):
        return cloud_json.read_amazon
    if _is_empty(document, "transcription") or has("transcription.*.offsets"):
        return whisper_json.read_whisper_cpp
    if has("transcripts.*.words") or (has("words.*.text") and has("words.*.type")):
        return cloud_json.read_elevenlabs
    if _is_assemblyai(document):
        return cloud_json.read_assemblyai
    text_paths = ("segments.*.text", *whisper_json.WORD_PATHS, *whisper_json.SEGMENT_WORD_PATHS)
    if _is_empty(document, "segments", "words") or has(*text_paths):
        return whisper_json.read_whisper
    fields = ", ".join(document.get_keys("")[:6]) or "that it has"
    raise ValueError(f"no known format has the fields {fields}")


def _is_empty(document: JsonDocument, *keys: str) -> bool:
    """Tell whether any of `keys` is an array, and none has items."""
    has_array = any(document.select(key, list) for key in keys)
    return has_array and not document.has(*(f"{key}.*" for key in keys))


def _is_vosk(document: JsonDocument) -> bool:
    prefix = "*." if document.has("*") else ""
    word_paths = ("result.*.word", "alternatives.*.text", "monologues.*.terms")
    if document.has(*(prefix + path for path in word_paths)):
        return True
    keys = set(document.get_keys(prefix))
    has_result = document.has(f"{prefix}result.*") or document.get_keys(f"{prefix}result")
    return bool(keys) and keys <= {"text", "partial", "result"} and not has_result


def _is_seglst(document: JsonDocument) -> bool:
    prefix = "*." if document.has("*") else ""
    has_text = document.has(f"{prefix}words") and not document.has(f"{prefix}words.*")
    return has_text and document.has(f"{prefix}start_time", f"{prefix}session_id")


def _is_assemblyai(document: JsonDocument) -> bool:
    """Its words resemble Whisper's but have integer milliseconds, so metadata must identify it."""
    has, keys = document.has, cloud_json.ASSEMBLYAI_LISTS
    has_metadata = has("audio_duration", "audio_url") or (
        has("status", "utterances") and has("words.*.confidence")
    )
    time_paths = (f"{key}.*.{field}" for key in keys for field in ("start", "end"))
    times = (time for path in time_paths for time in document.select(path, float))
    has_text = has_metadata and has(*(f"{key}.*.text" for key in keys))
    return has_text and all(time.is_integer() for time in times)
