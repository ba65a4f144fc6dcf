from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.sounds import SOUNDS, concatenate_with_noise_floor, generate_clips
from streamer.asr.base import WordHypothesis
from streamer.asr.whisper import WhisperModel, load_whisper
from streamer.audio.buffer import MAX_BUFFERED_S
from streamer.core.types import SAMPLE_RATE, Phrase, Word
from streamer.corpora.simulated_audio import add_crosstalk
from tests.asr.speech import (
    SequentialSecondPass,
    assert_in_order,
    create_open_segment,
    create_phrase,
    join_normalized,
    join_words,
    run_gate,
    select_words,
    truncate_tracks,
)

pytestmark = pytest.mark.slow

SENTENCE = "we have to decide what goes into the next release"


def test_words_gain_case_and_punctuation_and_keep_times(whisper_model, chunks, first_pass):
    vosk_words = select_words(first_pass["ana"], 6.3, 9)
    words = SequentialSecondPass(whisper_model, chunks).transcribe(create_phrase("ana", vosk_words))
    assert join_words(words) == "How is the new search page going?"
    assert [(w.start, w.end) for w in words] == [(w.start, w.end) for w in vosk_words]


def test_substituted_words_preserve_pause(whisper_model, chunks, first_pass):
    expected = select_words(first_pass["ben"], 10.5, 16)
    misrecognized = tuple(Word("blah", word.start, word.end) for word in expected)
    words = SequentialSecondPass(whisper_model, chunks).transcribe(
        create_phrase("ben", misrecognized)
    )
    assert join_normalized(words) == join_normalized(expected)
    index = join_normalized(words).split().index("and")
    assert words[index].start - words[index - 1].end > 0.4
    assert all(
        abs(word.start - reference.start) < 0.3
        for word, reference in zip(words, expected, strict=True)
    )


@pytest.mark.parametrize("split_index", [1, 3, 4, 7, 9])
@pytest.mark.parametrize("error_s", [0, -0.08, 0.08])
def test_split_in_continuous_speech_transcribes_each_word_once(
    whisper_model, chunks, first_pass, split_index, error_s
):
    vosk_words = list(select_words(first_pass["ana"], 2.4, 6.3))
    boundary = vosk_words[split_index].start + error_s
    if error_s:
        vosk_words[split_index - 1 : split_index + 1] = (
            Word("x", vosk_words[split_index - 1].start, boundary),
            Word("y", boundary, vosk_words[split_index].end),
        )
    second_pass = SequentialSecondPass(whisper_model, chunks)
    before = second_pass.transcribe(
        create_phrase("ana", tuple(vosk_words[:split_index]), next_start=boundary)
    )
    after = second_pass.transcribe(
        create_phrase("ana", tuple(vosk_words[split_index:]), previous_end=boundary)
    )
    assert join_normalized([*before, *after]) == SENTENCE
    assert_in_order([*before, *after], 0, 6.5)


def test_phrase_longer_than_window_is_complete(whisper_model, demo_tracks, first_pass):
    track, vosk_words = (
        demo_tracks[0, 24 * 1600 : 64 * 1600],
        select_words(first_pass["ana"], 2.4, 6.3),
    )
    words = tuple(
        Word(w.word, w.start - 2.4 + 4 * index, w.end - 2.4 + 4 * index)
        for index in range(9)
        for w in vosk_words
    )
    second_pass = SequentialSecondPass(whisper_model, create_open_segment(np.tile(track, 9)))
    actual = second_pass.transcribe(create_phrase("ana", words, next_start=36))
    assert join_normalized(actual) == " ".join([SENTENCE] * 9)
    assert_in_order(actual, 0, 36)


def test_backchannel_missed_by_first_pass_is_recognized(whisper_model, chunks):
    (word,) = SequentialSecondPass(whisper_model, chunks).transcribe(
        Phrase("cleo", 13.5, 14.3, (), 0, 15)
    )
    assert join_normalized([word]) == "right"
    assert 13.4 < word.start < word.end < 14.2


@pytest.mark.parametrize("sound", SOUNDS)
@pytest.mark.parametrize("has_word", [False, True])
def test_noise_has_no_words(whisper_model, sound, has_word):
    (clip,) = generate_clips(sound, 1, seed=5)
    end = 2 + len(clip) / SAMPLE_RATE
    second_pass = SequentialSecondPass(
        whisper_model, create_open_segment(concatenate_with_noise_floor([clip]))
    )
    assert (
        second_pass.transcribe(Phrase("ana", 2, end, (Word("the", 2, end),) * has_word, 0, end + 1))
        == []
    )


