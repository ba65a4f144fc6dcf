"""Mapping of channels, streams and files to speakers, on the synthetic demo's speech."""

import math
import os
import shutil
import threading
import tracemalloc
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pytest

import streamer as library
from streamer.audio.channels.redundancy import ChannelPrior, find_redundant_channels
from streamer.audio.recording import Recording
from streamer.audio.streams import open_pipe
from streamer.core.errors import StreamerError
from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.benchmark import write_wav
from streamer.sources.discovery import open_replay
from tests.fixtures import parse_events, run_streamer
from tests.media import (
    SAMPLE_RATE,
    create_zoom_directory,
    encode_audio,
    encode_streams,
    measure_lag_s,
    read_files,
    read_recording,
)

LENGTH = 22 * SAMPLE_RATE
SILENCE = np.zeros(LENGTH, np.float32)
HISS = np.random.default_rng(0).normal(0, 0.003, LENGTH).astype(np.float32)
HUM = 0.01 * np.sign(np.sin(np.arange(LENGTH) * 2 * np.pi * 50 / SAMPLE_RATE)) + HISS / 10


@pytest.fixture(scope="module")
def speaker_tracks(demo_tracks):
    return demo_tracks[:, :LENGTH] / 2


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "meeting").mkdir()
    monkeypatch.chdir(directory)


def write_channels(name, *channels):
    return Path(write_wav(Path(f"{name}.wav"), np.array(channels)))


def delay_track(track, seconds):
    return np.pad(track, (round(seconds * SAMPLE_RATE), 0))[: len(track)]


def open_inputs(*inputs, tracks=None):
    return open_replay(inputs, math.inf, tracks=tracks)


def find_loudest_word(track):
    start = np.square(track).reshape(-1, 4000).sum(1).argmax() * 4000
    return slice(start, start + 4000)


ONE_MIX = {
    "inverted": lambda mix: [mix, -mix],
    "dc-offset": lambda mix: [mix + 0.2, mix - 0.05],
    "stereo-in-5.1": lambda mix: [mix, mix, *[SILENCE] * 4],
    "hiss-beside": lambda mix: [HISS, mix],
    "hum-beside": lambda mix: [mix, HUM],
    "crosstalk": lambda mix: [mix / 100, mix],
    "late-side": lambda mix: [delay_track(mix, 0.3), mix],
}


@pytest.mark.parametrize("kind", ONE_MIX)
def test_single_mix_channels_downmix_to_that_mix(speaker_tracks, kind):
    source = open_inputs(write_channels("call", *ONE_MIX[kind](speaker_tracks.sum(0))))
    speakers, samples, _ = read_recording(source.recording)
    assert speakers == source.mixed_channels == ("call",)
    assert np.allclose(samples[0], speaker_tracks.sum(0), atol=1e-3)
    assert len(source.warnings) == 1


def test_panned_mix_among_empty_channels_is_one_speaker(speaker_tracks):
    left, right = np.array([[1, 0.4, 0.7], [0.4, 1, 0.7]]) @ speaker_tracks
    assert read_files(write_channels("call", left, right, SILENCE, SILENCE))[0] == ("call",)


def test_duplicate_and_mix_streams_are_excluded(speaker_tracks):
    ana, ben, mix = (
        speaker_tracks[:1],
        speaker_tracks[1:2],
        speaker_tracks[:1] + speaker_tracks[1:2],
    )
    assert read_files(encode_streams(Path("twice.mkv"), [mix, mix], "flac", SAMPLE_RATE))[0] == (
        "twice",
    )
    source = open_inputs(
        encode_streams(Path("obs.mkv"), [mix, ana, ben, mix, 0 * mix], "aac", 32_000)
    )
    assert (source.speakers, source.mixed_channels) == (("obs-2", "obs-3"), ())
    assert "obs.mkv:2 to obs-2" in source.warnings[0]
    assert "obs.mkv:1 (a mix of the others)" in source.warnings[0]
    assert "obs.mkv:5 (empty)" in source.warnings[0]


def test_field_recorder_stereo_mix_is_excluded(speaker_tracks):
    mixes = np.array([[1, 0.4, 0.7], [0.4, 1, 0.7]]) @ speaker_tracks
    assert read_files(write_channels("take", *mixes, *speaker_tracks, HISS))[0] == (
        "take-3",
        "take-4",
        "take-5",
    )


