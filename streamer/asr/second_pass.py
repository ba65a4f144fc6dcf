"""Transcribes phrases with any `PhraseRecognizer`, after a first pass or as the only pass."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from streamer.asr import alignment
from streamer.asr import hallucination_filters as filters
from streamer.asr.alignment import Span
from streamer.asr.base import (
    EncodedWindow,
    PhraseRecognizer,
    ScoringRecognizer,
    WordHypothesis,
    parse_words,
)
from streamer.asr.glossary import Glossary, WordScorer
from streamer.asr.language import (
    NEUTRAL_CONFIDENCE,
    LanguageDetector,
    LanguageModel,
    Utterance,
    measure_agreement,
)
from streamer.asr.repetitions import correct_repetitions
from streamer.audio.buffer import AudioBuffer
from streamer.audio.vad import is_crosstalk
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.errors import MAX_ACT_WORDS, MAX_SPEAKERS, StreamerError
from streamer.core.text import normalize_word
from streamer.core.types import CHUNK_SAMPLES, NotEnglish, Phrase, PhraseTranscript, Samples, Word

_MARGIN_BEFORE_S, _MARGIN_AFTER_S = 0.3, 0.2
_MIN_WINDOW_S, _MAX_PHRASE_S, _MAX_BACKCHANNEL_S = 0.1, 15.0, 3.0
_MAX_CONTINUOUS_GAP_S, _MAX_CONTEXT_GAP_S = 0.25, 0.5
_LEFT_CONTEXT_S, _MAX_CONTEXT_WORDS, _RIGHT_CONTEXT_S = 1.5, 8, 0.8
CONTEXT_GAP_S = _MAX_CONTEXT_GAP_S + _MARGIN_AFTER_S
CONTEXT_SPAN_S = _LEFT_CONTEXT_S + _MARGIN_AFTER_S
"""If a phrase ended within `CONTEXT_GAP_S`, the phrases that ended within this are context."""
BUFFER_HISTORY_S = 30
"""Past audio is context, and reveals crosstalk in other channels' phrases, which may end later."""
_HIGH_CONFIDENCE, _MIN_BACKCHANNEL_CONFIDENCE, _MIN_CONFIDENCE = 0.35, 0.03, 0.01
_NOISE_THRESHOLD, _WORDLESS_NOISE_THRESHOLD = 0.45, 0.3
_MAX_TAIL_GAP_S, _MAX_TAIL_S = 0.03, 0.3
_MAX_NOISE_WORDS = 2
"""The most words that the first pass usually reports for a noise."""
_MIN_REMAINDER_WORDS, _MIN_REMAINDER_S = 2, 0.5
_NONLEXICAL_WORDS = ("Um", "Uh", "Mm-hmm", "Hmm")
_LANGUAGE_MARGIN_S = 0.2
_LANGUAGE_WINDOW_S = 3.5
"""A shorter phrase's language is classified together with the speech that follows it."""


class ScoredWords(NamedTuple):
    words: Sequence[Word] | None
    """Empty for noise, and None to keep the first pass's words."""
    confidence: float | None
    """From 0 to 1, or None if the recognizer has no word probabilities."""


class _Hypothesis(NamedTuple):
    words: Sequence[WordHypothesis]
    score_words: WordScorer | None = None


