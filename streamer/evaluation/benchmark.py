"""Compares Streamer's CPU time, memory and speed with those of its recognizer used directly."""

import json
import math
import os
import subprocess
import sys
import time
import wave
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
import numpy as np
import psutil

from streamer.asr.registry import NO_RECOGNIZER, VOSK
from streamer.audio.recording import Recording
from streamer.core.errors import StreamerError
from streamer.core.events import Act, Draft, Event, event_decoder
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import CHUNK_S, SAMPLE_RATE, Samples
from streamer.corpora.simulated_audio import NOISE_RMS, add_crosstalk
from streamer.sources.discovery import find_meeting_files

_CHANNEL_COUNT, _WIDE_CHANNEL_COUNT = 4, 16
_TRANSCRIPT_S = 3600
_MIN_DURATION_S, _MAX_DURATION_S = 1, 7200
"""The maximum is the capacity of a 16-channel WAV file."""
_BASELINE_NAME = VOSK.capitalize()
_BASELINE_OPTIONS = ("--first-pass", VOSK, "--second-pass", NO_RECOGNIZER)
_STREAMER = (sys.executable, "-m", "streamer")
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "FORCE_COLOR": "1",
    "TERM": "xterm",
    "COLUMNS": "100",
    "LINES": "30",
}


class Measurement(NamedTuple):
    name: str
    value: float
    baseline: float | None = None
    """The value to compare with, in the same unit."""


class BenchmarkConfig(NamedTuple):
    vosk_model: str
    asr_options: Sequence[str]
    """Selects the recognizers that are measured besides the baseline's. It may be empty."""
    asr_name: str | None
    """Their name if the user selected them, in which case their lag is measured too."""


class _ResourceUsage(NamedTuple):
    cpu_s: float
    recognizer_cpu_s: float
    peak_mb: float


def concatenate_meetings(meetings: Sequence[Path]) -> Samples:
    """Concatenate `meetings` on four channels. A `room` file beside speakers' files is skipped."""
    parts = []
    for path in meetings:
        files = [
            file for file in find_meeting_files(path) if file.stem != ROOM_CHANNEL or file == path
        ]
        if not (chunks := [f.samples[:_CHANNEL_COUNT] for f in Recording(files).read_frames()]):
            raise StreamerError(f"{path} has no audio samples; give another meeting.")
        samples = np.concatenate(chunks, 1)
        parts.append(np.pad(samples, ((0, _CHANNEL_COUNT - len(samples)), (0, 0))))
    return np.concatenate(parts, 1)


def write_wav(path: Path, tracks: Samples, duration_s: float | None = None) -> str:
    """Write 16-bit PCM, truncated or repeated to `duration_s` if given, and return the path."""
    pcm = (tracks.T * 32767).clip(-32767, 32767).astype("<i2")
    sample_count = len(pcm) if duration_s is None else round(duration_s * SAMPLE_RATE)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(tracks), 2, SAMPLE_RATE, 0, "NONE", ""))
        for offset in range(0, sample_count, len(pcm)):
            file.writeframes(pcm[: sample_count - offset].tobytes())
    return str(path)


def run_benchmark(
    meetings: Sequence[Path],
    live_s: float,
    replay_s: float,
    config: BenchmarkConfig,
    directory: Path,
) -> Iterator[Measurement]:
    """Measure `live_s` of paced audio and `replay_s` of unpaced audio. `directory` is scratch."""
    if not all(
        _MIN_DURATION_S <= duration_s <= _MAX_DURATION_S for duration_s in (live_s, replay_s)
    ):
        raise StreamerError(
            f"--minutes ({live_s / 60:g}) and --replay-minutes ({replay_s / 60:g}) must each be "
            "between one second and two hours."
        )
    live_s, replay_s = (round(duration_s / CHUNK_S) * CHUNK_S for duration_s in (live_s, replay_s))
    tracks = concatenate_meetings(meetings)[:, : round(max(live_s, replay_s) * SAMPLE_RATE)]
    clean_wav = write_wav(directory / "clean.wav", tracks, live_s)
    tracks = add_crosstalk(tracks)
    crosstalk_wav = write_wav(directory / "crosstalk.wav", tracks, live_s)
    replay_wav = write_wav(directory / "replay.wav", tracks, replay_s)
    idle_shape, rng = (_WIDE_CHANNEL_COUNT - len(tracks), tracks.shape[1]), np.random.default_rng(0)
    tracks = np.vstack([tracks, NOISE_RMS * rng.standard_normal(idle_shape, np.float32)])
    wide_wav = write_wav(directory / "wide.wav", tracks, live_s)
    del tracks
    yield from _measure_live(clean_wav, crosstalk_wav, wide_wav, live_s, config, directory)
    if config.asr_name:
        yield from _measure_act_lag(crosstalk_wav, config, directory)
    yield from _measure_replay(replay_wav, replay_s, config, directory)
    yield Measurement("--help, s", median(_time_command("--help")[0] for _ in range(5)))


