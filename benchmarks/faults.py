"""Runs the tests' seeded fault injection concurrently, with scripted recognizers.

    python -m benchmarks.faults 1000

A failed run's directory is not deleted. `--first SEED` with one run repeats its faults.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the command does, before NumPy loads.

from tests.sinks.mqtt.faults import run_fault_scenario


def run_seed(seed):
    directory = Path(tempfile.mkdtemp(prefix=f"fault-run-{seed}-"))
    try:
        counts = run_fault_scenario(seed, directory)
    except Exception:
        print(f"Seed {seed} failed; see {directory}\n{traceback.format_exc(-2)}", flush=True)
        return Counter(failed=1)
    shutil.rmtree(directory)
    return counts + Counter(passed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--jobs", type=int, default=10, help="concurrent runs; they are mostly idle"
    )
    arguments, start_s = parser.parse_args(), time.monotonic()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = range(arguments.first, arguments.first + arguments.runs)
        total = sum(pool.map(run_seed, seeds), Counter())
    for name in sorted(total.keys() - {"passed", "failed"}):
        print(f"{total[name]:8}  {name}")
    processes = [psutil.Process(), *psutil.Process().children()]
    cpu_s = sum(sum(child.cpu_times()[:4]) for child in processes)
    elapsed = f"{time.monotonic() - start_s:.0f} s, with {cpu_s:.0f} s of CPU"
    print(f"{total['passed']} passed and {total['failed']} failed in {elapsed}")
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
