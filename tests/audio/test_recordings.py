"""Reading and gating of audio files, on the synthetic demo's speech."""

import numpy as np
import pytest

from streamer.audio.vad_segmenter import Gate
from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.asr_cache import split_into_frames
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.fixtures import run_streamer
from tests.media import SAMPLE_RATE, encode_audio, measure_lag_s, read_files


@pytest.fixture(scope="module")
def initial_tracks(demo_tracks):
    return demo_tracks[:, : 22 * SAMPLE_RATE]


def test_quiet_backchannel_under_loud_speech_opens_gate(demo_tracks):
    speech = demo_tracks[0][np.convolve(abs(demo_tracks[0]), np.ones(800), "same") > 1][
        : 8 * SAMPLE_RATE
    ]
    onset = int((abs(demo_tracks[2]) > 0.05).argmax())
    tracks = np.stack([np.pad(speech, (SAMPLE_RATE, 0)), np.zeros(9 * SAMPLE_RATE, np.float32)])
    tracks[1, 6 * SAMPLE_RATE : 6 * SAMPLE_RATE + 5000] = demo_tracks[2, onset : onset + 5000] * 0.3
    gate = Gate(2)
    chunks = [
        p
        for f in split_into_frames(add_crosstalk(tracks, (6, -6)))
        for p in gate.process_chunk(f.chunk_index, f.samples)
    ]
    open_times_s = [p.first_sample / SAMPLE_RATE for p in chunks if p.channel == 1]
    assert 5.7 <= min(open_times_s) <= 6.0
    assert 6.2 <= max(open_times_s) <= 6.9


@pytest.mark.parametrize(
    ("name", "codec", "rate", "sample_format"),
    [
        ("a.m4a", "aac", 44_100, None),
        ("a.mp4", "aac", 48_000, None),
        ("a.webm", "libopus", 48_000, None),
        ("a.mp3", "libmp3lame", 22_050, None),
        ("a.flac", "flac", 96_000, "s32"),
        ("a.wav", "pcm_s24le", 96_000, None),
        ("a.wav", "pcm_f32le", 48_000, None),
        ("a.wav", "pcm_u8", 8_000, None),
    ],
)
def test_stereo_mix_in_any_format_is_one_speaker(
    initial_tracks, tmp_path, name, codec, rate, sample_format
):
    mix = initial_tracks[:, : 9 * SAMPLE_RATE].sum(0)
    speakers, samples, gaps = read_files(
        encode_audio(tmp_path / name, np.stack([mix, 0.8 * mix]), codec, rate, sample_format)
    )
    assert (speakers, gaps) == (("a",), [])
    assert abs(measure_lag_s(samples[0], mix)) < 0.03


def test_channels_with_distinct_speech_are_speakers(initial_tracks, tmp_path):
    tracks = add_crosstalk(
        np.vstack([initial_tracks, np.zeros((2, initial_tracks.shape[1]), np.float32)]), [0]
    )
    write_wav(tmp_path / "desk.wav", tracks)
    assert read_files(tmp_path / "desk.wav")[0] == tuple(f"desk-{n}" for n in range(1, 6))


def test_panned_mix_is_one_speaker(initial_tracks, tmp_path):
    write_wav(tmp_path / "call.wav", np.array([[1, 0.4, 0.7], [0.4, 1, 0.7]]) @ initial_tracks)
    assert read_files(tmp_path / "call.wav")[0] == ("call",)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.flac", "flac"), ("a.m4a", "aac"), ("a.ogg", "libopus"), ("a.mp3", "libmp3lame")],
)
def test_damaged_interval_gives_gap_and_preserves_timestamps(initial_tracks, tmp_path, name, codec):
    path = encode_audio(
        tmp_path / name, add_crosstalk(initial_tracks.sum(0, keepdims=True), [0]), codec
    )
    _, intact, _ = read_files(path)
    data = bytearray(path.read_bytes())
    first, count = len(data) // 3, len(data) // 12
    data[first : first + count] = bytes(count)
    path.write_bytes(data)
    _, damaged, gaps = read_files(path)
    assert {each.reason for each in gaps} == {"damaged"}
    assert 5 < gaps[0].start < gaps[-1].end < 12
    tails = [
        abs(samples[0, 13 * SAMPLE_RATE : 21 * SAMPLE_RATE]).reshape(-1, 1600).mean(1)
        for samples in (intact, damaged)
    ]
    assert np.corrcoef(*tails)[0, 1] > 0.9


def test_empty_file_is_rejected_in_one_line(tmp_path):
    (tmp_path / "a.flac").touch()
    (line,) = run_streamer("replay", tmp_path / "a.flac", status=1).stderr.splitlines()
    assert "is empty" in line


def test_non_audio_files_are_rejected(tmp_path):
    (tmp_path / "a.wav").write_text("not audio")
    (tmp_path / "list.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{fixtures.DEMO}/ana.opus\n#EXT-X-ENDLIST\n"
    )
    for name in ("a.wav", "list.m3u8"):
        assert "Could not read" in run_streamer("replay", tmp_path / name, status=1).stderr
