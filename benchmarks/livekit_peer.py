"""Runs WhisperLiveKit for `benchmarks.live`, in the peers' environment.

    python livekit_peer.py PUBLISHED_MODEL CONVERTED_MODEL WAV...

It has its default policy and the harness's default blocks. Its own diarisation is off, as by
default. It prints a line of JSON. Loading and warming up are excluded from `cpu_s`.
"""

import offline  # noqa: F401

# isort: split
import asyncio
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import soundfile
from whisperlivekit.test_harness import TestHarness, load_audio_pcm
from whisperlivekit.timed_objects import ASRToken
from whisperlivekit.whisper import _ALIGNMENT_HEADS

MODEL, WARM_UP_S = "base.en", 5
BLOCK_S, BYTES_PER_SECOND = 0.5, 32_000


async def run_meeting(harness, path):
    # The harness shows only lines. These are the committed tokens behind them.
    committed, tokens = harness._processor.tokens_alignment.all_tokens, []

    def record_tokens(_):
        tokens.extend((token, time.monotonic() - origin_s) for token in committed[len(tokens) :])

    harness.on_update(record_tokens)
    pcm, block_size, origin_s = (
        load_audio_pcm(path),
        round(BLOCK_S * BYTES_PER_SECOND),
        time.monotonic(),
    )
    for offset in range(0, len(pcm), block_size):
        # The harness's own pacing drifts, which would count as lag.
        await asyncio.sleep(
            origin_s + min(offset + block_size, len(pcm)) / BYTES_PER_SECOND - time.monotonic()
        )
        await harness.feed_pcm(pcm[offset : offset + block_size], speed=0)
    await harness.finish(timeout=None)
    harness._processor.tokens_alignment.update()
    record_tokens(None)
    return [(t.text, t.start, t.end, at) for t, at in tokens if isinstance(t, ASRToken)]


async def main(published, converted, *paths):
    logging.disable(logging.INFO)
    meetings, cpu_s = [], 0
    with tempfile.TemporaryDirectory() as temp_directory:
        # It detects an English model by directory name, and alignment heads only for downloads.
        (decoder := Path(temp_directory) / MODEL).mkdir()
        for file in ("config.json", "model.safetensors"):
            (decoder / file).symlink_to(Path(published, file).resolve(strict=True))
        samples, rate = soundfile.read(paths[0])
        soundfile.write(
            warm_up := f"{temp_directory}/warm-up.wav", samples[: WARM_UP_S * rate], rate
        )
        for path in paths:
            async with TestHarness(
                model_size=MODEL,
                decoder_model_path=str(decoder),
                encoder_model_path=converted,
                custom_alignment_heads=_ALIGNMENT_HEADS[MODEL].decode(),
                warmup_file=warm_up,
            ) as harness:
                cpu_s -= sum(os.times()[:4])
                meetings.append(await run_meeting(harness, path))
                cpu_s += sum(os.times()[:4])
    print(json.dumps({"cpu_s": cpu_s, "meetings": meetings}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
