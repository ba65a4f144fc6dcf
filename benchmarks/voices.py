"""Diarization measurements that `evaluate` lacks: CPU, single-speaker tracks, and senko as a peer.

    python -m benchmarks.voices AMI_DIRECTORY MANIFEST [SENKO_PYTHON]

It uses the test set's excerpts. Streamer and senko are both scored on Vosk's words.
A word outside senko's segments goes to the nearest.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import streamer
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import SAMPLE_RATE
from streamer.corpora.ami import open_ami
from streamer.corpora.excerpts import read_manifest
from streamer.evaluation.benchmark import write_wav
from streamer.evaluation.metrics import score_speakers


def group_by_speaker(events):
    words = defaultdict(list)
    for act in (event for event in events if isinstance(event, streamer.Act)):
        words[act.speaker] += act.words
    return words


def run_replay(path, voices="auto"):
    with streamer.replay(path, options=streamer.Options(recogniser="vosk", voices=voices)) as run:
        return group_by_speaker(run)


def run_live(samples, voices="auto"):
    async def push(session):
        await session.push_audio(samples.T)
        await session.end_input()

    async def run_meeting():
        options = streamer.Options(recogniser="vosk", voices=voices, drafts=True)
        async with streamer.stream([ROOM_CHANNEL], SAMPLE_RATE, options=options) as session:
            push_task = asyncio.create_task(push(session))
            events = [event async for event in session]
            await push_task
        return group_by_speaker(events)

    return asyncio.run(run_meeting())


def assign_words(turns, words):
    def compute_distance(turn, word):
        middle = (word.start + word.end) / 2
        return max(turn[1] - middle, middle - turn[2])

    by_turn_speaker = defaultdict(list)
    for word in words:
        by_turn_speaker[
            min(turns, key=lambda turn: compute_distance(turn, word), default=[ROOM_CHANNEL])[0]
        ].append(word)
    return by_turn_speaker


def compare_systems(corpus, excerpts, senko_python, temp_directory):
    counts, cpu_s, all_words = defaultdict(Counter), Counter(), []
    paths = [
        write_wav(temp_directory / f"{n}.wav", item.read_samples())
        for n, item in enumerate(excerpts)
    ]
    references = [item.crop_meeting(corpus.read_meeting(item.meeting)) for item in excerpts]
    run_live(excerpts[0].read_samples()[:, :SAMPLE_RATE])  # Loading the models is not counted.
    for excerpt, path, reference in zip(excerpts, paths, references, strict=True):
        samples = excerpt.read_samples()
        for name, run, arguments in (
            ("Live, --voices off", run_live, (samples, "off")),
            ("Live", run_live, (samples,)),
            ("Replay, --voices off", run_replay, (path, "off")),
            ("Replay", run_replay, (path,)),
        ):
            start_s, words = time.process_time(), run(*arguments)
            cpu_s[name] += time.process_time() - start_s
            counts[name].update(score_speakers(reference, words)[1])
        all_words.append([word for speaker_words in words.values() for word in speaker_words])
    if senko_python:
        command = [senko_python, Path(__file__).with_name("senko_peer.py"), *paths]
        results = json.loads(subprocess.check_output(command).splitlines()[-1])
        for reference, words, result in zip(references, all_words, results, strict=True):
            counts["senko"].update(
                score_speakers(reference, assign_words(result["turns"], words))[1]
            )
            cpu_s["senko"] += result["cpu_s"]
    duration_s = sum(item.duration_s for item in excerpts)
    print(
        f"{len(excerpts)} excerpts, {duration_s:.0f} s: wrong speaker without and with overlap; CPU load"
    )
    for name, count in counts.items():
        isolated = count["misattributed_nonoverlap_words"] / count["nonoverlap_words"]
        overall = count["misattributed_words"] / count["attributed_words"]
        print(
            f"{name:22}{isolated:7.1%} of {count['nonoverlap_words']}{overall:7.1%} of {count['attributed_words']}{cpu_s[name] / duration_s:8.3f}"
        )


def measure_single_speaker(corpus, excerpts):
    """A separated track has residual crosstalk, so its speaker's own words are also counted apart."""
    tracks = [
        e._replace(files={speaker: path}) for e in excerpts for speaker, path in e.files.items()
    ]
    runs = {
        "live": lambda e: run_live(e.read_samples()),
        "replay": lambda e: run_replay(*e.files.values()),
    }
    for name, run in runs.items():
        counts = Counter()
        for track in tracks:
            hypothesis = run(track)
            sizes = [len(words) for words in hypothesis.values()]
            counts.update(
                words=sum(sizes), in_main_cluster=max(sizes, default=0), unsplit=len(sizes) == 1
            )
            counts.update(
                score_speakers(track.crop_meeting(corpus.read_meeting(track.meeting)), hypothesis)[
                    1
                ]
            )
        share, own = counts["in_main_cluster"] / counts["words"], counts["attributed_words"]
        print(
            f"One speaker, {name}, {len(tracks)} tracks: {share:.1%} of {counts['words']} words in "
            f"one cluster, and {1 - counts['misattributed_words'] / own:.1%} of the {own} while they spoke; "
            f"{counts['unsplit']} have no second cluster"
        )


def main(ami, manifest, senko_python=None):
    corpus = open_ami(Path(ami))
    excerpts = [e for e in read_manifest(Path(manifest)) if e.meeting in corpus.splits["test"]]
    with tempfile.TemporaryDirectory() as temp_directory:
        compare_systems(
            corpus,
            [e for e in excerpts if ROOM_CHANNEL in e.files],
            senko_python,
            Path(temp_directory),
        )
    measure_single_speaker(corpus, [e for e in excerpts if ROOM_CHANNEL not in e.files])


if __name__ == "__main__":
    main(*sys.argv[1:])
