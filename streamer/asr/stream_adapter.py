"""Runs a `PhraseRecognizer` as the only pass, on one VAD segment at a time."""

from collections.abc import Sequence

import numpy as np

from streamer.asr.base import PhraseRecognizer, wrap_plugin_errors
from streamer.asr.hallucination_filters import contains_speech
from streamer.asr.language import NEUTRAL_CONFIDENCE, LanguageDetector, LanguageModel, Utterance
from streamer.asr.second_pass import BUFFER_HISTORY_S, PhraseTranscriber, ScoredWords
from streamer.audio.buffer import AudioBuffer
from streamer.audio.prosody import ProsodyExtractor
from streamer.audio.vad import ResidueDetector, is_crosstalk
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.types import (
    CHUNK_S,
    CHUNK_SAMPLES,
    SAMPLE_RATE,
    Phrase,
    RecognitionUpdate,
    Samples,
    Word,
)

MAX_SEGMENT_S = 10.0
"""A segment of this duration is split at its energy minimum."""
_SPLIT_SEARCH_CHUNKS = 40
_SPLIT_STEP_SAMPLES = CHUNK_SAMPLES // 5
_GATE_PADDING_S = 0.5
"""The gate's pre-roll and hangover, which a segment includes."""
_MAX_NOISE_S = 2.0
"""A shorter segment without words is treated as noise, not as another language."""


class StreamAdapter:
    """One channel's `ChannelRecognizer`. Speech in another language gets no words."""

    def __init__(
        self,
        speaker: str,
        recognizer: PhraseRecognizer,
        glossary: Sequence[str] = (),
        language_model: LanguageModel | None = None,
    ) -> None:
        self._speaker, self._recognizer, self._prosody = speaker, recognizer, ProsodyExtractor()
        self._transcriber = PhraseTranscriber(recognizer, glossary, is_only_pass=True)
        self._language_detector = LanguageDetector(language_model) if language_model else None
        self._audio, self._other_audio = AudioBuffer(), AudioBuffer()
        self._residue_detector = ResidueDetector()
        self._previous_words: list[Word] = []
        self._segment_start: float | None = None

    def accept_audio(self, chunk: SpeechChunk) -> RecognitionUpdate | None:
        self._audio.append_chunk(chunk)
        if chunk.loudest_other_channel:
            self._other_audio.append_chunk(chunk.loudest_other_channel)
        now, update = self._audio.end, None
        if self._segment_start is None:
            self._segment_start = chunk.first_sample / SAMPLE_RATE
            update = RecognitionUpdate(self._speaker, now, pending_speech_start=self._segment_start)
        if chunk.is_last:
            return self.finish(now)
        if now - self._segment_start >= MAX_SEGMENT_S:
            return self._recognize_segment(self._segment_start, now, self._find_split_time())
        return update

    def finish(self, now: float) -> RecognitionUpdate | None:
        if self._segment_start is None:
            return None
        return self._recognize_segment(self._segment_start, now, None)

    def _recognize_segment(
        self, start: float, now: float, split_time: float | None
    ) -> RecognitionUpdate:
        audio, non_english_span = self._audio, None
        end = audio.end if split_time is None else split_time
        words: tuple[Word, ...] = ()
        samples, other = audio.get_samples(start, end), self._other_audio.get_samples(start, end)
        is_residue = self._residue_detector.is_residue(samples, other)
        if not is_residue and not is_crosstalk(samples, other) and contains_speech(samples):
            phrase = Phrase(self._speaker, start, end, (), start, end)
            with wrap_plugin_errors(self._recognizer):
                result = self._transcriber.transcribe(phrase, audio, self._previous_words)
            audio.discard_before(end - BUFFER_HISTORY_S)
            recent_words = (w for w in self._previous_words if w.end > audio.start)
            self._previous_words = [*recent_words, *(words := tuple(result.words or ()))]
            if self._is_non_english(phrase, samples, result):
                words, non_english_span = (), (start, end)
        if words:
            self._residue_detector.add_speech(samples)
        self._other_audio.discard_before(end)
        acoustics = tuple(
            self._prosody.extract_features(audio.get_samples(w.start, w.end)) for w in words
        )
        self._segment_start = split_time
        return RecognitionUpdate(
            self._speaker, now, words, acoustics, split_time, not_english=non_english_span
        )

    def _is_non_english(self, phrase: Phrase, samples: Samples, result: ScoredWords) -> bool:
        is_noise = not result.words and phrase.end - phrase.start < _MAX_NOISE_S
        if not self._language_detector or is_noise:
            return False
        speech_end = max(phrase.end - _GATE_PADDING_S, phrase.start)
        return self._language_detector.is_non_english(
            Utterance(
                phrase.start,
                speech_end,
                samples,
                len(result.words or ()),
                NEUTRAL_CONFIDENCE if result.confidence is None else result.confidence,
                has_probabilities=result.confidence is not None,
            )
        )

    def _find_split_time(self) -> float:
        """Return the center of the quietest recent 0.2 s, which is longer than a stop closure."""
        start = self._audio.end - _SPLIT_SEARCH_CHUNKS * CHUNK_S
        samples = self._audio.get_samples(start, self._audio.end)
        powers = samples.reshape(-1, _SPLIT_STEP_SAMPLES).var(1)
        step = int(np.convolve(powers, np.hanning(12), "valid").argmin()) + 6
        return round(start + step * _SPLIT_STEP_SAMPLES / SAMPLE_RATE, 2)
