"""Runs faster-whisper for `benchmarks.replay`, in the peers' environment.

    python whisper_peer.py CONVERTED_MODEL WAV

It is set for speed: int8 on every core, no beam, and silence skipped. It prints the timed words.
"""

import offline  # noqa: F401

# isort: split
import json
import os
import sys

sys.modules["torch"] = None  # It needs none, and CTranslate2 would spend seconds on importing it.

import soundfile  # noqa: E402
from faster_whisper import WhisperModel  # noqa: E402

directory, path = sys.argv[1:]
model = WhisperModel(directory, "cpu", compute_type="int8", cpu_threads=os.cpu_count())
samples, _ = soundfile.read(path, dtype="float32")
segments, _ = model.transcribe(samples, beam_size=1, vad_filter=True, word_timestamps=True)
print(json.dumps([(w.word, w.start, w.end) for segment in segments for w in segment.words]))
