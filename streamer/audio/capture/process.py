"""The subprocess that captures one device, and writes its samples to stdout.

PortAudio detects a replugged device only after a restart that stops all its streams, and may hang
or abort when one is unplugged. A process per device isolates the other devices from that.
"""

import os
import struct
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from queue import Queue
from typing import Any

import msgspec

from streamer.audio.capture.devices import (
    PLAYBACK,
    SOUND_SERVER,
    Device,
    find_same_device,
    import_portaudio,
    list_portaudio_devices,
)
from streamer.audio.capture.pulse import SourceGuard

BLOCK_HEADER = struct.Struct("<dII")
"""The arrival time of the block's last sample on the monotonic clock, then the sizes in bytes of
what follows: the source's name at the sound server, and the float32 samples."""
BLOCKS_PER_SECOND = 25
_OUTPUT_POLL_INTERVAL_BLOCKS = 5
_WRITE_QUEUE_S = 60
"""A pipe holds a fraction of a second, and loading a library can stall its reader for many."""
_MIN_PACE = 0.999
"""In seconds per second of audio."""
_BYTES_PER_SAMPLE = 4

type Blocks = Iterator[tuple[bytes, float, str]]
"""Samples, their arrival time, and the source's name at the sound server."""


def capture_device(device: Device, channel_count: int, is_first_open: bool, source: str) -> None:
    """`source` is the sound server's source that `device` was first captured from, or ""."""
    if device == PLAYBACK:
        blocks = _read_playback()
    elif device.host == SOUND_SERVER:
        blocks = _read_server_source(device, channel_count)
    else:
        blocks = _read_portaudio(device, channel_count, is_first_open, source)
    queue: Queue[bytes] = Queue(_WRITE_QUEUE_S * BLOCKS_PER_SECOND)
    threading.Thread(target=_write_blocks, args=(queue,), daemon=True).start()
    due_s = time.monotonic()
    try:
        for samples, arrival_s, source in blocks:
            name = source.encode()
            queue.put(BLOCK_HEADER.pack(arrival_s, len(name), len(samples)) + name + samples)
            # A virtual device can run faster than real time, so it is throttled.
            due_s += _MIN_PACE * len(samples) / (_BYTES_PER_SAMPLE * channel_count * device.rate)
            if (delay_s := due_s - time.monotonic()) > 0:
                time.sleep(delay_s)
    finally:
        queue.join()


def _write_blocks(queue: Queue[bytes]) -> None:
    try:
        while True:
            sys.stdout.buffer.write(queue.get())
            sys.stdout.buffer.flush()
            queue.task_done()
    finally:
        os._exit(1)  # The parent has exited, so the device must be released.


def _read_portaudio(target: Device, channel_count: int, is_first_open: bool, source: str) -> Blocks:
    # A sound card is opened directly, with no sound server in between.
    guard = None if target.is_sound_card else SourceGuard(source)
    if not (device := find_same_device(target, list_portaudio_devices(), is_first_open)):
        sys.exit("it is unplugged, or in use by another program")
    block_size = target.rate // BLOCKS_PER_SECOND
    with import_portaudio().RawInputStream(
        target.rate, block_size, device.number, channel_count, "float32", latency=0.12
    ) as stream:
        while True:
            # The overflow flag is redundant: lost samples appear as a jump in the timestamps.
            samples, _ = stream.read(block_size)
            yield samples[:], time.monotonic(), guard.verify_source() if guard else ""


def _read_server_source(device: Device, channel_count: int) -> Blocks:
    guard = SourceGuard()
    source = guard.pin_source(device.port or "")
    # The server remixes to any channel map but the source's own. SoundCard's channel positions are
    # one less than PulseAudio's.
    channel_map = [position - 1 for position in source.channel_list_raw]
    for block in _record_blocks(source.name, device.rate, channel_map):
        yield block[:, :channel_count].tobytes(), time.monotonic(), guard.verify_source()


def _read_playback() -> Blocks:
    """Capture the output that is in use, and switch when it changes."""
    guard = None if sys.platform == "win32" else SourceGuard()

    def find_output() -> str:
        return guard.find_call_monitor() if guard else _import_soundcard().default_speaker().id

    while True:
        output = find_output()
        if guard:
            guard.pin_source(output)
        with closing(_record_blocks(output, PLAYBACK.rate, 2)) as blocks:
            for count, block in enumerate(blocks, 1):
                arrival_s = time.monotonic()
                if count % _OUTPUT_POLL_INTERVAL_BLOCKS == 0 and find_output() != output:
                    break
                yield block.mean(1).tobytes(), arrival_s, guard.verify_source() if guard else output


def _record_blocks(source: str, sample_rate: int, channels: int | list[int]) -> Generator[Any]:
    """Yield blocks as [sample, channel]. `channels` is a count or a channel map."""
    block_size = sample_rate // BLOCKS_PER_SECOND
    microphone = _import_soundcard().get_microphone(source, include_loopback=True)
    with microphone.recorder(sample_rate, channels, block_size) as stream:
        while True:
            yield stream.record(block_size).astype("float32")


def _import_soundcard() -> Any:
    import soundcard  # Importing it connects to the sound server, so `SourceGuard` must come first.

    return soundcard


if __name__ == "__main__":
    try:
        capture_device(*msgspec.json.decode(sys.argv[1], type=tuple[Device, int, bool, str]))
    except Exception as error:
        sys.exit(str(error))
