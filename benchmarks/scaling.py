"""Time and memory of every interface, on an input and on ten times as much.

    python -m benchmarks.scaling [--scale 1] [--only WORD]...

The transcripts are generated. The audio is faint noise with a few seconds of the synthetic demo in
each minute, recognized by Vosk alone, so that recognition does not dominate the time.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.measuring import measure_command, print_rows
from streamer import Word
from streamer.core.types import SAMPLE_RATE
from streamer.evaluation.benchmark import concatenate_meetings, write_wav
from tests import fixtures
from tests.media import encode_audio
from tests.transcripts import writers

MINUTES, TURNS, GROWTH = 2, 300, 10
SPEECH_S, ARCHIVE_SIZE = 3, 4
CODECS = {"wav": ("pcm_s16le", 48_000), "flac": ("flac", 48_000), "m4a": ("aac", 48_000)}
TOOLS = "ctm teams zoom srt youtube whisperx whisper_cpp_full deepgram assemblyai elevenlabs amazon".split()
EXPORTS = ("md", "html", "vtt", "csv", "eaf")
VOSK_OPTIONS = ("--recogniser", "vosk", "--voices", "off")
PUSH = (sys.executable, "-m", "benchmarks.pushing_input")


def measure_streamer(*arguments, **streams):
    return measure_command([*fixtures.STREAMER, *arguments], **streams)


def generate_turns(count):
    rows = fixtures.generate_words(count, speakers=writers.NAMES)
    return [
        (speaker, [Word(text, start, round(start + length, 2)) for _, start, length, text in run])
        for speaker, run in groupby(rows, lambda row: row[0])
    ]


class Inputs:
    """Inputs of one size, and a method that times each interface on them."""

    def __init__(self, directory, scale):
        self._directory, self._duration_s = directory, 60 * MINUTES * scale
        self._turns = generate_turns(round(TURNS * scale))
        directory.mkdir()

    @cached_property
    def _samples(self):
        minute = np.random.default_rng(0).normal(0, 1e-4, 60 * SAMPLE_RATE).astype(np.float32)
        track = concatenate_meetings([fixtures.DEMO])[0]
        speech = track[np.argmax(np.abs(track) > 0.05) :][: SPEECH_S * SAMPLE_RATE]
        minute[SAMPLE_RATE:][: len(speech)] += speech
        return np.resize(minute, (1, round(self._duration_s * SAMPLE_RATE)))

    @cached_property
    def _wav(self):
        return write_wav(self._directory / "plain.wav", self._samples)

    @cached_property
    def _log(self):
        measure_streamer(
            "replay", self._write_transcript(), "--log", log := self._directory / "log.jsonl"
        )
        return log

    def _write_transcript(self, tool="ctm"):
        writer = getattr(writers, f"format_{tool}")
        path = self._directory / f"{tool}{writers.FORMATS[writer][0]}"
        path.write_text(writers.serialize_meeting(writer, self._turns), "utf-8")
        return path

    def _write_recording(self, suffix):
        path = self._directory / f"ana.{suffix}"
        return path if path.exists() else encode_audio(path, self._samples, *CODECS[suffix])

    def measure_file(self, suffix):
        return measure_streamer("replay", self._write_recording(suffix), *VOSK_OPTIONS)

    def measure_pipe(self, suffix):
        log = self._directory / f"piped-{suffix}.jsonl"
        with subprocess.Popen(
            ["cat", self._write_recording(suffix)], stdout=subprocess.PIPE
        ) as sender:
            return measure_streamer("replay", "-", "--log", log, *VOSK_OPTIONS, stdin=sender.stdout)

    def measure_pushed_audio(self, blocks):
        return measure_command(
            [*PUSH, self._wav, {"10 ms blocks": 0.01, "one block": self._duration_s}[blocks]]
        )

    def measure_pushed_words(self):
        return measure_command([*PUSH, self._write_transcript()])

    def measure_transcript(self, tool):
        return measure_streamer("replay", self._write_transcript(tool))

    def measure_replay_of_a_log(self):
        return measure_streamer("replay", self._log)

    def measure_export(self, to):
        return measure_streamer("export", self._log, "--to", to)

    def measure_export_read_back(self, suffix):
        measure_streamer(
            "export", self._log, "--to", suffix, "--output", path := self._directory / f"x.{suffix}"
        )
        return measure_streamer("export", path, "--to", "vtt")

    def measure_archive(self):
        (meetings := self._directory / "meetings").mkdir()
        for number in range(ARCHIVE_SIZE):
            (meetings / f"{number}.ctm").write_text(
                writers.format_ctm(self._turns[: len(self._turns) // ARCHIVE_SIZE])
            )
        return measure_streamer("archive", meetings, "--output", self._directory / "logs")

    def measure_evaluate(self):
        (test := self._directory / "mrda/test").mkdir(parents=True)
        (test / "m.jsonl").write_text(
            "\n".join(map(json.dumps, fixtures.read_log(self._log, "act")))
        )
        return measure_streamer("evaluate", test.parent, "--commit", "balanced")

    def measure_watch(self):
        with (
            fixtures.Mosquitto(self._directory) as broker,
            fixtures.start_streamer("publish", self._log, "--mqtt", broker.url, "--stay") as server,
        ):
            try:
                server.stderr.readline()
                return measure_streamer("watch", "--mqtt", broker.url, "--meeting", "m")
            finally:
                server.send_signal(signal.SIGINT)


CASES = [
    *((Inputs.measure_file, suffix) for suffix in CODECS),
    (Inputs.measure_pipe, "wav"),
    *((Inputs.measure_pushed_audio, blocks) for blocks in ("10 ms blocks", "one block")),
    (Inputs.measure_pushed_words,),
    *((Inputs.measure_transcript, tool) for tool in TOOLS),
    (Inputs.measure_replay_of_a_log,),
    *((Inputs.measure_export, to) for to in EXPORTS),
    *((Inputs.measure_export_read_back, suffix) for suffix in ("csv", "eaf")),
    *(
        (method,)
        for method in (Inputs.measure_archive, Inputs.measure_evaluate, Inputs.measure_watch)
    ),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="rows with any of these words")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temp_directory:
        sizes = [Inputs(Path(temp_directory, str(n)), n * options.scale) for n in (1, GROWTH)]
        for method, *arguments in CASES:
            name = ", ".join(
                [method.__name__.removeprefix("measure_").replace("_", " "), *arguments]
            )
            if any(word in name for word in options.only):
                small, large = (method(inputs, *arguments) for inputs in sizes)
                pairs = zip(small, large, (".1f", ".1f", ".0f"), strict=True)
                rows.append(
                    [
                        name,
                        *(f"{a:{format_spec}} to {b:{format_spec}}" for a, b, format_spec in pairs),
                    ]
                )
    minutes, turns = MINUTES * options.scale, TURNS * options.scale
    print_rows(
        f"{minutes:g} to {GROWTH * minutes:g} minutes, or {turns:g} to {GROWTH * turns:g} turns",
        ["Interface", "Wall time, s", "CPU, s", "Peak memory, MB"],
        rows,
    )


if __name__ == "__main__":
    main()
