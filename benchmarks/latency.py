"""Wall time from an act's last sound to a Mosquitto subscriber, through virtual microphones.

    python -m benchmarks.latency MEETING_DIRECTORY...

Each directory has a track for each speaker. They are played in sequence, with simulated crosstalk.
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil

from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.asr_cache import split_into_frames
from streamer.evaluation.benchmark import concatenate_meetings, write_wav
from streamer.evaluation.benchmark_worker import load_stock_vosk, recognize_with_stock_vosk
from tests import fixtures

SPEAKERS = ["a", "b", "c", "d"]


def measure_latency(commit, microphones, wav, vosk, directory):
    """Print the lags and the startup times, and return each act's channel and end."""
    log = directory / f"{commit}.jsonl"
    speaker_options = [f"--speaker={name}=mic_desk:{n}" for n, name in enumerate(SPEAKERS, 1)]
    with (
        fixtures.Mosquitto(directory) as broker,
        fixtures.MosquittoSubscriber(broker) as subscriber,
    ):
        options = ["--commit", commit, "--mqtt", broker.url, "--log", log, "--vosk-model", vosk]
        launched_s = time.monotonic()
        with fixtures.start_streamer(
            "live", *speaker_options, *options, env=microphones.env
        ) as run:
            started = datetime.fromisoformat(json.loads(run.stdout.readline())["started"])
            # The meeting began when the microphones opened. `start` is printed once all is loaded.
            ready_s, process = time.monotonic(), psutil.Process(run.pid)
            origin_s = ready_s - (time.time() - started.timestamp())
            processes = [process, *process.children()]
            cpu_s = -sum(sum(child.cpu_times()[:2]) for child in processes)
            player = microphones.play("desk", wav)
            while player.poll() is None:
                run.stdout.readline()
            cpu_s += sum(sum(child.cpu_times()[:2]) for child in processes)
            cpu_load = cpu_s / (time.monotonic() - ready_s)
            time.sleep(3)
            run.send_signal(signal.SIGINT)
            run.communicate()
    lags = [at - origin_s - m["end"] for at, _, m in subscriber.received if m.get("type") == "act"]
    print(
        f"{commit}: {format_lags(lags)}; CPU {cpu_load:.3f} s a second; "
        f"launch to capturing {origin_s - launched_s:.2f} s, to ready {ready_s - launched_s:.2f} s"
    )
    return [(SPEAKERS.index(act["speaker"]), act["end"]) for act in subscriber.messages("act")]


def format_lags(lags):
    median, percentile_95 = np.percentile(lags, [50, 95])
    return f"median {median:.2f} s, 95th percentile {percentile_95:.2f} s, of {len(lags)} acts"


def main(directories):
    tracks, vosk = add_crosstalk(concatenate_meetings(directories)), fixtures.fetch_test_model()
    start_s = time.monotonic()
    script = "import os, sys, vosk; vosk.SetLogLevel(-1); vosk.Model(sys.argv[1]); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, vosk], check=True)
    print(f"A program that only loads Vosk takes {time.monotonic() - start_s:.2f} s")
    with (
        tempfile.TemporaryDirectory() as name,
        fixtures.VirtualMicrophones(["desk"], 4) as microphones,
    ):
        wav = write_wav(Path(name) / "desk.wav", tracks)
        for commit in ("fast", "balanced"):
            ends = measure_latency(commit, microphones, wav, vosk, Path(name))
    words = recognize_with_stock_vosk(
        load_stock_vosk(vosk), len(tracks), (frame.samples for frame in split_into_frames(tracks))
    )
    nearest = [
        min(words[channel], key=lambda pair: abs(pair[0].end - end)) for channel, end in ends
    ]
    print(
        f"waiting for plain Vosk's finals: {format_lags([at - word.end for word, at in nearest])}"
    )


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
