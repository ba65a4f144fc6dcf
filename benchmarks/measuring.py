"""Measures a command's time and memory, and prints result tables."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from streamer.cli.commands.evaluate import print_table
from streamer.evaluation.tables import Table

_SAMPLE_INTERVAL_S = 0.02
_SAMPLES_PER_CHILD_SCAN = 25
"""Finding a process's children costs far more than reading their memory."""


class Usage(NamedTuple):
    """Of a process and its children. Pages that they share count once for each."""

    wall_s: float
    cpu_s: float
    peak_mb: float


def measure_command(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
    with tempfile.TemporaryFile("w+") as stderr_file:
        start_s, peak_bytes, sample_count = time.perf_counter(), 0, 0
        run = psutil.Popen(list(map(str, command)), stdin=stdin, stdout=stdout, stderr=stderr_file)
        while not (wait_result := os.wait4(run.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                if sample_count % _SAMPLES_PER_CHILD_SCAN == 0:
                    processes = [run, *run.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(child.memory_info().rss for child in processes))
            sample_count += 1
            time.sleep(_SAMPLE_INTERVAL_S)
        wall_s, (_, status, rusage) = time.perf_counter() - start_s, wait_result
        stderr_file.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{stderr_file.read()[-3000:]}")
    return Usage(wall_s, rusage.ru_utime + rusage.ru_stime, peak_bytes / 1e6)


def measure_output(command):
    """Return the usage, and each line of JSON that the command printed."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        usage = measure_command(command, stdout=output)
        output.seek(0)
        return usage, [json.loads(line) for line in output if line.startswith(("{", "["))]


def load_or_measure(path, inputs, run):
    """Return the result cached at `path`, or else call `run`, if given, and cache its result."""
    if path and Path(path).exists():
        saved = json.loads(Path(path).read_text())
        if saved["inputs"] != inputs:
            raise SystemExit(f"{path} was measured on other audio; name another file.")
        return saved["result"]
    result = run and run()
    if path and result:
        Path(path).write_text(json.dumps({"inputs": inputs, "result": result}))
    return result


def compute_percentiles(values, *ranks):
    return np.percentile(values, ranks) if len(values) else [np.nan] * len(ranks)


def print_comparison(title, formats, systems):
    """Print a row for each metric in `formats`, and the ratio of the first system to the second."""
    rows = []
    for name, format_spec in formats.items():
        values = [system.get(name) for system in systems.values()]
        if any(value is not None for value in values):
            rows.append([name, *("" if v is None else format(v, format_spec) for v in values)])
            if len(values) == 2:
                rows[-1].append(f"{values[0] / values[1]:.3f}" if all(values) else "")
    print_rows(title, ["", *systems, *["Ratio"] * (len(systems) == 2)], rows)


def print_rows(title, header, rows):
    print_table(Table(title, header, rows, 1))
