"""Wrong headers, truncation, format changes and DTX, on the synthetic demo's speech."""

import numpy as np
import pytest

from tests.media import SAMPLE_RATE, encode_audio, encode_streams, measure_lag_s, read_files

PCM = {"wav": "<i2", "w64": "<i2", "caf": ">i2", "aiff": ">i2"}


@pytest.fixture(scope="module")
def mix(demo_tracks):
    return demo_tracks[:, : 12 * SAMPLE_RATE].sum(0, keepdims=True) / 2


def get_pcm_codec(suffix):
    return "pcm_s16le" if PCM[suffix][0] == "<" else "pcm_s16be"


@pytest.mark.parametrize("suffix", PCM)
def test_audio_beyond_stale_header_is_read(mix, tmp_path, suffix):
    path = encode_audio(
        tmp_path / f"a.{suffix}", mix[:, : 2 * SAMPLE_RATE], get_pcm_codec(suffix), SAMPLE_RATE
    )
    stale = path.read_bytes() + (mix[0, 2 * SAMPLE_RATE :] * 32767).astype(PCM[suffix]).tobytes()
    path.write_bytes(stale)
    _, samples, gaps = read_files(path)
    assert np.allclose(samples, mix, atol=1e-3)
    assert (gaps, path.read_bytes()) == ([], stale)


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_placeholder_size_is_ignored(mix, tmp_path, size):
    path = encode_audio(tmp_path / "a.wav", mix, "pcm_s16le", SAMPLE_RATE)
    head, name, rest = path.read_bytes().partition(b"data")
    path.write_bytes(head + name + size.to_bytes(4, "little") + rest[4:])
    _, samples, gaps = read_files(path)
    assert (samples.shape, gaps) == (mix.shape, [])


@pytest.mark.parametrize("tag", [b"iXML" + (8000).to_bytes(4, "little"), b"ID3\4\0\0\0\0"])
def test_trailing_metadata_is_not_decoded(mix, tmp_path, tag):
    path = encode_audio(tmp_path / "a.wav", mix, "pcm_s16le", SAMPLE_RATE)
    path.write_bytes(path.read_bytes() + tag + b"x" * 8000)
    assert read_files(path)[1].shape == mix.shape


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [*((suffix, get_pcm_codec(suffix)) for suffix in PCM), ("mp3", "libmp3lame"), ("flac", "flac")],
)
def test_truncated_file_ends_with_gap(mix, tmp_path, suffix, codec):
    path = encode_audio(tmp_path / f"a.{suffix}", mix, codec, SAMPLE_RATE)
    assert read_files(path)[2] == []
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    _, samples, (gap,) = read_files(path)
    assert 4 < gap.start < 8
    assert gap.end == pytest.approx(12, abs=0.2)
    assert abs(measure_lag_s(samples[0], mix[0, : 4 * SAMPLE_RATE])) < 0.08


def test_each_stream_of_truncated_file_has_gap(demo_tracks, tmp_path):
    path = encode_streams(
        tmp_path / "a.mkv", demo_tracks[:2, None, : 22 * SAMPLE_RATE], "pcm_s16le", SAMPLE_RATE
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert {(gap.speaker, round(gap.end)) for gap in read_files(path)[2]} == {
        ("a-1", 22),
        ("a-2", 22),
    }


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("suffix", "codec"), [("aac", "aac"), ("mp3", "libmp3lame"), ("ts", "aac"), ("ogg", "libopus")]
)
def test_rate_and_channel_change_preserves_timestamps(mix, tmp_path, suffix, codec, order):
    forms = [(1, 16_000), (2, 48_000)][::order]
    parts = [
        encode_audio(tmp_path / f"a.{suffix}", half.repeat(channels, 0), codec, rate).read_bytes()
        for half, (channels, rate) in zip(np.split(mix, 2, 1), forms, strict=True)
    ]
    (path := tmp_path / f"whole.{suffix}").write_bytes(b"".join(parts))
    speakers, samples, gaps = read_files(path)
    assert (speakers, gaps) == (("whole",), [])
    assert (
        abs(measure_lag_s(samples[0, 7 * SAMPLE_RATE :], mix[0, 7 * SAMPLE_RATE :])) < 0.25
    )  # Each part is padded.


