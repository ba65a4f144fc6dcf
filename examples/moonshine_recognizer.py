"""Moonshine base as a `streamer.PhraseRecognizer`. The first run downloads 63 MB.

    streamer replay meeting.m4a --second-pass examples.moonshine_recognizer:MoonshineRecognizer
    python examples/moonshine_recognizer.py INPUT...

The model is by Useful Sensors, under the MIT licence.
"""

import sys

import numpy as np
import onnxruntime
from huggingface_hub import constants, hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import streamer

REPOSITORY = "onnx-community/moonshine-base-ONNX"
REVISION = "b1e9b6aae3c3c7298f10c3798393fdf38e8fbbad"
START_TOKEN, END_TOKEN = 1, 2
HEAD_COUNT, HEAD_SIZE = 8, 52
MAX_TOKENS_PER_S = 8
"""Ends a decoder loop. Streamer removes the repeated words."""

# A very large HF_HUB_ETAG_TIMEOUT overflows the socket's timeout, and no argument overrides it.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 600)


def download_file(name: str) -> str:
    return hf_hub_download(REPOSITORY, name, revision=REVISION)


def load_session(name: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle threads spin; concurrent calls use the cores instead.
    return onnxruntime.InferenceSession(download_file(f"onnx/{name}_quantized.onnx"), options)


class MoonshineRecognizer:
    name = "moonshine"
    max_concurrency = 2  # ONNX Runtime sessions are thread-safe.

    def __init__(self) -> None:
        self._encoder = load_session("encoder_model")
        self._decoder = load_session("decoder_model_merged")
        self._tokenizer = Tokenizer.from_file(download_file("tokenizer.json")).compile()

    def transcribe(self, samples: NDArray[np.float32]) -> str:
        """Decode greedily. Moonshine has no word times, so Streamer assigns them."""
        (encoded,) = self._encoder.run(None, {"input_values": samples[None]})
        names = [node.name for node in self._decoder.get_inputs() if "past_key" in node.name]
        cache = dict.fromkeys(names, np.zeros((0, HEAD_COUNT, 1, HEAD_SIZE), np.float32))
        tokens = [START_TOKEN]
        for step in range(4 + MAX_TOKENS_PER_S * len(samples) // 16_000):
            inputs = {
                "input_ids": np.array([tokens[-1:]], np.int64),
                "encoder_hidden_states": encoded,
                "use_cache_branch": np.array([step > 0]),
            }
            logits, *present = self._decoder.run(None, inputs | cache)
            if (token := int(logits[0, -1].argmax())) == END_TOKEN:
                break
            tokens.append(token)
            for name, value in zip(names, present, strict=True):
                if step == 0 or ".decoder." in name:  # Cross-attention keys are computed once.
                    cache[name] = value
        return self._tokenizer.decode(tokens[1:])


if __name__ == "__main__":
    options = streamer.Options(second_pass=MoonshineRecognizer())
    with streamer.replay(*sys.argv[1:], options=options) as session:
        for event in session:
            if isinstance(event, streamer.Act):
                print(f"{event.start:7.1f} s  {event.speaker} [{event.recogniser}] {event.text}")
