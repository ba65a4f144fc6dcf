"""Counts the acts and words inserted on non-speech, with one pass and with two.

    python -m benchmarks.noise AMI_DIRECTORY MANIFEST dev|test

The sounds are synthetic ones, seeded by the split, and the laughs and coughs that AMI annotates in the
split's excerpts, excluding any overlap with words.
"""

import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import streamer
from benchmarks.sounds import SOUNDS, concatenate_with_noise_floor, generate_clips
from benchmarks.splits import SPLITS, read_split
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import SAMPLE_RATE
from streamer.evaluation.benchmark import write_wav

RECOGNIZERS = ("vosk", "both")
CLIPS_PER_SOUND = 6
MIN_CLIP_S = 0.3


def extract_annotated_clips(ami, excerpt):
    for name, track in zip(excerpt.files, excerpt.read_samples(), strict=True):
        is_sound, is_word = np.zeros((2, len(track)), bool)
        for path in Path(ami).glob(f"words/{excerpt.meeting}.*.words.xml"):
            is_on_track = name in (ROOM_CHANNEL, path.name.split(".")[1])
            for element in ElementTree.parse(path).iterfind("*[@starttime][@endtime]"):
                times = (
                    float(element.get(key)) - excerpt.offset_s for key in ("starttime", "endtime")
                )
                span = slice(*(max(round(time * SAMPLE_RATE), 0) for time in times))
                is_word[span] |= is_on_track and element.tag == "w"
                is_sound[span] |= is_on_track and element.get("type") in ("laugh", "cough")
        edges = np.flatnonzero(np.diff(is_sound & ~is_word, prepend=False, append=False))
        for first, last in edges.reshape(-1, 2):
            if last - first >= MIN_CLIP_S * SAMPLE_RATE and track[first:last].any():
                yield track[first:last]


def generate_noise_sets(ami, manifest, split):
    for sound in SOUNDS:
        yield (
            f"synthetic {sound.__name__.removeprefix('generate_')}",
            generate_clips(sound, CLIPS_PER_SOUND, SPLITS.index(split)),
        )
    excerpts = read_split(manifest, split)
    yield (
        "AMI's laughs and coughs",
        [clip for e in excerpts for clip in extract_annotated_clips(ami, e)],
    )


def count_acts_and_words(path, recognizer):
    with streamer.replay(
        path, options=streamer.Options(recogniser=recognizer, voices="off")
    ) as session:
        acts = [event for event in session if isinstance(event, streamer.Act)]
    return len(acts), sum(len(act.words) for act in acts)


def main(ami, manifest, split):
    print("| Sound | Clips |", *(f"{name}: acts | words |" for name in RECOGNIZERS))
    print("|---" * (2 + 2 * len(RECOGNIZERS)) + "|")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "noise.wav"
        for title, clips in generate_noise_sets(ami, manifest, split):
            write_wav(path, concatenate_with_noise_floor(clips)[None])
            rows.append(
                [len(clips), *(n for r in RECOGNIZERS for n in count_acts_and_words(path, r))]
            )
            print(f"| {title} |", *(f"{count} |" for count in rows[-1]), flush=True)
    print("| All |", *(f"{count} |" for count in np.sum(rows, 0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
