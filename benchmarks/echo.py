"""The effect of echo on Vosk's recognition of a call's near end.

    python -m benchmarks.echo AMI_DIRECTORY MANIFEST [MEETING]...

Each speaker of an excerpt is the near end in turn. The others' tracks, summed, are the far end,
whose simulated echo is added to the near end. The default is the test set's excerpts.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

from streamer.asr.first_pass import FirstPassRecognizer, group_by_channel, recognize_speech
from streamer.asr.vosk import VoskRecognizer
from streamer.audio.aec import EchoCanceller
from streamer.audio.vad_segmenter import VadSegmenter
from streamer.core.text import normalize_word
from streamer.core.types import Word
from streamer.corpora.alignment import align_words, count_word_errors
from streamer.corpora.ami import open_ami, read_sentences
from streamer.corpora.excerpts import read_manifest
from streamer.corpora.simulated_audio import EchoPath, add_echo
from streamer.evaluation.asr_cache import split_into_frames
from tests import fixtures

NO_ECHO = EchoPath(0, -np.inf)
ECHO_PATHS = [
    EchoPath(20, -10),
    EchoPath(120, -10, drift_ppm=100),
    EchoPath(200, -6, tail_s=0.4, drift_ppm=50, overdrive=2),
    EchoPath(300, 0, tail_s=0.5, drift_ppm=-50),
    EchoPath(490, -20, tail_db=6, drift_ppm=-200),
]


def generate_calls(directory, manifest, meetings):
    """Yield the near end's samples and words, then the far end's."""
    for excerpt in read_manifest(manifest):
        if excerpt.meeting not in meetings or len(excerpt.files) < 3:
            continue
        by_speaker, tracks = (
            excerpt.crop_meeting(read_sentences(directory, excerpt.meeting)).words_by_speaker,
            excerpt.read_samples(),
        )
        track_words = [
            by_speaker[name].words if name in by_speaker else [] for name in excerpt.files
        ]
        for index, track in enumerate(tracks):
            others = [
                word for words in track_words[:index] + track_words[index + 1 :] for word in words
            ]
            far = np.delete(tracks, index, 0).sum(0)
            yield track, track_words[index], far, sorted(others, key=lambda word: word.start)


def recognize_near_end(vosk, microphone, far):
    segmenter = VadSegmenter(["near", "far"])
    items = (
        segmenter.process_frames(split_into_frames(np.stack([microphone, far])))
        + segmenter.finish()
    )
    updates = recognize_speech(vosk.create_stream("near"), group_by_channel(items)[0])
    return [word for update in updates if update for word in update.words]


def find_unmatched(reference, hypothesis):
    return [
        word
        for word, index in zip(hypothesis, align_words(reference, hypothesis), strict=True)
        if index is None or normalize_word(reference[index].word) != normalize_word(word.word)
    ]


def measure_echo_path(vosk, cases, path):
    counts, delay_s = Counter(), path.delay_ms / 1000
    for seed, (near, near_words, far, others) in enumerate(cases):
        hypothesis = recognize_near_end(vosk, add_echo(near, far, path, seed), far)
        echoed = [Word(word.word, word.start + delay_s, word.end + delay_s) for word in others]
        unmatched = find_unmatched(near_words, hypothesis)
        errors, words = count_word_errors(near_words, hypothesis)
        counts.update(errors=errors, own=words, far=len(others))
        counts.update(echoed=len(unmatched) - len(find_unmatched(echoed, unmatched)))
        counts.update(extra=align_words(near_words, hypothesis).count(None))
    return (
        f"{counts['echoed'] / counts['far']:.1%} of {counts['far']} far words echoed, "
        f"{counts['extra']} extra words, "
        f"{counts['errors'] / counts['own']:.1%} errors in {counts['own']} own words"
    )


def main(directory, manifest, *meetings):
    meetings = meetings or open_ami(Path(directory)).splits["test"]
    vosk, cases = (
        FirstPassRecognizer(VoskRecognizer(fixtures.fetch_test_model())),
        list(generate_calls(Path(directory), Path(manifest), meetings)),
    )
    for path in (NO_ECHO, *ECHO_PATHS):
        print(f"{path}: {measure_echo_path(vosk, cases, path)}", flush=True)
    with patch.object(EchoCanceller, "process_chunk", lambda _, chunk, channels: (chunk, {})):
        print(f"Not cancelled, {ECHO_PATHS[1]}: {measure_echo_path(vosk, cases, ECHO_PATHS[1])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
