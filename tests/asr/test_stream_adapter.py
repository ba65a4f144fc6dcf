import math
import subprocess
import sys

import av
import jiwer
import numpy as np
import pytest

from benchmarks.sounds import SOUNDS, concatenate_with_noise_floor, generate_clips
from streamer.asr.stream_adapter import MAX_SEGMENT_S
from streamer.corpora.simulated_audio import add_crosstalk
from tests.asr.speech import (
    SPEAKERS,
    assert_in_order,
    collect_words,
    create_open_segment,
    join_normalized,
    join_words,
    run_gate,
    run_streams,
    select_words,
    synthesize_speech,
    truncate_tracks,
)


@pytest.mark.slow
def test_whisper_returns_words_times_and_prosody(whisper_model, demo_tracks, first_pass):
    updates = run_streams(whisper_model, run_gate(truncate_tracks(demo_tracks, 16)), 3)[1]
    words, expected = collect_words(updates), select_words(first_pass["ben"], 0, 16)
    assert join_words(words).startswith("It's almost done. I fixed the last problem yesterday")
    assert join_normalized(words) == join_normalized(expected)
    assert all(
        abs(word.start - reference.start) < 0.25
        for word, reference in zip(words, expected, strict=True)
    )
    assert sum(a.f0_mean is not None for u in updates for a in u.acoustics) > len(words) / 2

    pending_start = None
    for update in updates:
        assert_in_order(
            update.words,
            math.inf if update.words and pending_start is None else pending_start or 0,
            update.at,
        )
        pending_start = update.pending_speech_start
    assert pending_start is None


@pytest.mark.slow
def test_long_segment_is_split_at_word_boundary(whisper_model, demo_tracks, first_pass):
    segments = [
        ("ana", 2.6, 6.0),
        ("ben", 10.6, 15.8),
        ("cleo", 27.3, 30.9),
        ("ana", 38.2, 43.3),
        ("ana", 6.6, 8.6),
    ]
    track = np.concatenate(
        [
            demo_tracks[SPEAKERS.index(s), round(a * 16000) : round(b * 16000)]
            for s, a, b in segments
        ]
    )
    (updates,) = run_streams(whisper_model, create_open_segment(track))
    assert all(u.at - u.words[0].start <= MAX_SEGMENT_S + 0.1 for u in updates if u.words)
    expected = [
        word
        for speaker, start, end in segments
        for word in select_words(first_pass[speaker], start, end)
    ]
    assert jiwer.wer(join_normalized(expected), join_normalized(collect_words(updates))) < 0.04
    assert_in_order(collect_words(updates), 0, updates[-1].at)


def test_noise_and_silence_have_no_words(whisper_model):
    track = concatenate_with_noise_floor(
        [clip for sound in SOUNDS for clip in generate_clips(sound, 1, seed=6)]
    )
    for chunks in (run_gate(track[None]), create_open_segment(np.zeros(12 * 16000, np.float32))):
        (updates,) = run_streams(whisper_model, chunks)
        assert updates and not collect_words(updates)


def test_whisper_imports_neither_vosk_nor_torch():
    code = (
        "import sys, streamer.asr.stream_adapter, streamer.asr.whisper; "
        "sys.exit(bool({'vosk', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_crosstalk_that_passes_gate_has_no_words(whisper_model, demo_tracks):
    chunks = run_gate(truncate_tracks(add_crosstalk(demo_tracks), 11))
    updates = run_streams(whisper_model, chunks, 3)
    ana, ben, cleo = (
        join_normalized(collect_words(channel_updates)) for channel_updates in updates
    )
    assert ana.startswith("okay let's get started")
    assert ben.startswith("it's almost done")
    assert cleo == ""


def read_track(path):
    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", 16000)
        frames = [part for f in container.decode(audio=0) for part in resampler.resample(f)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def recognize_texts(whisper_model, tracks):
    updates = run_streams(whisper_model, run_gate(np.stack(tracks)), len(tracks))
    return [join_normalized(collect_words(channel_updates)) for channel_updates in updates]


@pytest.mark.slow
@pytest.mark.parametrize(("word", "count"), [("yes", 6), ("very", 7)])
def test_repeated_words_are_counted(whisper_model, word, count):
    track = synthesize_speech(f"{word} " * count + "good.", 150)
    assert recognize_texts(whisper_model, [track]) == [f"{word} " * count + "good"]


@pytest.mark.slow
def test_residue_unlike_its_source_has_no_words(whisper_model):
    source = synthesize_speech("We should look at the budget again before the end of the month.")
    residue = synthesize_speech("Please send the report.") / 100
    chunks = [
        chunk._replace(loudest_other_channel=other)
        for chunk, other in zip(
            create_open_segment(residue), create_open_segment(source), strict=False
        )
    ]
    (updates,) = run_streams(whisper_model, chunks)
    assert join_normalized(collect_words(updates)) == ""


@pytest.mark.slow
def test_quiet_speech_on_single_channel_is_transcribed(whisper_model):
    speech = synthesize_speech("Please send the report.")
    (result,) = recognize_texts(whisper_model, [np.concatenate([speech, speech / 100])])
    assert result.count("the report") == 2


@pytest.mark.slow
@pytest.mark.real_data
def test_silent_speakers_have_no_words_for_breath_or_residue(whisper_model, test_data):
    paths = [test_data / f"audio/ES2004a_750/{speaker}.flac" for speaker in "ABC"]
    tracks = [read_track(path)[12 * 16000 : 21 * 16000] for path in paths]
    text_a, text_b, text_c = recognize_texts(whisper_model, tracks)
    assert (text_a, text_c) == ("", "")
    assert "other functions" in text_b