class _PlainDecoder:
    """Calls a recognizer that has only `transcribe`, within its concurrency limit."""

    detects_noise = False

    def __init__(self, recognizer: PhraseRecognizer) -> None:
        self._recognizer = recognizer
        self._semaphore = threading.Semaphore(get_max_concurrency(recognizer))

    def decode_backchannel(self, audio: AudioBuffer, phrase: Phrase) -> _Hypothesis | None:
        hypothesis = self.decode_phrase(audio, phrase, ())
        return hypothesis if hypothesis and filters.is_backchannel(hypothesis.words) else None

    def decode_phrase(
        self, audio: AudioBuffer, phrase: Phrase, previous_words: Sequence[Word]
    ) -> _Hypothesis | None:
        """Use no context: without a forced prefix, its words would be transcribed twice."""
        span = _add_margins(phrase)
        samples = audio.get_samples(*span)
        with self._semaphore:
            result = self._recognizer.transcribe(samples.copy())
        words = parse_words(result, self._recognizer.name)[:MAX_ACT_WORDS]
        has_times = any(w.end > 0 for w in words) and not any(
            math.isnan(w.start + w.end) for w in words
        )

        def interpolate_times(texts: Sequence[str]) -> list[WordHypothesis]:
            active_spans = alignment.find_active_spans(samples, span.start)
            timed = alignment.interpolate_times(texts, phrase.words, active_spans, span)
            return [WordHypothesis(w.word, w.start, w.end, 1.0, is_aligned=True) for w in timed]

        if has_times:
            spans = ((span.clamp(span.start + t) for t in (w.start, w.end)) for w in words)
            decoded = [
                WordHypothesis(word.word, start, max(start, end), 1.0, is_aligned=True)
                for word, (start, end) in zip(words, spans, strict=True)
            ]
        else:
            decoded = interpolate_times([word.word for word in words])
        if _is_only_laughter(decoded, phrase):
            return None
        filtered = filters.filter_words(
            correct_repetitions(decoded, samples, span.start, phrase.words)
        )
        if not has_times and len(filtered) != len(decoded):
            filtered = interpolate_times([word.text for word in filtered])
        return _Hypothesis(filtered)


class _ScoringDecoder:
    """Decodes with acoustic and text context, and uses the model's scores to reject noise."""

    def __init__(self, model: ScoringRecognizer) -> None:
        self._model, self.detects_noise = model, model.detects_noise

    def decode_backchannel(self, audio: AudioBuffer, phrase: Phrase) -> _Hypothesis | None:
        """Where the first pass found no word, accept only a confident backchannel or filler."""
        window = self._encode_span(audio, _add_margins(phrase))
        if self._model.compute_noise_probability(window) > _WORDLESS_NOISE_THRESHOLD:
            return None
        words = filters.filter_words(self._decode_window(window, ()))
        is_confident = filters.compute_confidence(words) > _MIN_BACKCHANNEL_CONFIDENCE
        is_accepted = is_confident and filters.is_backchannel(words)
        return self._create_hypothesis(words, window) if is_accepted else None

    def decode_phrase(
        self, audio: AudioBuffer, phrase: Phrase, previous_words: Sequence[Word]
    ) -> _Hypothesis | None:
        """Return None if `phrase` contains no new word.

        A phrase within continuous speech is encoded with the audio on both sides. The previous
        words are a forced prefix, so a word on the boundary is transcribed once.
        """
        span, context_start = _add_margins(phrase), max(phrase.start - _LEFT_CONTEXT_S, audio.start)
        context = [w for w in _select_context(phrase, previous_words) if w.start >= context_start]
        extended = Span(min(context[0].start, span.start) if context else span.start, span.end)
        if phrase.next_start - phrase.end < _MAX_CONTINUOUS_GAP_S:
            context_end = min(phrase.end + _RIGHT_CONTEXT_S, audio.end)
            extended = Span(extended.start, max(context_end, span.end))
        window, prefix = self._encode_span(audio, extended), [word.word for word in context]
        if prefix and phrase.start - context[-1].end < _MAX_CONTINUOUS_GAP_S:
            prefix[-1] = prefix[-1].rstrip(".")  # The decoder often stops after a period.
        decoded = self._decode_window(window, phrase.words, context, prefix)
        if _is_only_laughter(decoded, phrase):
            return None
        words = alignment.drop_context_words(
            filters.filter_words(decoded), phrase.words, span, extended
        )
        if not words and (_ends_with(context, phrase.words) or _is_word_tail(phrase, context)):
            return None
        is_unreliable = _is_unreliable(words, phrase)
        if not is_unreliable and filters.compute_confidence(words) > _HIGH_CONFIDENCE:
            return self._create_hypothesis(words, window, prefix)

        narrow_window = window if extended == span else self._encode_span(audio, span)
        if self._model.compute_noise_probability(narrow_window) > _NOISE_THRESHOLD:
            return None
        if not is_unreliable:
            return self._create_hypothesis(words, window, prefix)
        if extended != span:
            words = filters.filter_words(self._decode_window(narrow_window, phrase.words))
        if len(words) == 1 and filters.is_backchannel(words) and _is_unreliable(words, phrase):
            # The initial prompt biases unclear sounds to one filler, so rescore without it.
            text = max(
                _NONLEXICAL_WORDS,
                key=lambda text: self._model.compute_log_likelihood(narrow_window, [text]),
            )
            words = [words[0]._replace(text=f"{text}.", probability=_HIGH_CONFIDENCE)]
        return self._create_hypothesis(words, narrow_window)

    def _create_hypothesis(
        self, words: Sequence[WordHypothesis], window: EncodedWindow, prefix: Sequence[str] = ()
    ) -> _Hypothesis:
        def score_words(texts: Sequence[str], prompt: str) -> float:
            return self._model.compute_log_likelihood(window, [*prefix, *texts], prompt)

        return _Hypothesis(words, score_words)

    def _encode_span(self, audio: AudioBuffer, span: Span) -> EncodedWindow:
        return self._model.encode_window(audio.get_samples(*span), span.start)

    def _decode_window(
        self,
        window: EncodedWindow,
        first_pass: Sequence[Word],
        context: Sequence[Word] = (),
        prefix: Sequence[str] = (),
    ) -> list[WordHypothesis]:
        """Return the words after `context`, which the model receives spelled as `prefix`."""

        def decode_words(window: EncodedWindow) -> list[WordHypothesis]:
            words = self._model.decode_window(window, prefix)
            return correct_repetitions(words, window.samples, window.start, first_pass, context)

        words = decode_words(window)
        # A short window can double a short phrase. With a first pass, alignment drops the copy.
        is_suspect = not first_pass and filters.is_unconfirmed_repetition(words)
        if is_suspect and self._model.has_short_window:
            return decode_words(
                self._model.encode_window(window.samples, window.start, is_full_window=True)
            )
        return words