REDUNDANT_FILES = {
    "mix": lambda a, b: write_channels("x", a + b),
    "balanced-mix": lambda a, b: write_channels("x", 1.5 * a - 0.3 * b),
    "late-inverted-mix": lambda a, b: write_channels("x", -delay_track(a + b, 0.4)),
    "short-mix": lambda a, b: write_channels("x", (a + b)[: 13 * SAMPLE_RATE]),
    "lossy-mix": lambda a, b: encode_audio(Path("x.opus"), (a + b)[None], "libopus"),
    "left-and-right": lambda a, b: write_channels("all", a, b),
    "clipped-copy": lambda a, b: write_channels("x", (4 * a).clip(-1, 1)),
    "lossy-copy": lambda a, b: encode_audio(Path("x.mp3"), a[None], "libmp3lame", 8000),
    "same-name": lambda a, b: encode_audio(Path("ana.wv"), a[None], "wavpack", SAMPLE_RATE),
    "empty": lambda a, b: write_channels("x", HISS),
}


@pytest.mark.parametrize("kind", REDUNDANT_FILES)
def test_redundant_file_is_excluded_and_reported(speaker_tracks, kind):
    _, plain, _ = read_files(
        write_channels("ana", speaker_tracks[0]), write_channels("ben", speaker_tracks[1])
    )
    assert open_inputs(".").warnings == []
    redundant_path, source = REDUNDANT_FILES[kind](*speaker_tracks[:2]), open_inputs(".")
    speakers, samples, _ = read_recording(source.recording)
    assert speakers == ("ana", "ben")
    assert np.array_equal(samples, plain)
    assert redundant_path.name in source.warnings[0].partition("left out")[2]


def test_channel_with_unique_speech_is_retained(speaker_tracks):
    ana, ben, cleo = speaker_tracks
    word = SILENCE.copy()
    word[find_loudest_word(ana)] = cleo[find_loudest_word(cleo)] / 2
    for third in (
        ana + ben + cleo,
        ana + ben + word,
        cleo + delay_track(ben, 0.04) / 2,
        word / 100,
    ):
        assert (
            len(
                read_files(
                    write_channels("ana", ana),
                    write_channels("ben", ben),
                    write_channels("x", third),
                )[0]
            )
            == 3
        )
    assert (
        len(
            read_files(write_channels("ana", ana + ben / 2), write_channels("ben", ben + ana / 2))[
                0
            ]
        )
        == 2
    )


def test_headset_mix_is_excluded_and_listener_is_retained(speaker_tracks):
    headsets = add_crosstalk(np.vstack([speaker_tracks, SILENCE]))
    speakers = read_files(write_channels("desk", *headsets, headsets.sum(0) / 2))[0]
    assert speakers == ("desk-1", "desk-2", "desk-3", "desk-4")