def _measure_live(
    clean_wav: str,
    crosstalk_wav: str,
    wide_wav: str,
    duration_s: float,
    config: BenchmarkConfig,
    directory: Path,
) -> Iterator[Measurement]:
    """Run all systems concurrently, at real-time speed."""
    replay = "streamer replay --speed 1 --format ui --tracks all --vosk-model".split()
    runs = [[path, *_BASELINE_OPTIONS] for path in (crosstalk_wav, clean_wav, wide_wav)]
    runs += [[crosstalk_wav, *config.asr_options]] * bool(config.asr_options)
    systems = [
        ["stock", crosstalk_wav, config.vosk_model],
        ["stock", clean_wav, config.vosk_model],
        ["lower-bound", crosstalk_wav, config.vosk_model],
        *(
            [*replay, config.vosk_model, *run, "--log", str(directory / f"{index}.jsonl")]
            for index, run in enumerate(runs)
        ),
    ]
    stock, stock_clean, lower_bound, pipeline, clean, wide, *extra = _run_workers(
        systems, directory
    )
    versus, extra_name = f"against plain {_BASELINE_NAME}", config.asr_name or "a second pass"
    for name, cpu_s, baseline in (
        (f"4 channels with bleed, {versus}", pipeline.cpu_s, stock),
        *((f"the same with {extra_name}, {versus}", usage.cpu_s, stock) for usage in extra),
        (
            f"the floor ({_BASELINE_NAME} on the speech alone), {versus}",
            lower_bound.recognizer_cpu_s,
            stock,
        ),
        (f"4 clean channels, {versus}", clean.cpu_s, stock_clean),
        ("16 channels with 4 in use, against those 4", wide.cpu_s, pipeline),
        (
            f"everything but {_BASELINE_NAME}, against the pipeline",
            pipeline.cpu_s - pipeline.recognizer_cpu_s,
            pipeline,
        ),
    ):
        yield Measurement(
            f"CPU s a second: {name}", cpu_s / duration_s, baseline.cpu_s / duration_s
        )
    yield Measurement(f"Peak memory in MB, {versus}", pipeline.peak_mb, stock.peak_mb)
    for usage in extra:
        yield Measurement(f"The same with {extra_name}, {versus}", usage.peak_mb, stock.peak_mb)