_plain_decoders: WeakValueDictionary[int, _PlainDecoder] = WeakValueDictionary()
"""By `id` of the recognizer, so that its concurrency limit applies across channels and sessions."""
_plain_decoders_lock = threading.Lock()


def get_max_concurrency(recognizer: PhraseRecognizer) -> int:
    limit = getattr(recognizer, "max_concurrency", 1)
    if not isinstance(limit, int) or limit < 1:
        raise StreamerError(
            f"The recognizer {recognizer.name!r} has max_concurrency={limit!r:.40}; expected an "
            "integer of at least 1."
        )
    return min(limit, MAX_SPEAKERS)


class PhraseTranscriber:
    """Decodes, filters and aligns phrases. It has no state, and any thread may call it."""

    def __init__(
        self, recognizer: PhraseRecognizer, glossary: Sequence[str] = (), *, is_only_pass: bool
    ) -> None:
        self._glossary, self._is_only_pass = Glossary(glossary), is_only_pass
        self._decoder: _PlainDecoder | _ScoringDecoder
        if isinstance(recognizer, ScoringRecognizer):
            self._decoder = _ScoringDecoder(recognizer)
        else:
            with _plain_decoders_lock:
                decoder = _PlainDecoder(recognizer)
                self._decoder = _plain_decoders.setdefault(id(recognizer), decoder)
        self._has_scores = isinstance(self._decoder, _ScoringDecoder)

    def transcribe(
        self, phrase: Phrase, audio: AudioBuffer, previous_words: Sequence[Word]
    ) -> ScoredWords:
        """Transcribe `phrase`, which follows `previous_words` on the channel of `audio`."""
        context = _select_context(phrase, previous_words[-_MAX_CONTEXT_WORDS:])
        words: list[Word] = []
        decoded_words: list[WordHypothesis] = []
        is_transcribed = not phrase.words
        parts = deque(_split_long_phrase(phrase))
        while parts:
            part = parts.popleft()
            # The previous word may extend into the pause after its phrase.
            earliest = max([part.previous_end, *(w.end for w in context if w.end < part.end)])
            part_words, remainder = self._transcribe_part(
                part._replace(previous_end=earliest), audio, context, decoded_words
            )
            parts.extendleft([remainder] if remainder else [])
            is_transcribed |= part_words is not None
            words += (new_words := part.words if part_words is None else part_words)
            context = [*context, *new_words][-_MAX_CONTEXT_WORDS:]
        confidence = _measure_confidence(decoded_words)
        is_scored = self._has_scores or not confidence
        return ScoredWords(words if is_transcribed else None, confidence if is_scored else None)

    def _transcribe_part(
        self,
        phrase: Phrase,
        audio: AudioBuffer,
        context: Sequence[Word],
        decoded_words: list[WordHypothesis],
    ) -> tuple[list[Word] | None, Phrase | None]:
        """Return the words as in `ScoredWords`, and the part of `phrase` that they do not cover.

        The hypothesis is appended to `decoded_words`, even if it is rejected as unreliable.
        """
        span = _add_margins(phrase)
        is_wordless = not phrase.words and not self._is_only_pass
        max_duration_s = _MAX_BACKCHANNEL_S if is_wordless else _MAX_PHRASE_S
        if phrase.end - phrase.start > max_duration_s or span.duration < _MIN_WINDOW_S:
            return None, None
        samples = audio.get_samples(*span)
        active_spans = alignment.find_active_spans(samples, span.start)
        if not active_spans or phrase.start < audio.start:
            return None, None
        needs_vad = not self._decoder.detects_noise and len(phrase.words) <= _MAX_NOISE_WORDS
        if needs_vad and not filters.contains_speech(samples):
            return [], None
        if is_wordless:
            hypothesis = self._decoder.decode_backchannel(audio, phrase)
        else:
            hypothesis = self._decoder.decode_phrase(audio, phrase, context)
        if hypothesis is None:
            return [], None
        decoded_words += () if is_wordless else hypothesis.words
        if _is_unreliable(hypothesis.words, phrase):
            return None, None

        # A decoder may stop at the end of a sentence. Resuming there needs a forced prefix.
        remainder, covered_count = (
            None,
            alignment.count_covered_words(hypothesis.words, phrase.words),
        )
        if self._has_scores and 0 < covered_count <= len(phrase.words) - _MIN_REMAINDER_WORDS:
            phrase, remainder = _split_phrase(phrase, covered_count)
        words = alignment.align_words(
            self._glossary.apply_terms(*hypothesis),
            phrase.words,
            active_spans,
            _add_margins(phrase),
        )
        if not words:
            return None, None
        if self._has_scores and self._is_only_pass:
            uncovered = alignment.clip_spans(active_spans, Span(words[-1].end, span.end))
            if sum(part.duration for part in uncovered) > _MIN_REMAINDER_S:
                remainder = phrase._replace(start=words[-1].end)
        return words, remainder


