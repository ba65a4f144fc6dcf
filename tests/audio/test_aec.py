"""Echo cancellation, with simulated echo of the demo's synthetic speech."""

import numpy as np
import pytest

from streamer.audio.aec import EchoCanceller
from streamer.audio.capture.device_stream import DeviceClock
from streamer.audio.vad_segmenter import SpeechChunk, VadSegmenter
from streamer.core.types import SAMPLE_RATE
from streamer.corpora.simulated_audio import EchoPath, add_crosstalk, add_echo
from streamer.evaluation.asr_cache import split_into_frames

SAMPLE_COUNT = 16 * SAMPLE_RATE
SILENCE = np.zeros(SAMPLE_COUNT, np.float32)


@pytest.fixture(scope="module")
def speech_tracks(demo_tracks):
    """Each speaker's track, with most of its silence removed."""
    chunks = demo_tracks.reshape(3, -1, SAMPLE_RATE // 10)
    return np.stack([np.resize(track[track.std(1) > 1e-3], SAMPLE_COUNT) for track in chunks])


def run_gate(*tracks):
    """Return the samples of each track that reach the recognizer."""
    output = np.zeros((len(tracks), len(tracks[0])), np.float32)
    for item in VadSegmenter([str(n) for n in range(len(tracks))]).process_frames(
        split_into_frames(np.stack(tracks))
    ):
        if isinstance(item, SpeechChunk):
            output[item.channel, item.first_sample :][: len(item.samples)] = item.samples
    return output


def measure_audible_s(samples):
    return (samples.reshape(-1, SAMPLE_RATE // 50).std(1) > 2e-3).sum() / 50


def compute_error_db(output, clean):
    return 10 * np.log10(np.square(output - clean).sum() / np.square(clean).sum() + 1e-12)


@pytest.mark.parametrize(
    "path",
    [
        EchoPath(20, -6),
        EchoPath(120, -10, drift_ppm=300),
        EchoPath(300, 0, tail_s=0.5, overdrive=1),
        EchoPath(500, -15, drift_ppm=-100),
    ],
)
def test_echo_is_removed_and_far_end_is_preserved(speech_tracks, path):
    microphone = add_echo(SILENCE, speech_tracks[0], path)
    near, far = run_gate(microphone, speech_tracks[0])
    assert measure_audible_s(microphone) > 10
    assert measure_audible_s(near) < 0.6
    assert compute_error_db(far, speech_tracks[0]) < -25


def test_near_end_speech_is_preserved_during_double_talk(speech_tracks):
    clean = np.concatenate([SILENCE[: SAMPLE_COUNT // 4], speech_tracks[1, SAMPLE_COUNT // 4 :]])
    microphone = add_echo(clean, speech_tracks[0], EchoPath(150, -3, drift_ppm=50))
    assert compute_error_db(microphone, clean) > -6
    assert compute_error_db(run_gate(microphone, speech_tracks[0])[0], clean) < -15


@pytest.mark.parametrize("new_path", [EchoPath(260, -10), EchoPath(120, 0), EchoPath(120, -np.inf)])
def test_filter_tracks_a_change_of_echo_path(speech_tracks, new_path):
    before, after = (
        add_echo(SILENCE, speech_tracks[0], path) for path in (EchoPath(120, -12), new_path)
    )
    microphone = np.concatenate([before[: SAMPLE_COUNT // 2], after[SAMPLE_COUNT // 2 :]])
    assert measure_audible_s(run_gate(microphone, speech_tracks[0])[0, SAMPLE_COUNT // 2 :]) < 1


def test_filter_tracks_echo_during_clock_correction(speech_tracks):
    clock, microphone = DeviceClock(), add_echo(SILENCE, speech_tracks[0], EchoPath(200, -6))
    blocks = [
        clock.align_block(block[None], (index + 1) * 0.04 * 0.9997 + 0.03 * (index == 0))[1][0]
        for index, block in enumerate(microphone.reshape(-1, 640))
    ]
    assert sum(map(len, blocks)) < SAMPLE_COUNT - 100
    assert (
        measure_audible_s(
            run_gate(np.concatenate([*blocks, SILENCE])[:SAMPLE_COUNT], speech_tracks[0])[0]
        )
        < 1
    )


def test_echo_of_two_far_end_tracks_is_removed(speech_tracks):
    is_first_speaker = np.arange(SAMPLE_COUNT) // (4 * SAMPLE_RATE) % 2 == 0
    far = speech_tracks[0] * is_first_speaker, speech_tracks[1] * ~is_first_speaker
    assert (
        measure_audible_s(run_gate(*far, add_echo(SILENCE, sum(far), EchoPath(180, -10)))[2]) < 1.2
    )


def test_channel_passes_unchanged_after_its_echo_ends(speech_tracks):
    far = np.tile(speech_tracks[0], 3)
    microphone = np.concatenate(
        [add_echo(SILENCE, speech_tracks[0], EchoPath(90, -6)), *speech_tracks[1:]]
    )
    assert np.array_equal(
        run_gate(microphone, far)[0, -16_000:],
        run_gate(speech_tracks[2], speech_tracks[0])[0, -16_000:],
    )


@pytest.mark.slow
def test_canceller_does_not_change_audio_without_echo(speech_tracks, demo_tracks, monkeypatch):
    meetings = [
        speech_tracks,
        demo_tracks,
        *(add_crosstalk(demo_tracks, seed=seed) for seed in range(2)),
    ]
    outputs = [run_gate(*tracks) for tracks in meetings]
    monkeypatch.setattr(EchoCanceller, "process_chunk", lambda _, chunk, channels: (chunk, {}))
    for tracks, with_canceller in zip(meetings, outputs, strict=True):
        assert np.array_equal(run_gate(*tracks), with_canceller)


def test_delayed_track_is_not_cancelled_as_echo_of_its_crosstalk(demo_tracks):
    tracks = add_crosstalk(demo_tracks, gains_db=[0])
    tracks[0], clean = np.roll(tracks[0], 2400), np.roll(demo_tracks[0], 2400)
    is_speech = (clean.reshape(-1, 320).std(1) > 0.01).repeat(320)
    assert compute_error_db(run_gate(*tracks)[0, is_speech], clean[is_speech]) < -15