def _measure_act_lag(wav: str, config: BenchmarkConfig, directory: Path) -> Iterator[Measurement]:
    """Run the selected recognizers alone at real-time speed, and time each act's output line."""
    replay = ["replay", wav, *"--speed 1 --format jsonl --tracks all".split(), *config.asr_options]
    command = [*_STREAMER, *replay, "--vosk-model", config.vosk_model]
    arrivals, stderr_path = list[tuple[float, Event]](), directory / "lag.stderr"
    with (
        stderr_path.open("wb") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        for line in process.stdout or ():
            with suppress(msgspec.DecodeError):  # A plug-in may print to standard output.
                arrivals.append((time.monotonic(), event_decoder.decode(line)))
    _check_exit_status(process.returncode, stderr_path.read_bytes())
    # The audio clock starts with the `start` event, after the models have loaded.
    if lags := [
        (arrived_at - arrivals[0][0] - event.end, event.committed_at - event.end)
        for arrived_at, event in arrivals
        if isinstance(event, Act)
    ]:
        for statistic, percentile in (("median", 50), ("95th percentile", 95)):
            name = f"Act lag with {config.asr_name}, {statistic} s, against the audio clock"
            yield Measurement(name, *np.percentile(lags, percentile, axis=0).tolist())


def _measure_replay(
    wav: str, duration_s: float, config: BenchmarkConfig, directory: Path
) -> Iterator[Measurement]:
    """Run one system at a time, at full speed."""
    started_at = time.perf_counter()
    _run_workers([["stock-unpaced", wav, config.vosk_model]], directory)
    stock_s = time.perf_counter() - started_at
    pipeline_s, stdout = _time_command(
        "replay", wav, "--drafts", *_BASELINE_OPTIONS, "--vosk-model", config.vosk_model
    )
    yield Measurement(
        f"Replay of {duration_s / 60:g} min, times real time, against plain {_BASELINE_NAME} on "
        "one thread",
        duration_s / pipeline_s,
        duration_s / stock_s,
    )
    events = [event_decoder.decode(line) for line in stdout.splitlines()]
    if acts := [event for event in events if isinstance(event, Act)]:
        draft_lag_s = median(_compute_draft_lags(events))
        yield Measurement("A word's end to its first draft, median s", draft_lag_s)
        repeat_count, path = math.ceil(_TRANSCRIPT_S / duration_s), directory / "words.ctm"
        lines = (
            f"bench {act.speaker} {w.start + shift_s:.2f} {w.end - w.start:.2f} {w.word}\n"
            for shift_s in np.arange(repeat_count) * duration_s
            for act in acts
            for w in act.words
        )
        path.write_text("".join(lines), "utf-8")
        speed = repeat_count * duration_s / _time_command("replay", str(path))[0]
        yield Measurement("Replay of an hour's transcript, times real time", speed)


def _compute_draft_lags(events: Sequence[Event]) -> Iterator[float]:
    """Yield the time from each word's end until a draft or an act first extended to its index."""
    committed_counts: dict[str, int] = {}
    times_by_speaker: dict[str, list[float]] = {}
    for event in events:
        if isinstance(event, Act | Draft):
            first = committed_counts.get(event.speaker, 0)
            times = times_by_speaker.setdefault(event.speaker, [])
            word_count = first + len(event.text.split())
            now = event.at if isinstance(event, Draft) else event.committed_at
            times += [now] * (word_count - len(times))
            if isinstance(event, Act):
                yield from (t - w.end for t, w in zip(times[first:], event.words, strict=False))
                committed_counts[event.speaker] = word_count
            else:
                del times[word_count:]


def _run_workers(systems: Sequence[Sequence[str]], directory: Path) -> list[_ResourceUsage]:
    """Run one `benchmark_worker` process for each argument list, all concurrently."""
    paths = [directory / f"usage-{index}.json" for index in range(len(systems))]
    processes, peak_bytes = [], [0] * len(systems)
    for path, arguments in zip(paths, systems, strict=True):
        with path.with_suffix(".stderr").open("wb") as stderr:  # An unread pipe could fill up.
            processes.append(
                psutil.Popen(
                    [
                        sys.executable,
                        "-m",
                        "streamer.evaluation.benchmark_worker",
                        str(path),
                        *arguments,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    env=os.environ | _ENVIRONMENT,
                )
            )
    while any(process.poll() is None for process in processes):
        for index, process in enumerate(processes):
            with suppress(psutil.Error):
                peak_bytes[index] = max(peak_bytes[index], process.memory_info().rss)
        time.sleep(0.2)
    for path, process in zip(paths, processes, strict=True):
        _check_exit_status(process.returncode, path.with_suffix(".stderr").read_bytes())
    return [
        _ResourceUsage(**json.loads(path.read_text()), peak_mb=peak / 1e6)
        for path, peak in zip(paths, peak_bytes, strict=True)
    ]


def _time_command(*arguments: str) -> tuple[float, bytes]:
    """Return the wall time in seconds and the standard output of a `streamer` command."""
    started_at = time.perf_counter()
    result = subprocess.run([*_STREAMER, *arguments], capture_output=True)
    _check_exit_status(result.returncode, result.stderr)
    return time.perf_counter() - started_at, result.stdout


def _check_exit_status(status: int, stderr: bytes) -> None:
    if status:
        stderr_text = stderr.decode(errors="replace").strip()[-200:]
        raise StreamerError(f"A benchmark process failed with status {status}: {stderr_text}")
