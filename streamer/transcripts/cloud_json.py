"""Readers for the JSON of Deepgram, AssemblyAI, ElevenLabs, Amazon Transcribe, Vosk and SegLST."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from streamer.transcripts.json_document import JsonDocument
from streamer.transcripts.rows import (
    JsonText,
    Row,
    assign_speakers,
    create_row,
    get_first_text,
    parse_clock_time,
    parse_seconds,
)

ASSEMBLYAI_LISTS = ("words", "utterances", "sentences", "paragraphs")


class _Item(Struct):
    """A word or a group of words. Each format uses a subset of these fields."""

    word: JsonText = None
    punctuated_word: JsonText = None
    text: JsonText = None
    start: Any = None
    end: Any = None
    type: JsonText = None
    speaker: JsonText = None
    speaker_id: JsonText = None
    channel: JsonText = None
    channel_index: JsonText = None
    words: list[_Item | None] | None = None

    def to_row(self, text: str | None, speaker: str | None, units_per_second: int = 1) -> Row:
        start, end = (parse_seconds(time, units_per_second) for time in (self.start, self.end))
        return Row(text or "", start, end, speaker)

    def get_words(self) -> list[_Item]:
        return [word for word in self.words or () if word]


class _DeepgramChannel(Struct):
    alternatives: list[_Item | None] | None = None


def read_deepgram(document: JsonDocument) -> Iterator[Row]:
    channels = list(document.convert_values("results.channels.*", _DeepgramChannel))
    for index, channel in enumerate(channels):
        for word in next(filter(None, channel.alternatives or ()), _Item()).get_words():
            speaker = get_first_text(word.speaker)
            if len(channels) > 1:  # Each channel numbers its speakers from zero.
                speaker = f"channel {index}" + (f" speaker {speaker}" if speaker else "")
            yield word.to_row(get_first_text(word.punctuated_word, word.word), speaker)


def read_assemblyai(document: JsonDocument) -> Iterator[Row]:
    keys = [key for key in ASSEMBLYAI_LISTS if document.has(f"{key}.*.text")]
    key = max(keys, key=lambda key: document.has(f"{key}.*.speaker"))
    for group in document.convert_values(f"{key}.*", _Item):
        for word in group.get_words() or [group]:
            speaker = get_first_text(word.speaker, group.speaker, word.channel, group.channel)
            row = word.to_row(get_first_text(word.text), speaker, units_per_second=1000)
            yield row._replace(is_phrase=key != "words" and word is group)


def read_elevenlabs(document: JsonDocument) -> Iterator[Row]:
    names = next(document.convert_values("speaker_names", dict[str, str | None]), {})
    path = "transcripts.*" if document.has("transcripts.*") else ""
    transcripts = list(document.convert_values(path, _Item))
    for index, transcript in enumerate(transcripts):
        for word in transcript.get_words():
            if word.type not in ("spacing", "audio_event"):
                channel = index if len(transcripts) > 1 else word.channel_index
                channel_name = None if channel is None else f"channel {channel}"
                name = names.get(str(word.speaker_id))
                speaker = get_first_text(name, word.speaker_id, word.speaker, channel_name)
                yield word.to_row(get_first_text(word.text), speaker)


class _AmazonAlternative(Struct):
    content: JsonText = None


class _AmazonItem(Struct):
    """A word, a punctuation mark or a speaker turn. Its times are strings, in seconds."""

    alternatives: list[_AmazonAlternative] = []
    start_time: Any = None
    end_time: Any = None
    type: str | None = None
    speaker_label: JsonText = None
    channel_label: JsonText = None

    def to_row(self, channel: str | None = None) -> Row:
        text = get_first_text(*(alternative.content for alternative in self.alternatives)) or ""
        times = parse_seconds(self.start_time), parse_seconds(self.end_time)
        speaker = get_first_text(self.speaker_label, self.channel_label, channel)
        return Row(text, *times, speaker, is_continuation=self.type == "punctuation")


class _AmazonChannel(Struct):
    items: list[_AmazonItem | None] | None = None


def read_amazon(document: JsonDocument) -> Iterator[Row]:
    path = "results.channel_labels.channels.*"
    if document.has(f"{path}.items.*") and not document.has("results.speaker_labels"):
        return (
            item.to_row(f"ch_{index}")
            for index, channel in enumerate(document.convert_values(path, _AmazonChannel))
            for item in filter(None, channel.items or ())
        )
    words = document.convert_values("results.items.*", _AmazonItem)
    turns = document.convert_values("results.speaker_labels.segments.*", _AmazonItem)
    return assign_speakers(map(_AmazonItem.to_row, words), map(_AmazonItem.to_row, turns))


class _VoskResult(Struct):
    """A partial result has none of these fields. `vosk-transcriber` writes words as `terms`."""

    text: JsonText = None
    result: list[_Item] = []
    terms: list[_Item] = []
    alternatives: list[_VoskResult] = []


def read_vosk(document: JsonDocument) -> Iterator[Row]:
    path = next(filter(document.has, ("monologues.*", "*")), "")
    for result in document.convert_values(path, _VoskResult):
        best = next(iter(result.alternatives), result)
        if words := best.result or best.terms:
            yield from (word.to_row(get_first_text(word.word, word.text), None) for word in words)
        elif text := get_first_text(best.text):
            yield Row(text, None, None, is_phrase=True)


class _SeglstSegment(Struct):
    session_id: JsonText = None
    speaker: JsonText = None
    start_time: Any = None
    end_time: Any = None
    words: JsonText = None


def read_seglst(document: JsonDocument) -> Iterator[Row]:
    for segment in document.convert_values("*" if document.has("*") else "", _SeglstSegment):
        if text := get_first_text(segment.words):
            times = parse_clock_time(segment.start_time), parse_clock_time(segment.end_time)
            meeting = get_first_text(segment.session_id) or ""
            yield create_row(text, *times, get_first_text(segment.speaker), meeting)
