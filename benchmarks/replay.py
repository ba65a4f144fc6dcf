"""Compares `streamer replay` with faster-whisper followed by senko, on a one-microphone recording.

    python -m benchmarks.replay AMI_DIRECTORY MANIFEST --minutes 60 --peer peers/bin/python

`benchmarks.live` says how to install the peers. The recording is the concatenated excerpts, repeated,
and each is scored by itself. Loading is included. Streamer has its default settings, but for AMI's
tags, which DER needs. senko caches compiled code, so its first run is slower.
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks import rooms
from benchmarks.measuring import load_or_measure, measure_output, print_comparison
from streamer import Act, Word
from streamer.evaluation.benchmark import write_wav
from streamer.evaluation.runner import sum_error_counts
from streamer.model_store.whisper_models import locate_model
from tests import fixtures

WALL, SPEED, CPU, MEMORY = "Wall time, s", "Times real time", "CPU seconds", "Peak memory, MB"
WHISPER, SENKO = "  faster-whisper's part, s", "  senko's, without loading, s"
FORMATS = {
    **dict.fromkeys([WALL, WHISPER, SENKO, SPEED, CPU], ".1f"),
    MEMORY: ".0f",
    **rooms.ERROR_FORMATS,
    rooms.DER: ".1f",
}


def generate_layout(excerpts, duration_s):
    """Yield (start time, excerpt), cycling through `excerpts` until `duration_s` is filled."""
    offset_s = 0
    for excerpt in cycle(excerpts):
        if offset_s >= duration_s:
            return
        yield offset_s, excerpt._replace(duration_s=min(excerpt.duration_s, duration_s - offset_s))
        offset_s += excerpt.duration_s


def crop_words(words, offset_s, excerpt):
    inside = (w for w in words if 0 <= (w.start + w.end) / 2 - offset_s < excerpt.duration_s)
    return tuple(Word(w.word, w.start - offset_s, w.end - offset_s) for w in inside)


def compute_metrics(usages, words, layout, references):
    words = sorted(words, key=lambda word: word.start)
    hypothesis = [crop_words(words, *entry) for entry in layout]
    walls, cpus, peaks = zip(*usages, strict=True)
    return {
        WALL: sum(walls),
        SPEED: sum(excerpt.duration_s for _, excerpt in layout) / sum(walls),
        CPU: sum(cpus),
        MEMORY: max(peaks),
        **rooms.compute_error_rates(
            list(zip(map(rooms.get_reference_words, references), hypothesis, strict=True))
        ),
    }


def measure_streamer(wav, layout, references):
    usage, events = measure_output([*fixtures.STREAMER, "replay", wav, "--tags", "ami"])
    acts = [msgspec.convert(event, Act) for event in events if event["type"] == "act"]
    error_counts = []
    for entry, reference in zip(layout, references, strict=True):
        inside = [replace(a, words=words) for a in acts if (words := crop_words(a.words, *entry))]
        error_counts.append(rooms.count_errors(reference, inside))
    words = [word for act in acts for word in act.words]
    return compute_metrics([usage], words, layout, references) | {
        rooms.DER: sum_error_counts(error_counts).compute_rate("der")
    }


def run_peers(python, wav):
    script = Path(__file__).with_name
    whisper, (*_, tokens) = measure_output(
        [python, script("whisper_peer.py"), locate_model(None), wav]
    )
    senko, (*_, (diarization,)) = measure_output([python, script("senko_peer.py"), wav])
    return {"usages": [whisper, senko], "pieces": tokens, "senko_s": diarization["wall_s"]}


def compute_peer_metrics(result, layout, references):
    words = [Word(*word) for word in rooms.join_tokens(result["pieces"])]
    parts = {WHISPER: result["usages"][0][0], SENKO: result["senko_s"]}
    return compute_metrics(result["usages"], words, layout, references) | parts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    rooms.add_arguments(parser, ("PYTHON",))
    parser.add_argument("--minutes", type=float, default=60)
    arguments = parser.parse_args()
    excerpts = rooms.read_room_excerpts(arguments.manifest, arguments.split)[: arguments.excerpts]
    layout, systems = list(generate_layout(excerpts, 60 * arguments.minutes)), {}
    references = rooms.read_references(arguments.ami, [excerpt for _, excerpt in layout])
    with tempfile.TemporaryDirectory() as temp_directory:
        wav = write_wav(
            Path(temp_directory, "room.wav"),
            rooms.concatenate_excerpts(excerpts),
            60 * arguments.minutes,
        )
        if not arguments.peer_only:
            systems["Streamer"] = measure_streamer(wav, layout, references)
        inputs = repr([excerpt[:3] for _, excerpt in layout])
        if result := load_or_measure(
            arguments.keep, inputs, arguments.peer and (lambda: run_peers(*arguments.peer, wav))
        ):
            systems["faster-whisper, senko"] = compute_peer_metrics(result, layout, references)
    print_comparison(
        f"{arguments.minutes:g} minutes from {len(excerpts)} excerpts", FORMATS, systems
    )


if __name__ == "__main__":
    main()