@pytest.mark.parametrize("suffix", ["ogg", "webm"])
def test_dtx_silence_has_no_gap_and_preserves_timestamps(mix, tmp_path, suffix):
    loudest = abs(mix).argmax()
    word = mix[:, loudest - 4000 : loudest + 4000]
    paused = np.hstack([mix, word, np.zeros((1, 4 * SAMPLE_RATE), np.float32), word, mix])
    path = encode_streams(tmp_path / f"a.{suffix}", [paused], "libopus", unsent_s=(12.7, 16.45))
    _, samples, gaps = read_files(path)
    assert gaps == []
    for first in (12 * SAMPLE_RATE, round(16.5 * SAMPLE_RATE)):
        assert abs(measure_lag_s(samples[0, first:], word[0])) < 0.02


def test_missing_speech_packets_give_gap(mix, tmp_path):
    start_s = abs(mix).argmax() / SAMPLE_RATE + 0.02
    path = encode_streams(tmp_path / "a.webm", [mix], "libopus", unsent_s=(start_s, start_s + 1))
    (gap,) = read_files(path)[2]
    assert (gap.start, gap.end) == pytest.approx((start_s, start_s + 1), abs=0.1)


def test_damage_during_silence_gives_gap(mix, tmp_path):
    hiss = np.random.default_rng(0).normal(0, 1e-3, (1, 10 * SAMPLE_RATE)).astype(np.float32)
    data = bytearray(
        encode_audio(tmp_path / "a.ogg", np.hstack([mix, hiss, mix]), "libopus").read_bytes()
    )
    data[len(data) // 2 : len(data) // 2 + 100] = bytes(100)
    (tmp_path / "a.ogg").write_bytes(data)
    (gap,) = read_files(tmp_path / "a.ogg")[2]
    assert 12 < gap.start < gap.end < 22


@pytest.mark.parametrize("fraction", [0.51, 0.83])
@pytest.mark.parametrize(
    ("suffix", "codec", "muxer_options"),
    [
        ("ogg", "flac", {}),
        ("opus", "libopus", {}),
        ("wma", "wmav2", {}),
        ("ts", "aac", {}),
        ("m2ts", "ac3", {}),
        ("aac", "aac", {}),
        ("ac3", "ac3", {}),
        ("mp2", "mp2", {}),
        ("mp3", "libmp3lame", {"write_xing": "0", "write_id3v1": "1"}),
        ("webm", "libopus", {"live": "1"}),
        ("m4a", "aac", {"movflags": "empty_moov", "frag_duration": "200000"}),
    ],
)
def test_only_truncated_container_has_gap(mix, tmp_path, suffix, codec, muxer_options, fraction):
    path = tmp_path / f"a.{suffix}"
    encode_streams(path, [mix[:, : 6 * SAMPLE_RATE]], codec, muxer_options=muxer_options)
    assert read_files(path)[2] == []
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    (gap,) = read_files(path)[2]
    assert gap.reason == "damaged"
    assert gap.start == pytest.approx(6 * fraction, abs=1.3)
    if suffix == "wma":
        assert gap.end == pytest.approx(6, abs=0.2)


def test_ogg_truncated_at_page_boundary_has_gap(mix, tmp_path):
    path = encode_audio(tmp_path / "a.opus", mix[:, : 4 * SAMPLE_RATE], "libopus")
    path.write_bytes(path.read_bytes().rpartition(b"OggS")[0])
    assert len(read_files(path)[2]) == 1


@pytest.mark.parametrize("tag", [b"TAG" + bytes(125), b"APETAGEX" + bytes(900)])
@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp3", "libmp3lame"), ("aac", "aac"), ("flac", "flac"), ("opus", "libopus")],
)
def test_trailing_tag_is_not_truncation(mix, tmp_path, suffix, codec, tag):
    path = encode_audio(tmp_path / f"a.{suffix}", mix[:, : 2 * SAMPLE_RATE], codec)
    path.write_bytes(path.read_bytes() + tag)
    assert read_files(path)[2] == []
