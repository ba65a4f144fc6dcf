"""Which files of a directory or command line are one meeting. The speech is synthetic."""

import math

import pytest

import streamer
from streamer.core.errors import StreamerError
from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.benchmark import write_wav
from streamer.sources.discovery import open_replay
from tests.fixtures import parse_events, run_streamer
from tests.media import SAMPLE_RATE

SENTENCE = "we should order the new parts before the end of this month"


def write_cues(path, cues):
    """Write (start_s, text) pairs as 4 s cues, in the subtitle format of the path's suffix."""
    separator = "," if path.suffix == ".srt" else "."

    def format_time(seconds):
        return f"00:{seconds // 60:02}:{seconds % 60:02}{separator}000"

    blocks = [
        f"{index + 1}\n{format_time(start_s)} --> {format_time(start_s + 4)}\n{text}\n"
        for index, (start_s, text) in enumerate(cues)
    ]
    path.write_text("\n".join(blocks if path.suffix == ".srt" else ["WEBVTT\n", *blocks]))
    return path


def write_dialogue(path, speakers, start_s=0):
    cues = [(start_s + 10 * n, f"<v {speakers[n % 2]}>{SENTENCE}") for n in range(6)]
    return write_cues(path, cues)


def write_audio(directory, **tracks):
    for name, track in tracks.items():
        write_wav(directory / f"{name}.wav", track[None], len(track) / SAMPLE_RATE)


def open_directory(directory, **options):
    return open_replay([directory], math.inf, **options)


@pytest.mark.slow
def test_consecutive_parts_are_refused_unless_overridden(demo_tracks, tmp_path):
    mix = demo_tracks.sum(0)
    write_audio(
        tmp_path, first=mix[: 25 * SAMPLE_RATE], second=mix[25 * SAMPLE_RATE : 50 * SAMPLE_RATE]
    )
    for inputs in ([tmp_path], sorted(tmp_path.iterdir())):
        with pytest.raises(StreamerError, match=r"consecutive parts.*--one-meeting"):
            open_replay(inputs, math.inf)
    assert open_directory(tmp_path, one_meeting=True).speakers == ("first", "second")
    named = [f"{path.stem}={path}" for path in sorted(tmp_path.iterdir())]
    assert open_replay(named, math.inf).speakers == ("first", "second")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("talk part 1", "talk part 2"), "numbered parts"),
        (("sync 2031-03-02", "sync 2031-03-09"), "different dates"),
    ],
)
def test_file_names_decide_for_short_recordings(demo_tracks, tmp_path, names, message):
    mix = demo_tracks.sum(0)
    write_audio(
        tmp_path,
        **{names[0]: mix[: 6 * SAMPLE_RATE], names[1]: mix[20 * SAMPLE_RATE : 24 * SAMPLE_RATE]},
    )
    with pytest.raises(StreamerError, match=message):
        open_directory(tmp_path)


@pytest.mark.parametrize("has_crosstalk", [False, True])
def test_numbered_tracks_of_unequal_length_are_one_meeting(demo_tracks, tmp_path, has_crosstalk):
    ana, ben, cleo = add_crosstalk(demo_tracks) if has_crosstalk else demo_tracks
    write_audio(tmp_path, in001=ana, in002=ben, in003=cleo[: 22 * SAMPLE_RATE])
    assert open_directory(tmp_path).speakers == ("in001", "in002", "in003")


def test_sparse_meetings_with_independent_overlap_are_refused(tmp_path):
    for name, period_s in (("north", 17), ("south", 23)):
        write_cues(tmp_path / f"{name}.vtt", [(s, SENTENCE) for s in range(0, 900, period_s)])
    with pytest.raises(StreamerError, match="separate meetings"):
        open_directory(tmp_path)


@pytest.mark.slow
def test_dialogues_that_never_overlap_are_refused_unless_overridden(tmp_path):
    write_dialogue(tmp_path / "north.vtt", ("Ana", "Ben"))
    write_dialogue(tmp_path / "south.vtt", ("Cleo", "Dev"), start_s=5)
    with pytest.raises(StreamerError, match="several speakers"), streamer.replay(tmp_path):
        pass
    with streamer.replay(tmp_path, options=streamer.Options(one_meeting=True)) as session:
        assert list(session)
    result = run_streamer("replay", tmp_path, "--one-meeting", "--scorer", "ngram")
    assert len({act["speaker"] for act in parse_events(result.stdout, "act")}) == 4


def test_one_speaker_in_two_files_at_once_is_refused(tmp_path):
    for name, start_s in (("north", 0), ("south", 5)):
        cues = [(start_s + 10 * n, f"<v Ana>{SENTENCE}") for n in range(3)]
        write_cues(tmp_path / f"{name}.vtt", cues)
    with pytest.raises(StreamerError, match="the speaker Ana"):
        open_directory(tmp_path)


def test_transcript_parts_on_one_timeline_are_one_meeting(tmp_path):
    write_dialogue(tmp_path / "part1.vtt", ("Ana", "Ben"))
    write_dialogue(tmp_path / "part2.vtt", ("Ana", "Ben"), start_s=60)
    assert open_directory(tmp_path).speakers == ("Ana", "Ben")


def test_speakers_in_different_formats_are_all_read_and_duplicates_once(tmp_path):
    for name in ("ana.vtt", "ana.srt", "ana.en.srt"):
        write_cues(tmp_path / name, [(0, SENTENCE)])
    write_cues(tmp_path / "ben.srt", [(5, "I can send the order today")])
    (tmp_path / "info.json").write_text('{"title": "planning"}')
    (tmp_path / "README.txt").write_text("Exported after the planning meeting.\n")
    (tmp_path / "chat.txt").write_text("00:00:03\tAna:\tsee the link\n00:00:09\tBen:\tthanks\n")
    (tmp_path / "notes.docx").write_bytes(b"PK")
    source = open_directory(tmp_path)
    assert source.speakers == ("ana", "ben")
    skipped = " ".join(warning for warning in source.warnings if warning.startswith("Skipped"))
    expected = ("ana.srt", "ana.en.srt", "info.json", "README.txt", "chat.txt", "notes.docx")
    assert all(name in skipped for name in expected)
