"""The synthetic demo through the VAD and Vosk."""

from types import SimpleNamespace

import numpy as np
import pytest

from streamer.asr.first_pass import FirstPassRecognizer, run_first_pass
from streamer.asr.vosk import VoskRecognizer
from streamer.core.types import SAMPLE_RATE
from streamer.corpora.alignment import count_word_errors
from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.asr_cache import split_into_frames
from streamer.evaluation.benchmark_worker import load_stock_vosk, recognize_with_stock_vosk
from streamer.evaluation.trials import collect_words


@pytest.fixture(scope="module")
def recognizer(vosk_directory):
    return FirstPassRecognizer(VoskRecognizer(vosk_directory))


@pytest.fixture(scope="module")
def excerpt(demo_tracks):
    return demo_tracks[:, : 22 * SAMPLE_RATE]


@pytest.fixture(scope="module")
def reference_words(vosk_directory, excerpt):
    chunks = (frame.samples for frame in split_into_frames(excerpt))
    return [
        [w for w, _ in words]
        for words in recognize_with_stock_vosk(load_stock_vosk(vosk_directory), 3, chunks)
    ]


def recognize_tracks(recognizer, tracks):
    names = [str(index) for index in range(len(tracks))]
    recognized = collect_words(run_first_pass(names, recognizer, split_into_frames(tracks)))
    return [recognized[name] for name in names]


def compute_error_rate(reference, recognized):
    edit_count, word_count = np.sum(
        [count_word_errors(*pair) for pair in zip(reference, recognized, strict=True)], 0
    )
    return edit_count / word_count


@pytest.mark.slow
@pytest.mark.parametrize("gains_db", [(6, -6, 0), (-12, 0, 0), (-12, 12, 0)])
def test_crosstalk_and_unequal_gains_keep_words_on_their_channel(
    recognizer, excerpt, reference_words, gains_db
):
    assert (
        compute_error_rate(
            reference_words, recognize_tracks(recognizer, add_crosstalk(excerpt * 0.5, gains_db))
        )
        < 0.12
    )


@pytest.mark.slow
def test_very_quiet_track_is_recognized(recognizer, excerpt, reference_words):
    assert (
        compute_error_rate(reference_words[:1], recognize_tracks(recognizer, excerpt[:1] * 0.002))
        < 0.12
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_silent_speaker_has_no_words(recognizer, excerpt, seed):
    tracks = np.vstack([excerpt, np.zeros_like(excerpt[:1])])
    assert recognize_tracks(recognizer, add_crosstalk(tracks * 0.5, (6, -6, 0, 6), seed))[3] == []


@pytest.mark.parametrize("chunk_count", range(28, 33))
def test_truncated_speech_is_recognized_to_its_end(recognizer, excerpt, chunk_count):
    (words,) = recognize_tracks(recognizer, excerpt[:1, : chunk_count * 1600])
    assert words[-1].end == pytest.approx(chunk_count / 10, abs=0.07)


def test_silence_and_noise_have_no_words(recognizer):
    noise = np.random.default_rng(0).normal(0, [[0], [3e-4], [0.03]], (3, 20 * SAMPLE_RATE))
    assert recognize_tracks(recognizer, noise.astype(np.float32)) == [[], [], []]


@pytest.mark.slow
def test_word_times_are_correct_after_long_silences_and_restarts(
    recognizer, demo_tracks, monkeypatch
):
    monkeypatch.setattr("streamer.asr.vosk._RESTART_AFTER_SAMPLES", 8 * SAMPLE_RATE)
    period = np.pad(demo_tracks[:1, : 6 * SAMPLE_RATE], ((0, 0), (0, 54 * SAMPLE_RATE)))
    (words,) = recognize_tracks(recognizer, np.tile(period, 4))
    periods = [[w for w in words if w.start // 60 == n] for n in range(4)]
    assert {recognized[0].word for recognized in periods} == {"okay"}
    starts = [
        next(w.start for w in recognized if w.word == "decide") % 60 for recognized in periods
    ]
    assert np.ptp(starts) <= 0.05


@pytest.mark.slow
def test_vosk_without_set_position_has_equivalent_words_and_times(
    vosk_directory, recognizer, excerpt
):
    vosk = VoskRecognizer(vosk_directory)

    def create_stream():
        stream = vosk.create_stream()
        return SimpleNamespace(accept_audio=stream.accept_audio, flush=stream.flush)

    plugin = FirstPassRecognizer(SimpleNamespace(name="plain", create_stream=create_stream))
    expected, actual = (recognize_tracks(r, excerpt[:2]) for r in (recognizer, plugin))
    assert compute_error_rate(expected, actual) < 0.12
    assert [words[-1].end for words in actual] == pytest.approx(
        [words[-1].end for words in expected], abs=0.1
    )
