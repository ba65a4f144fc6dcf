"""Simulated audio: headset crosstalk, loudspeaker echo, and speech synthesized by Piper."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import soxr

from streamer.audio.frames import Resampler
from streamer.core.errors import StreamerError
from streamer.core.text import normalize_word
from streamer.core.types import SAMPLE_RATE, Samples, Word
from streamer.corpora.base import LabeledMeeting
from streamer.model_store.cache import fetch_hub_file

NOISE_RMS = 3e-4
"""The level of the added white noise, relative to full scale."""
TTS_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")

_UNEQUAL_GAINS_DB = (6.0, -6.0, 0.0, -3.0)
_CROSSTALK_GAIN = 0.1
_TAIL_SAMPLES = SAMPLE_RATE // 10
_PHRASE_GAP_S, _MAX_PHRASE_WORDS = 0.15, 12
_SECONDS_PER_CHARACTER = 0.062
"""Piper's speaking rate at a length scale of 1."""


def add_crosstalk(
    tracks: Samples, gains_db: Sequence[float] = _UNEQUAL_GAINS_DB, seed: int = 0
) -> Samples:
    """Mix each track into every other at -20 dB, add white noise, and apply `gains_db`.

    Each pair has a random impulse response: a delay of 2 to 10 ms, then a 100 ms decaying tail.
    """
    rng, (channel_count, sample_count) = np.random.default_rng(seed), tracks.shape
    fft_size = 1 << (sample_count + 2 * _TAIL_SAMPLES).bit_length()
    spectra = np.fft.rfft(tracks, fft_size)
    mixed = tracks + rng.normal(0, NOISE_RMS, tracks.shape)
    for microphone in range(channel_count):
        crosstalk = np.zeros_like(spectra[0])
        for speaker in set(range(channel_count)) - {microphone}:
            delay = np.zeros(round(rng.uniform(0.002, 0.010) * SAMPLE_RATE))
            tail = rng.standard_normal(_TAIL_SAMPLES) * np.logspace(0, -2, _TAIL_SAMPLES)
            response = np.concatenate([delay, _CROSSTALK_GAIN * tail / np.linalg.norm(tail)])
            crosstalk += spectra[speaker] * np.fft.rfft(response, fft_size)
        mixed[microphone] += np.fft.irfft(crosstalk)[:sample_count]
    gains = 10 ** (np.resize(gains_db, (channel_count, 1)) / 20)
    return (mixed * gains).clip(-1, 1).astype(np.float32)


class EchoPath(NamedTuple):
    delay_ms: float
    level_db: float
    """Relative to the far-end signal."""
    tail_s: float = 0.3
    """The reverberation time (RT60)."""
    tail_db: float = 0.0
    """The reverberant energy relative to the direct sound."""
    drift_ppm: float = 0.0
    overdrive: float = 0.0
    """The peak input to the tanh that models loudspeaker distortion; 0 is linear."""


def add_echo(near_end: Samples, far_end: Samples, path: EchoPath, seed: int = 0) -> Samples:
    """Return the microphone signal: `near_end`, the echo of `far_end`, and white noise."""
    rng, loudspeaker = np.random.default_rng(seed), far_end.astype(float)
    if path.overdrive:
        drive = path.overdrive / np.abs(far_end).max()
        loudspeaker = np.tanh(drive * loudspeaker) / drive
    if path.drift_ppm:
        drifted_rate = SAMPLE_RATE * (1 + path.drift_ppm / 1e6)
        loudspeaker = soxr.resample(loudspeaker, SAMPLE_RATE, drifted_rate)
    tail_samples = round(path.tail_s * SAMPLE_RATE)
    tail = rng.standard_normal(tail_samples) * np.logspace(0, -3, tail_samples)
    tail *= 10 ** (path.tail_db / 20) / np.linalg.norm(tail)
    response = np.concatenate([np.zeros(round(path.delay_ms * SAMPLE_RATE / 1000)), [1], tail])
    response *= 10 ** (path.level_db / 20) / np.linalg.norm(response)
    fft_size = 1 << (len(loudspeaker) + len(response)).bit_length()
    echo = np.fft.irfft(np.fft.rfft(loudspeaker, fft_size) * np.fft.rfft(response, fft_size))
    mixed = near_end + echo[: len(near_end)] + rng.normal(0, NOISE_RMS, len(near_end))
    return mixed.clip(-1, 1).astype(np.float32)


@cache
def _load_tts_voice(name: str) -> Any:
    try:
        from piper_tts import PiperVoice

        region, speaker, quality = name.split("-")
        file = f"en/{region}/{speaker}/{quality}/{name}.onnx"
        paths = [fetch_hub_file("rhasspy/piper-voices", file + end) for end in ("", ".json")]
    except (ImportError, OSError, ValueError) as error:
        raise StreamerError(
            "Synthetic speech needs Piper and its voices from huggingface.co; check the network "
            "connection, and install Streamer with the `voices` extra."
        ) from error
    return PiperVoice.load(paths[0], paths[1])


def synthesize_speech(tts_voice: str, text: str, length_scale: float = 1.0) -> Samples:
    """Synthesize `text` and trim the surrounding silence. A larger `length_scale` is slower."""
    model = _load_tts_voice(tts_voice)
    from piper_tts import SynthesisConfig

    chunks = model.synthesize(text, SynthesisConfig(length_scale=length_scale))
    audio = np.concatenate([np.zeros(1, np.float32), *(c.audio_float_array for c in chunks)])
    samples = Resampler(model.config.sample_rate, 1).resample(0.4 * audio[None], last=True)[0]
    active = np.flatnonzero(np.abs(samples) > 0.01)
    return samples[max(active[0] - 400, 0) : active[-1] + 400] if len(active) else samples[:0]


def _split_phrases(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Split by pause and length only, because intonation would reveal a split at act boundaries."""
    phrase: list[Word] = []
    for word in words:
        if phrase and (
            word.start - phrase[-1].end > _PHRASE_GAP_S or len(phrase) == _MAX_PHRASE_WORDS
        ):
            yield phrase
            phrase = []
        phrase.append(word)
    yield phrase


def synthesize_meeting(meeting: LabeledMeeting) -> Samples:
    """Synthesize one track per speaker, with each phrase at its reference time and rate."""
    duration_s = max(word.end for act in meeting.acts for word in act.words) + 3
    tracks = np.zeros(
        (len(meeting.words_by_speaker), round(duration_s * 10) * SAMPLE_RATE // 10), np.float32
    )
    for index, (track, (words, _)) in enumerate(
        zip(tracks, meeting.words_by_speaker.values(), strict=True)
    ):
        end = 0
        for phrase in _split_phrases(words):
            text = " ".join(normalize_word(word.word) for word in phrase)
            scale = (phrase[-1].end - phrase[0].start) / (0.1 + _SECONDS_PER_CHARACTER * len(text))
            samples = synthesize_speech(
                TTS_VOICES[index % len(TTS_VOICES)], f"{text},", min(max(scale, 0.6), 1.4)
            )
            start = max(round(phrase[0].start * SAMPLE_RATE), end)
            end = start + len(samples)
            track[start:end] = samples[: len(track[start:end])]
    return tracks
