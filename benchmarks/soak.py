"""Memory, lag, speaker count and word times over a long meeting, published through Mosquitto.

    python -m benchmarks.soak transcript 10
    python -m benchmarks.soak audio 8 RECORDING

The recording is of one group on one microphone. It is repeated, each time from a random offset and at a
random gain, and piped in as fast as it is read, so diarization is online. Lag is
on the audio clock. Drift is how far the same words' times have moved since the first part.
"""

import argparse
import json
import random
import struct
import subprocess
import tempfile
import threading
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil

from benchmarks.measuring import compute_percentiles
from streamer.audio.recording import Recording
from streamer.core.types import SAMPLE_RATE
from tests import fixtures

MEETING = "standup"
GAINS_DB = -9, 0
MINOR_SHARE = 0.02
ENDLESS_WAV = struct.pack(
    "<4sI8sIHHIIHH4sI",
    *(b"RIFF", 0xFFFFFFFF, b"WAVEfmt ", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16),
    *(b"data", 0xFFFFFFFF),
)


class LoopedRecording:
    """Repeats a recording. Each repetition starts at a random offset in its first half."""

    def __init__(self, path, duration_s):
        frames = Recording([Path(path)]).read_frames()
        self._samples = np.concatenate([frame.samples[0] for frame in frames])
        self._length, self._starts, self._repetitions = round(duration_s * SAMPLE_RATE), [0], []
        rng = random.Random(0)
        while self._starts[-1] < self._length:
            skipped = rng.randrange(len(self._samples) // 2) if self._repetitions else 0
            self._repetitions.append((skipped, 10 ** (rng.uniform(*GAINS_DB) / 20)))
            self._starts.append(self._starts[-1] + len(self._samples) - skipped)

    def write(self, pipe):
        with suppress(BrokenPipeError), pipe:
            pipe.write(ENDLESS_WAV)
            for start, (skipped, gain) in zip(self._starts, self._repetitions, strict=False):
                samples = self._samples[skipped:][: self._length - start]
                pipe.write((32767 * gain * samples).clip(-32767, 32767).astype("<i2").tobytes())

    def to_source_time(self, at):
        index = bisect_right(self._starts, at * SAMPLE_RATE, hi=len(self._repetitions)) - 1
        return at + (self._repetitions[index][0] - self._starts[index]) / SAMPLE_RATE


class IntervalStats:
    def __init__(self):
        self.peak, self.lags, self.starts = 0, [], defaultdict(list)
        self.words, self.recognizers = Counter(), Counter()
        self.cpu_s = self.wall_s = 0

    def add_act(self, act, recording):
        self.lags.append(act["committed_at"] - act["end"])
        self.words[act["speaker"]] += len(act["words"])
        self.recognizers[act.get("recogniser")] += 1
        for word in act["words"] if recording else ():
            start = recording.to_source_time(word["start"])
            self.starts[word["word"], round(start)].append(start)

    def format_summary(self, duration_s, first, speakers):
        major_count = sum(
            count >= MINOR_SHARE * self.words.total() for count in self.words.values()
        )
        fields = [
            f"{len(self.lags)} acts",
            f"peak {self.peak / 1e6:.0f} MB",
            f"lag mean {fmean(self.lags):.2f} s and 95th {compute_percentiles(self.lags, 95)[0]:.2f} s",
            f"CPU {self.cpu_s / duration_s:.3f} s a second",
            f"{duration_s / self.wall_s:.1f} times real time",
        ]
        if common_words := self.starts.keys() & first.starts.keys():
            drift = median(median(self.starts[w]) - median(first.starts[w]) for w in common_words)
            fields += [
                f"{len(self.words)} speakers ({major_count} with {MINOR_SHARE:.0%} of the words, "
                f"{len(speakers)} so far)",
                f"{self.recognizers['whisper'] / len(self.lags):.0%} of acts from Whisper",
                f"drift {1000 * drift:.0f} ms",
            ]
        return ", ".join(fields)


def monitor_run(run, part_s, count, recording):
    """Print each part as it ends. The first includes loading."""
    process, parts, speakers = psutil.Process(run.pid), [IntervalStats()], set()
    cpu_s, now = 0, time.monotonic()

    def print_interval():
        summary = (
            parts[-1].format_summary(part_s, parts[0], speakers) if parts[-1].lags else "no acts"
        )
        print(f"Part {len(parts)} of {count}: {summary}", flush=True)

    for event in map(json.loads, run.stdout):
        if event["type"] == "gap":
            print(event, flush=True)
        if event["type"] != "act":
            continue
        while event["committed_at"] > part_s * len(parts) and len(parts) < count:
            print_interval()
            parts.append(IntervalStats())
        part, before = parts[-1], (cpu_s, now)
        cpu_s, now = sum(process.cpu_times()[:2]), time.monotonic()
        part.cpu_s, part.wall_s = part.cpu_s + cpu_s - before[0], part.wall_s + now - before[1]
        part.peak = max(part.peak, process.memory_info().rss)
        part.add_act(event, recording)
        speakers.add(event["speaker"])
    print_interval()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=["transcript", "audio"])
    parser.add_argument("hours", type=float)
    parser.add_argument("recording", nargs="?")
    parser.add_argument("--parts", type=int, default=8)
    arguments = parser.parse_args()
    if (arguments.kind == "audio") != bool(arguments.recording):
        parser.error("give a recording for `audio`, and only for that")
    duration_s = 3600 * arguments.hours
    with (
        tempfile.TemporaryDirectory() as name,
        fixtures.Mosquitto(directory := Path(name)) as broker,
    ):
        recording, source = (
            arguments.recording and LoopedRecording(arguments.recording, duration_s),
            "-",
        )
        if not recording:
            turns = round(arguments.hours * 2400)
            source = fixtures.write_ctm(directory / "x.ctm", turns)
            duration_s = max(start for _, start, *_ in fixtures.generate_words(turns))
        options = ["--meeting", MEETING, "--mqtt", broker.url, "--log", directory / "log.jsonl"]
        with fixtures.start_streamer(
            "replay", source, *options, stdin=subprocess.PIPE, stderr=None
        ) as run:
            if recording:
                threading.Thread(
                    target=recording.write, args=[run.stdin.buffer], daemon=True
                ).start()
            monitor_run(run, duration_s / arguments.parts, arguments.parts, recording)
        print(f"Exit status {run.returncode}; the broker has {broker.status(MEETING)}")


if __name__ == "__main__":
    main()