@pytest.mark.slow
def test_one_word_per_hour_is_detected_in_bounded_memory(speaker_tracks):
    def measure_detection(minutes, last):
        speech = np.split(np.stack([speaker_tracks[0], HISS / 10]), 220, 1)
        chunks = chain(*repeat(speech, minutes * 60 // 22), np.split(last, 220, 1))
        tracemalloc.start()
        try:
            return find_redundant_channels(
                chunks, [ChannelPrior(), ChannelPrior()]
            ), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    last = np.stack([speaker_tracks[0], HISS / 10])
    redundant, short = measure_detection(1, last)
    assert redundant == {1: []}
    last[1, -4000:] += speaker_tracks[2, find_loudest_word(speaker_tracks[2])] / 10
    redundant, long = measure_detection(60, last)
    assert redundant == {}
    assert long < 2 * short


def test_all_streams_of_all_files_are_mapped(speaker_tracks):
    encode_streams(Path("call.mkv"), [speaker_tracks[:1], speaker_tracks[1:2]], "flac", SAMPLE_RATE)
    write_channels("cleo", SILENCE)
    source = open_inputs(".")
    assert source.speakers == ("call-1", "call-2")
    assert "left out cleo.wav (empty)" in source.warnings[0]


def test_directory_audio_is_detected_by_content(speaker_tracks):
    encode_audio(Path("ana.m4a"), speaker_tracks[:1], "aac", 32_000)
    encode_audio(Path("ben.m4b"), speaker_tracks[1:2], "aac", 32_000)
    write_channels("cleo", speaker_tracks[2]).rename("cleo")
    Path("notes.txt").write_text("hello")
    Path("project.bin").write_bytes(np.random.default_rng(0).bytes(50_000))
    Path("older").mkdir()
    write_channels("older/take", speaker_tracks[0])
    source = open_inputs(".")
    assert source.speakers == ("ana", "ben", "cleo")
    skipped = [Path(warning.split()[1][:-1]).name for warning in source.warnings]
    assert skipped == ["notes.txt", "take.wav", "project.bin"]


@pytest.mark.slow
def test_zoom_mix_is_excluded_unless_it_has_another_speaker(speaker_tracks):
    ana, ben, cleo = speaker_tracks[:, None]
    processed = np.tanh(8 * (delay_track(ana[0], 0.1) + ben)) / 2
    for name, mix in {"plain": None, "processed": processed}.items():
        assert open_inputs(create_zoom_directory(Path(name), ana, ben, mix)).speakers == (
            "AnaSilva",
            "BenOkoro",
        )
    assert (
        len(open_inputs(create_zoom_directory(Path("phone"), ana, ben, ana + ben + cleo)).speakers)
        == 3
    )


def test_craig_affixes_are_stripped_from_names(speaker_tracks):
    write_channels("1-ana_0", speaker_tracks[0])
    write_channels("2-ben_okoro", speaker_tracks[1])
    assert open_inputs(".").speakers == ("1-ana_0", "2-ben_okoro")
    encode_audio(Path("raw.ogg"), speaker_tracks[2:], "libopus").rename("raw.dat")
    assert open_inputs(".").speakers == ("ana", "ben_okoro")


def test_named_speaker_is_never_split_or_excluded(speaker_tracks):
    write_channels("pair", *speaker_tracks[:2])
    write_channels("quiet", SILENCE)
    write_channels("a=b", speaker_tracks[2])
    source = open_inputs("Ana=pair.wav", "Ben=quiet.wav", "a=b.wav", "Eve=a=b.wav")
    assert source.speakers == ("Ana", "Ben", "Eve")
    assert "a=b.wav (a copy" in source.warnings[0]
    assert open_inputs("Ana=pair.wav").mixed_channels == ()
    assert open_inputs("a=b.wav").speakers == ("a=b",)


def test_channel_ranges_map_to_named_speakers(speaker_tracks):
    write_channels("desk", *speaker_tracks, speaker_tracks[2])
    source = open_inputs("Cleo=desk.wav:3-4", "Ana=desk.wav:1")
    for _ in range(2):
        assert np.allclose(read_recording(source.recording)[1], speaker_tracks[[2, 0]], atol=1e-4)
    assert (source.name, source.speakers) == ("desk", ("Cleo", "Ana"))
    assert "left out desk.wav:2" in source.warnings[0]


def test_tracks_all_and_mix_override_detection(speaker_tracks):
    mix = speaker_tracks.sum(0)
    assert open_inputs(write_channels("call", mix, mix), tracks="all").speakers == (
        "call-1",
        "call-2",
    )
    source = open_inputs(
        write_channels("ana", speaker_tracks[0]),
        write_channels("rest", *speaker_tracks[1:]),
        tracks="mix",
    )
    assert source.speakers == source.mixed_channels == ("room",)
    assert measure_lag_s(read_recording(source.recording)[1][0], mix) == 0


@pytest.mark.parametrize(
    ("inputs", "tracks", "cause"),
    [
        (["a.wav"], "some", "auto, all or mix"),
        (["Ana=a.wav:2"], None, "no such channel"),
        (["Ana=a.wav:0"], None, "no such channel"),
        (["Ana=a.wav", "Ana=a.wav"], None, "2 speakers are named"),
        (["Ana=b.wav"], None, "b.wav does not exist"),
        (["Ana=a.ctm"], None, "Only a recording"),
    ],
)
def test_invalid_mapping_is_rejected(inputs, tracks, cause):
    write_channels("a", HISS)
    Path("a.ctm").write_text("m 1 0 1 hello\n")
    options = library.Options(tracks=tracks)
    with pytest.raises(StreamerError, match=cause), library.replay(*inputs, options=options):
        pass


@pytest.mark.slow
def test_replay_reports_mapping_and_uses_names(vosk, speaker_tracks):
    ana, ben = speaker_tracks[:2, : 15 * SAMPLE_RATE]
    result = run_streamer(
        "replay",
        f"Ana={write_channels('s1', ana)}",
        write_channels("ben", ben),
        write_channels("all", ana + ben),
    )
    assert {act["speaker"] for act in parse_events(result.stdout, "act")} == {"Ana", "ben"}
    assert result.stderr.count("left out all.wav (a mix of the others)") == 1


def read_through_pipe(path, tracks="auto", speaker=None):
    os.mkfifo(fifo := Path("fifo"))
    (writer := threading.Thread(target=fifo.write_bytes, args=(path.read_bytes(),))).start()
    stream = open_pipe(fifo)
    speaker_map = stream.create_speaker_map(tracks, speaker)
    samples = np.hstack([frame.samples for frame in stream.read_frames(speaker_map)])
    writer.join()
    fifo.unlink()
    return list(speaker_map.speakers), samples


@pytest.mark.parametrize("kind", ["inverted", "dc-offset", "stereo-in-5.1"])
def test_piped_single_mix_downmixes_to_that_mix(speaker_tracks, kind):
    speakers, samples = read_through_pipe(
        write_channels("call", *ONE_MIX[kind](speaker_tracks.sum(0)))
    )
    assert speakers == ["room"]
    assert np.allclose(samples[0], speaker_tracks.sum(0), atol=1e-3)


def test_pipe_retains_initially_silent_channel(speaker_tracks):
    ana, ben = speaker_tracks[0], delay_track(speaker_tracks[1], 8)
    assert read_through_pipe(write_channels("call", ana, ben))[0] == ["room-1", "room-2"]
    assert read_through_pipe(write_channels("call", ana, ben), speaker="Ana")[0] == ["Ana"]
    assert read_through_pipe(write_channels("call", ana, ana), "all")[0] == ["room-1", "room-2"]
    assert np.allclose(
        read_through_pipe(write_channels("call", ana, ana, ben, ben))[1], ana + ben, atol=1e-3
    )


@pytest.mark.real_data
def test_real_headset_pairs_are_two_speakers_and_mix_is_excluded(test_data):
    excerpts = [sorted(path.glob("?.flac")) for path in (test_data / "audio").glob("*_*")]
    pairs = [files for files in excerpts if len(files) == 2]
    assert pairs
    for files in pairs:
        speakers, tracks, _ = read_files(*files)
        assert len(speakers) == 2
        assert read_files(write_channels("pair", *tracks))[0] == ("pair-1", "pair-2")
        mix = encode_audio(Path("x.m4a"), tracks.sum(0, keepdims=True), "aac")
        assert read_files(*files, mix)[0] == speakers
        copy = Path(shutil.copy(files[0], "x.flac"))
        assert Recording([*files, copy]).speakers == speakers


def reverberate(track, seed):
    """Convolve with a random impulse response of unit energy and a 250 ms tail."""
    response = np.random.default_rng(seed).standard_normal(4000) * np.logspace(0, -3, 4000)
    size = 2 * len(track)
    spectrum = np.fft.rfft(track, size) * np.fft.rfft(response / np.linalg.norm(response), size)
    return np.fft.irfft(spectrum)[: len(track)].astype(np.float32)


def simulate_room(tracks, gain=0.7):
    return gain * sum(reverberate(track, seed) for seed, track in enumerate(tracks)) + HISS / 3


def write_headsets(tracks):
    return [write_channels(f"mic{index}", track) for index, track in enumerate(tracks)]


@pytest.mark.parametrize("has_crosstalk", [False, True])
@pytest.mark.parametrize("gain", [0.3, 1.0])
def test_room_microphone_is_excluded_and_reported(speaker_tracks, has_crosstalk, gain):
    write_headsets(add_crosstalk(speaker_tracks) if has_crosstalk else speaker_tracks)
    write_channels("mic3", simulate_room(speaker_tracks, gain))
    source = open_inputs(".")
    assert source.speakers == ("mic0", "mic1", "mic2")
    assert "left out mic3.wav (a room microphone" in source.warnings[0]
    assert len(open_inputs(".", tracks="all").speakers) == 4
    assert len(open_inputs("mic0.wav", "mic1.wav", "mic2.wav", "Eve=mic3.wav").speakers) == 4


def test_room_microphone_passes_only_speech_without_headset(demo_tracks):
    ana, ben, _ = speaker_tracks = demo_tracks[:, : 2 * LENGTH] / 2
    room = (
        sum(reverberate(track, seed) for seed, track in enumerate(speaker_tracks))
        + np.tile(HISS, 2) / 3
    )
    source = open_inputs(*write_headsets([ana, ben]), write_channels("table", room))
    assert source.speakers == ("mic0", "mic1", "table")
    assert "table.wav is a room microphone with speech" in source.warnings[1]
    is_muted = ~read_recording(source.recording)[1][2].reshape(-1, 1600).any(1)
    powers = np.square(speaker_tracks).reshape(3, -1, 1600).sum(2)
    assert powers[:2, is_muted].sum() > 0.9 * powers[:2].sum()
    is_alone = np.convolve(powers[:2].sum(0) > 1e-3, np.ones(7), "same") == 0
    assert powers[2, is_muted & is_alone].sum() < 0.02 * powers[2, is_alone].sum()


@pytest.mark.parametrize("own_gain", [1.0, 0.3])
def test_headsets_with_heavy_crosstalk_are_not_muted(speaker_tracks, own_gain):
    scaled = speaker_tracks * np.float32([[1], [1], [own_gain]])
    tracks = [
        own + simulate_room(np.delete(scaled, row, 0), 0.35) for row, own in enumerate(scaled)
    ]
    speakers, samples, _ = read_files(*write_headsets(tracks))
    assert len(speakers) == 3
    assert np.allclose(samples, tracks, atol=1e-3)


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize("name", ["EN2002b_900", "ES2004a_750", "ES2004c_1120", "IS1009b_960"])
def test_real_room_microphone_is_excluded(test_data, name):
    source = open_inputs(directory := test_data / "audio" / name)
    assert source.speakers == tuple(sorted(path.stem for path in directory.glob("?.flac")))
    assert "left out room.flac" in source.warnings[0]
