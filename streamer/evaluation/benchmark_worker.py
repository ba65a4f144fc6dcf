"""Runs one system under test in its own process, and writes its CPU time to a JSON file.

    python -m THIS_MODULE RESULT.json stock|stock-unpaced|lower-bound AUDIO.wav VOSK_MODEL
    python -m THIS_MODULE RESULT.json streamer ARGUMENT...

`stock` is Vosk without Streamer: default options, all the audio, and final results only.
`lower-bound` is Vosk with Streamer's options, on only the speech that the VAD passes.
CPU time is counted from the first audio, which excludes model loading for every system.
"""

import json
import runpy
import sys
import time
import wave
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import vosk

from streamer.asr.vosk import KaldiDecoder, VoskModel, encode_pcm, load_vosk, read_result
from streamer.audio.vad_segmenter import Gate, VadSegmenter
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, Samples, Word

_TIMED_METHODS = ("__init__", "__del__", "AcceptWaveform", "PartialResult", "Result", "FinalResult")


def load_stock_vosk(directory: Path) -> VoskModel:
    return load_vosk(directory, options={})


def recognize_with_stock_vosk(
    model: VoskModel, channel_count: int, chunks: Iterable[Samples]
) -> list[list[tuple[Word, float]]]:
    """Return each channel's words, each with the audio time at which its final result arrived."""
    recognizers = [vosk.KaldiRecognizer(model, SAMPLE_RATE) for _ in range(channel_count)]
    words_by_channel: list[list[tuple[Word, float]]] = [[] for _ in range(channel_count)]
    for recognizer in recognizers:
        recognizer.SetWords(True)
    now = 0.0
    for chunk in chunks:
        now += chunk.shape[1] / SAMPLE_RATE
        for recognizer, samples, words in zip(recognizers, chunk, words_by_channel, strict=True):
            if recognizer.AcceptWaveform(encode_pcm(samples)):
                words += [(word, now) for word in read_result(recognizer.Result()).result]
    for recognizer, words in zip(recognizers, words_by_channel, strict=True):
        words += [(word, now) for word in read_result(recognizer.FinalResult()).result]
    return words_by_channel


class _CpuProfiler:
    def __init__(self) -> None:
        self.first_audio_cpu_s = self.vosk_cpu_s = 0.0

    def wrap_audio_input(self, method: Callable[..., Any]) -> Any:
        def wrapper(*arguments: Any) -> Any:
            self.first_audio_cpu_s = self.first_audio_cpu_s or time.process_time()
            return method(*arguments)

        return wrapper

    def wrap_vosk_method(self, method: Callable[..., Any]) -> Any:
        def wrapper(*arguments: Any) -> Any:
            started_at = time.thread_time()
            result = method(*arguments)
            self.vosk_cpu_s += time.thread_time() - started_at
            return result

        return wrapper


def _read_chunks(audio: wave.Wave_read, is_paced: bool) -> Iterator[Samples]:
    due_at = time.monotonic()
    while data := audio.readframes(CHUNK_SAMPLES):
        due_at += CHUNK_S * is_paced
        time.sleep(max(due_at - time.monotonic(), 0))
        yield np.frombuffer(data, "<i2").reshape(-1, audio.getnchannels()).T / np.float32(32768)


def _run_baseline(system: str, wav_path: str, model_directory: str) -> None:
    with wave.open(wav_path) as audio:
        channel_count, chunks = audio.getnchannels(), _read_chunks(audio, system != "stock-unpaced")
        if system != "lower-bound":
            recognize_with_stock_vosk(load_stock_vosk(Path(model_directory)), channel_count, chunks)
            return
        model, gate = load_vosk(Path(model_directory)), Gate(channel_count)
        decoders = [KaldiDecoder(model) for _ in range(channel_count)]
        for chunk_index, chunk in enumerate(chunks):
            for speech in gate.process_chunk(chunk_index, chunk):
                decoders[speech.channel].feed(speech.first_sample, speech.samples)
                if speech.is_last:
                    decoders[speech.channel].finish()


if __name__ == "__main__":
    result_path, system, *arguments = sys.argv[1:]
    profiler, kaldi = _CpuProfiler(), vosk.KaldiRecognizer
    for name in _TIMED_METHODS:
        setattr(kaldi, name, profiler.wrap_vosk_method(getattr(kaldi, name)))
    kaldi.AcceptWaveform = profiler.wrap_audio_input(kaldi.AcceptWaveform)
    # A plug-in first pass never calls Vosk.
    VadSegmenter.process_frames = profiler.wrap_audio_input(VadSegmenter.process_frames)  # type: ignore[method-assign]
    try:
        if system == "streamer":
            sys.argv = [system, *arguments]
            runpy.run_module("streamer", run_name="__main__")
        else:
            _run_baseline(system, *arguments)
    finally:
        cpu_s = time.process_time() - profiler.first_audio_cpu_s
        usage = {"cpu_s": cpu_s, "recognizer_cpu_s": profiler.vosk_cpu_s}
        Path(result_path).write_text(json.dumps(usage))