class SecondPassRecognizer:
    """The second pass of one meeting, in the steps that `SecondPassExecutor` schedules."""

    def __init__(
        self,
        recognizer: PhraseRecognizer,
        speakers: Sequence[str],
        glossary: Sequence[str] = (),
        language_model: LanguageModel | None = None,
    ) -> None:
        self.name, self.max_concurrency = recognizer.name, get_max_concurrency(recognizer)
        self._transcriber = PhraseTranscriber(recognizer, glossary, is_only_pass=False)
        self._speakers, self._buffers = speakers, {name: AudioBuffer() for name in speakers}
        self._detectors = {
            name: LanguageDetector(language_model) for name in speakers if language_model
        }

    def accept_audio(self, chunk: SpeechChunk) -> None:
        self._buffers[self._speakers[chunk.channel]].append_chunk(chunk)

    def extract_audio(self, phrase: Phrase) -> AudioBuffer | None:
        """Return a snapshot of the channel's audio, or None if `phrase` is crosstalk."""
        buffer = self._buffers[phrase.speaker]
        samples = buffer.get_samples(phrase.start, phrase.end)
        others = (other for other in self._buffers.values() if other is not buffer)
        sources = (other.get_samples(phrase.start, phrase.end) for other in others)
        if samples.any() and any(is_crosstalk(samples, source) for source in sources):
            return None
        buffer.discard_before(phrase.start - BUFFER_HISTORY_S)
        return buffer.copy()

    def transcribe_phrase(
        self, phrase: Phrase, audio: AudioBuffer, previous_words: Sequence[Word]
    ) -> ScoredWords:
        """Transcribe `phrase` after `previous_words`. Any thread may call this."""
        return self._transcriber.transcribe(phrase, audio, previous_words)

    def filter_language(
        self, phrase: Phrase, audio: AudioBuffer, result: ScoredWords
    ) -> PhraseTranscript:
        """Return the words of `result`, or `NotEnglish`. Call it in phrase order."""
        words, detector = result.words, self._detectors.get(phrase.speaker)
        is_noise = (
            not phrase.words
            if words is None
            else not words and len(phrase.words) <= _MAX_NOISE_WORDS
        )
        if not detector or is_noise:
            return words
        utterance = _build_utterance(phrase, words or (), audio, result.confidence)
        return NotEnglish() if detector.is_non_english(utterance) else words


