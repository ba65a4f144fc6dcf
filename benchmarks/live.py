"""Compares Streamer with WhisperLiveKit on one microphone in real time, both with base.en.

    python -m venv peers
    peers/bin/pip install torch==2.13.0 safetensors whisperlivekit==0.2.26 faster-whisper==1.2.1 \\
        senko==0.2.2 --no-binary senko
    peers/bin/hf download openai/whisper-base.en config.json model.safetensors --local-dir base.en
    python -m benchmarks.live AMI_DIRECTORY MANIFEST --peer peers/bin/python base.en

senko needs `torch.jit.load`, which torch 2.16 lacks, and is built here, as its wheel needs AVX-512.
Each excerpt is a meeting. Streamer has its default settings, except for AMI's tags, which the
dialogue act error rate (DER) needs.
Lag is wall time from a word's end in the reference to the act or the commit that contains it, over
the correctly recognized words.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import msgspec

from benchmarks import rooms
from benchmarks.measuring import (
    compute_percentiles,
    load_or_measure,
    measure_output,
    print_comparison,
)
from streamer import Act, Word
from streamer.corpora.alignment import normalize_for_wer
from streamer.evaluation.benchmark import write_wav
from streamer.evaluation.runner import sum_error_counts
from streamer.model_store.whisper_models import locate_model

CPU, MEMORY = "CPU seconds a second", "Peak memory, MB"
LAGS = "Word lag, median, s", "Word lag, 95th percentile, s"
FORMATS = {
    CPU: ".3f",
    **rooms.ERROR_FORMATS,
    MEMORY: ".0f",
    **dict.fromkeys(LAGS, ".2f"),
    rooms.DER: ".1f",
}


def run_measured(*command):
    usage, (*_, result) = measure_output(command)
    return result | {"peak_mb": usage.peak_mb}


def push_meetings(mode, tags, paths):
    """Each meeting's `acts` are pairs of an act and its arrival."""
    result = run_measured(sys.executable, "-m", "benchmarks.pushing", mode, tags, *paths)
    for meeting in result["meetings"]:
        meeting["acts"] = [(msgspec.convert(act, Act), at) for act, at in meeting["acts"]]
    return result


def compute_metrics(result, arrivals, references, duration_s):
    """`arrivals` has, for each meeting, pairs of a word and its arrival time."""
    pairs, lags = [], []
    for reference, timed_words in zip(references, arrivals, strict=True):
        reference_words, hypothesis = (
            rooms.get_reference_words(reference),
            [word for word, _ in timed_words],
        )
        pairs.append((reference_words, hypothesis))
        lags += rooms.compute_word_lags(reference_words, hypothesis, [at for _, at in timed_words])
    return {
        CPU: result["cpu_s"] / duration_s,
        MEMORY: result["peak_mb"],
        **rooms.compute_error_rates(pairs),
        **dict(zip(LAGS, compute_percentiles(lags, 50, 95), strict=True)),
    }


def measure_streamer(paths, references, duration_s):
    result = push_meetings("sequential", "ami", paths)
    meetings = [meeting["acts"] for meeting in result["meetings"]]
    arrivals = [
        sorted(((w, at) for act, at in acts for w in act.words), key=lambda pair: pair[0].start)
        for acts in meetings
    ]
    error_counts = map(
        rooms.count_errors, references, ([act for act, _ in acts] for acts in meetings), strict=True
    )
    return compute_metrics(result, arrivals, references, duration_s) | {
        rooms.DER: sum_error_counts(error_counts).compute_rate("der")
    }


def compute_peer_metrics(result, references, duration_s):
    arrivals = [
        [(Word(*word), at) for *word, at in rooms.join_tokens(tokens)]
        for tokens in result["meetings"]
    ]
    return compute_metrics(result, arrivals, references, duration_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    rooms.add_arguments(parser, ("PYTHON", "PUBLISHED_MODEL"))
    parser.add_argument("--seconds", type=float, help="use only the start of each excerpt")
    arguments = parser.parse_args()
    excerpts = rooms.read_room_excerpts(arguments.manifest, arguments.split, arguments.seconds)[
        : arguments.excerpts
    ]
    references, duration_s = (
        rooms.read_references(arguments.ami, excerpts),
        sum(e.duration_s for e in excerpts),
    )
    systems = {}
    with tempfile.TemporaryDirectory() as temp_directory:
        paths = [
            write_wav(Path(temp_directory, f"{number}.wav"), rooms.concatenate_excerpts([item]))
            for number, item in enumerate(excerpts)
        ]

        def run_peer():
            script, (python, published) = (
                Path(__file__).with_name("livekit_peer.py"),
                arguments.peer,
            )
            return run_measured(python, script, published, locate_model(None), *paths)

        if not arguments.peer_only:
            systems["Streamer"] = measure_streamer(paths, references, duration_s)
        if result := load_or_measure(
            arguments.keep, repr([e[:3] for e in excerpts]), arguments.peer and run_peer
        ):
            systems["WhisperLiveKit"] = compute_peer_metrics(result, references, duration_s)
    words = sum(
        1
        for reference in references
        for _ in normalize_for_wer(rooms.get_reference_words(reference))
    )
    print_comparison(
        f"{len(excerpts)} excerpts, {duration_s:.0f} s, {words} words", FORMATS, systems
    )


if __name__ == "__main__":
    main()
