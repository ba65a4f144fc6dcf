"""Diarises WAV files with senko, in its own environment, for `benchmarks.voices` and `.replay`.

`benchmarks.live` describes the setup. It prints each file's segments and processing time.
"""

import offline  # noqa: F401

# isort: split
import json
import sys
import time

import senko

paths = sys.argv[1:]
# Warming up takes long, and for one file it would only add to the whole.
diarizer, results = senko.Diarizer(device="cpu", warmup=len(paths) > 1), []
for path in paths:
    start_s, wall_start_s = time.process_time(), time.perf_counter()
    result = diarizer.diarize(path)
    segments = result["raw_segments"] if result else []
    turns = [(item["speaker"], float(item["start"]), float(item["end"])) for item in segments]
    cpu_s, wall_s = time.process_time() - start_s, time.perf_counter() - wall_start_s
    results.append({"turns": turns, "cpu_s": cpu_s, "wall_s": wall_s})
print(json.dumps(results))