def _add_margins(phrase: Phrase) -> Span:
    return Span(
        max(phrase.start - _MARGIN_BEFORE_S, phrase.previous_end),
        min(phrase.end + _MARGIN_AFTER_S, phrase.next_start),
    )


def _select_context(phrase: Phrase, previous_words: Sequence[Word]) -> list[Word]:
    if not previous_words or phrase.start - previous_words[-1].end > _MAX_CONTEXT_GAP_S:
        return []
    return [word for word in previous_words if word.end >= phrase.start - _LEFT_CONTEXT_S]


def _is_unreliable(words: Sequence[WordHypothesis], phrase: Phrase) -> bool:
    return filters.compute_confidence(words) < _MIN_CONFIDENCE or (
        bool(phrase.words) and filters.is_length_mismatch(len(words), len(phrase.words))
    )


def _is_only_laughter(words: Sequence[WordHypothesis], phrase: Phrase) -> bool:
    is_complete = not filters.is_length_mismatch(len(words), len(phrase.words))
    return is_complete and filters.is_laughter(words)


def _ends_with(context: Sequence[Word], words: Sequence[Word]) -> bool:
    tail = [normalize_word(word.word) for word in context[-len(words) :]]
    return bool(words) and tail == [normalize_word(word.word) for word in words]


def _is_word_tail(phrase: Phrase, context: Sequence[Word]) -> bool:
    """Return whether `phrase` may be the last syllable of `context`, which the first pass split."""
    is_adjacent = bool(context) and phrase.start - context[-1].end < _MAX_TAIL_GAP_S
    return is_adjacent and len(phrase.words) == 1 and phrase.end - phrase.start < _MAX_TAIL_S


def _split_long_phrase(phrase: Phrase) -> Iterator[Phrase]:
    """Split a phrase that exceeds one window, at a long pause near its midpoint."""
    words = phrase.words
    if phrase.end - phrase.start <= _MAX_PHRASE_S or len(words) < 2:
        yield phrase
        return
    midpoint = (phrase.start + phrase.end) / 2
    index = max(
        range(1, len(words)),
        key=lambda i: words[i].start - words[i - 1].end - 0.03 * abs(words[i].start - midpoint),
    )
    for half in _split_phrase(phrase, index):
        yield from _split_long_phrase(half)


def _split_phrase(phrase: Phrase, index: int) -> tuple[Phrase, Phrase]:
    before, after = phrase.words[:index], phrase.words[index:]
    return (
        phrase._replace(end=before[-1].end, words=before, next_start=after[0].start),
        phrase._replace(start=after[0].start, words=after, previous_end=before[-1].end),
    )


def _build_utterance(
    phrase: Phrase, words: Sequence[Word], audio: AudioBuffer, confidence: float | None
) -> Utterance:
    start = max(phrase.start - _LANGUAGE_MARGIN_S, phrase.previous_end)
    end = min(phrase.end + _LANGUAGE_MARGIN_S, phrase.next_start)
    following = audio.get_samples(end, min(start + _LANGUAGE_WINDOW_S, audio.end))
    agreement = measure_agreement(phrase.words, words)
    return Utterance(
        phrase.start,
        phrase.end,
        audio.get_samples(start, end),
        len(words),
        max(agreement, NEUTRAL_CONFIDENCE) if confidence is None else (agreement + confidence) / 2,
        _truncate_at_silence(following),
        has_probabilities=confidence is not None,
    )


def _truncate_at_silence(samples: Samples) -> Samples:
    """Return `samples` up to the first chunk in which the gate was closed."""
    for offset in range(0, len(samples), CHUNK_SAMPLES):
        if not samples[offset : offset + CHUNK_SAMPLES].any():
            return samples[:offset]
    return samples


def _measure_confidence(words: Sequence[WordHypothesis]) -> float:
    """A decoder loops on unintelligible speech, and gives the repetitions high probabilities."""
    is_repetitive = 2 * len({normalize_word(word.text) for word in words}) <= len(words)
    return 0.0 if is_repetitive else filters.compute_confidence(words)