def test_crosstalk_has_words_only_on_source_channel(whisper_model, demo_tracks, first_pass):
    second_pass = SequentialSecondPass(
        whisper_model, run_gate(truncate_tracks(add_crosstalk(demo_tracks), 11))
    )
    vosk_words = select_words(first_pass["ben"], 8.9, 10.3)
    assert (
        join_normalized(second_pass.transcribe(create_phrase("ben", vosk_words)))
        == "it's almost done"
    )
    assert second_pass.transcribe(create_phrase("cleo", vosk_words)) == []


def test_length_mismatch_falls_back_to_first_pass(whisper_model, chunks):
    vosk_words = tuple(Word("so", 13.5 + index / 20, 13.55 + index / 20) for index in range(10))
    assert (
        SequentialSecondPass(whisper_model, chunks).transcribe(create_phrase("cleo", vosk_words))
        is None
    )


def test_missing_audio_falls_back_to_first_pass(whisper_model, demo_tracks, first_pass):
    track = np.concatenate(
        [truncate_tracks(demo_tracks, 7)[0], np.zeros(MAX_BUFFERED_S * SAMPLE_RATE, np.float32)]
    )
    phrase = create_phrase("ana", select_words(first_pass["ana"], 2.4, 6.3))
    assert (
        SequentialSecondPass(whisper_model, create_open_segment(track)).transcribe(phrase) is None
    )
    assert SequentialSecondPass(whisper_model, []).transcribe(phrase) is None


@pytest.mark.parametrize("duration_s", [0, 0.01, 0.1, 0.12])
def test_very_short_phrase_stays_in_bounds(whisper_model, chunks, duration_s):
    end = 13.6 + duration_s
    words = SequentialSecondPass(whisper_model, chunks).transcribe(
        Phrase("cleo", 13.6, end, (Word("a", 13.6, end),), 13.6, end)
    )
    assert_in_order(words or (), 13.6, end)


def test_threads_share_model_and_return_equal_results(
    whisper_model, whisper_directory, chunks, first_pass
):
    phrase = create_phrase("cleo", select_words(first_pass["cleo"], 27, 31))

    def transcribe_phrase(model):
        return SequentialSecondPass(model, chunks).transcribe(phrase)

    others = [load_whisper(whisper_directory) for _ in range(3)]
    assert all(other is whisper_model for other in others)
    with ThreadPoolExecutor(3) as executor:
        assert (
            list(executor.map(transcribe_phrase, others)) == [transcribe_phrase(whisper_model)] * 3
        )


def test_syllable_split_off_by_first_pass_has_no_word(
    whisper_model, chunks, first_pass, monkeypatch
):
    *vosk_words, last = select_words(first_pass["ana"], 6.3, 9)
    boundary = last.end - 0.2
    second_pass = SequentialSecondPass(whisper_model, chunks)
    words = second_pass.transcribe(
        create_phrase("ana", (*vosk_words, Word("go", last.start, boundary)), next_start=boundary)
    )
    assert join_normalized(words).endswith("page going")

    def decode_window(_model, _window, prefix=()):
        return [] if prefix else [WordHypothesis("Yeah.", boundary, last.end, 0.5)]

    monkeypatch.setattr(WhisperModel, "decode_window", decode_window)
    monkeypatch.setattr(WhisperModel, "compute_noise_probability", lambda *_: 0.0)
    assert (
        second_pass.transcribe(
            create_phrase("ana", (Word("in", boundary, last.end),), previous_end=boundary)
        )
        == []
    )


def test_backchannel_doubled_by_short_window_is_decoded_again(whisper_model, chunks, monkeypatch):
    def decode_window(_model, window, prefix=()):
        count = 1 if window.encoder_output.shape[1] == 1500 else 2
        return [WordHypothesis("Right.", 13.6, 14.0, 0.9)] * count

    monkeypatch.setattr(WhisperModel, "decode_window", decode_window)
    words = SequentialSecondPass(whisper_model, chunks).transcribe(
        Phrase("cleo", 13.5, 14.3, (), 0, 15)
    )
    assert join_words(words) == "Right."
