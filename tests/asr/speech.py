"""Helpers that run synthetic speech through the gate and the recognition passes."""

import io
import subprocess
import wave
from itertools import pairwise

import numpy as np
import soxr

from streamer.asr.first_pass import FirstPassRecognizer
from streamer.asr.second_pass import SecondPassRecognizer
from streamer.audio.vad_segmenter import Gate, SpeechChunk
from streamer.core.text import normalize_word
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, Phrase
from tests.conftest import require_programs

SPEAKERS = ("ana", "ben", "cleo")


class SequentialSecondPass:
    """Runs the second pass on the calling thread, after it has buffered `chunks`."""

    def __init__(self, recognizer, chunks, glossary=()):
        self._recognizer, self._words = SecondPassRecognizer(recognizer, SPEAKERS, glossary), {}
        for chunk in chunks:
            self._recognizer.accept_audio(chunk)

    def transcribe(self, phrase):
        if (audio := self._recognizer.extract_audio(phrase)) is None:
            return []
        previous_words = self._words.setdefault(phrase.speaker, [])
        words = self._recognizer.transcribe_phrase(phrase, audio, previous_words).words
        previous_words += phrase.words if words is None else words
        return words


def run_streams(recognizer, chunks, channel_count=1, **options):
    """Return each channel's first-pass updates."""
    first_pass = FirstPassRecognizer(recognizer, **options)
    streams = [first_pass.create_stream(speaker) for speaker in SPEAKERS[:channel_count]]
    updates = [[] for _ in streams]
    for chunk in chunks:
        updates[chunk.channel].append(streams[chunk.channel].accept_audio(chunk))
    now = (chunks[-1].first_sample + len(chunks[-1].samples)) / SAMPLE_RATE
    return [
        [update for update in (*channel_updates, stream.finish(now)) if update]
        for channel_updates, stream in zip(updates, streams, strict=True)
    ]


def collect_words(updates):
    return tuple(word for update in updates for word in update.words)


def select_words(words, start, end):
    return tuple(word for word in words if start <= word.start < end)


def truncate_tracks(tracks, duration_s):
    return tracks[:, : round(duration_s * SAMPLE_RATE)]


def _enumerate_chunks(tracks):
    boundaries = range(CHUNK_SAMPLES, tracks.shape[1] + 1, CHUNK_SAMPLES)
    return enumerate(np.split(tracks, boundaries, 1)[:-1])


def run_gate(tracks):
    gate = Gate(len(tracks))
    return [c for i, samples in _enumerate_chunks(tracks) for c in gate.process_chunk(i, samples)]


def create_open_segment(track):
    """Return `track` as the chunks of one segment that never ends."""
    return [
        SpeechChunk(0, index * CHUNK_SAMPLES, samples[0], None if index else 0, False)
        for index, samples in _enumerate_chunks(track[None])
    ]


def create_phrase(speaker, words, previous_end=0.0, next_start=None):
    end = words[-1].end
    return Phrase(speaker, words[0].start, end, words, previous_end, next_start or end + 0.5)


def join_words(words):
    return " ".join(word.word for word in words)


def join_normalized(words):
    return " ".join(normalize_word(word.word) for word in words)


def assert_in_order(words, earliest, latest):
    times = [earliest, *(time for word in words for time in (word.start, word.end)), latest]
    assert all(time <= next_time for time, next_time in pairwise(times)), words


def synthesize_speech(sentence, words_per_minute=160):
    """Return espeak-ng's speech with 0.5 s of faint noise on both sides."""
    require_programs("espeak-ng")
    command = ["espeak-ng", "-v", "en-us", "-s", str(words_per_minute), "--stdout", sentence]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(wav)) as file:
        samples = np.frombuffer(file.readframes(len(wav)), "<i2") / 32768
        samples = np.pad(soxr.resample(samples, file.getframerate(), SAMPLE_RATE), SAMPLE_RATE // 2)
    return (samples + np.random.default_rng(0).normal(0, 3e-4, len(samples))).astype(np.float32)
