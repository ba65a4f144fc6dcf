"""Concurrent live meetings in one process, each from one microphone, with the default settings.

    python -m benchmarks.meetings MANIFEST 6 [MORE_COUNTS]... --seconds 120

Each receives the concatenated test excerpts, from a different offset. Pushed audio never skips
the second pass. A backlog grows instead, which the table compares with the limit at which
microphone input would skip it. Lag is wall time from an act's last sound to its arrival.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import rooms
from benchmarks.live import push_meetings
from benchmarks.measuring import compute_percentiles, print_rows
from streamer.evaluation.benchmark import write_wav
from streamer.pipeline.second_pass_executor import SKIP_BACKLOG_S

HEADER = [
    *("Meetings", "Acts", "CPU s a second", "Peak MB"),
    *("Lag, median", "95th", "Max"),
    *("Backlog, 95th", "Max", f"Time over {SKIP_BACKLOG_S:g} s, %"),
]


def measure_row(samples, count, duration_s):
    with tempfile.TemporaryDirectory() as temp_directory:
        paths = [
            write_wav(
                Path(temp_directory, f"{n}.wav"),
                np.roll(samples, -n * samples.size // count),
                duration_s,
            )
            for n in range(count)
        ]
        result = push_meetings("concurrent", "mrda", paths)
    lags = [at - act.end for meeting in result["meetings"] for act, at in meeting["acts"]]
    backlogs_s = np.concatenate([meeting["backlog_s"] for meeting in result["meetings"]])
    times = *compute_percentiles(lags, 50, 95, 100), *compute_percentiles(backlogs_s, 95, 100)
    return [
        *map(str, (count, len(lags))),
        f"{result['cpu_s'] / duration_s:.2f}",
        f"{result['peak_mb']:.0f}",
        *(f"{item:.2f}" for item in times),
        f"{100 * np.mean(backlogs_s > SKIP_BACKLOG_S):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest")
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--split", choices=rooms.SPLITS, default="test")
    arguments = parser.parse_args()
    samples = rooms.concatenate_excerpts(
        rooms.read_room_excerpts(arguments.manifest, arguments.split)
    )
    rows = [measure_row(samples, count, arguments.seconds) for count in arguments.counts]
    print_rows(f"{arguments.seconds:g} s of each meeting; times in seconds", HEADER, rows)


if __name__ == "__main__":
    main()
