"""Audio output: a FLAC recording of each speaker, and a mono mixdown for exports."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.filter import Graph

from streamer.audio.decoding import open_tracks
from streamer.audio.frames import Frame
from streamer.audio.reader import ChunkReader
from streamer.core.text import encode_file_name
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, Samples
from streamer.utils.files import create_private_file

_RUN_TAG = "STREAMER_RUN"


class FlacHeader(NamedTuple):
    run: str
    duration_s: float | None


def read_header(path: Path) -> FlacHeader | None:
    """Return None if `path` is not a readable FLAC file."""
    try:
        with path.open("rb") as file, av.open(file, "r", format="flac") as container:
            duration = container.duration
            duration_s = duration / av.time_base if duration else None
            return FlacHeader(container.metadata.get(_RUN_TAG, ""), duration_s)
    except OSError, av.FFmpegError:
        return None


class AudioRecorder:
    """Writes one FLAC file per speaker, flushing each packet so that a crash loses no audio."""

    def __init__(
        self,
        directory: Path,
        speakers: Sequence[str],
        on_warning: Callable[[str], None],
        run: str = "",
        staging_directory: Path | None = None,
    ):
        """With `staging_directory`, the files are written there for the caller to move."""
        self.directory, self._on_warning = directory, on_warning
        self.is_recording = True
        self._last_chunk_index: int | None = None
        self._files = ExitStack()
        self._outputs: list[tuple[Any, Any]] = []
        for speaker in speakers:
            descriptor = create_private_file(
                (staging_directory or directory) / f"{encode_file_name(speaker)}.flac"
            )
            file = self._files.enter_context(os.fdopen(descriptor, "wb", buffering=0))
            container = av.open(file, "w", format="flac", options={"flush_packets": "1"})
            self._files.callback(container.close)
            container.metadata[_RUN_TAG] = run
            stream = container.add_stream("flac", SAMPLE_RATE, layout="mono", format="s16")
            self._outputs.append((container, stream))

    def write_frames(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            # Skipped chunks are written as silence, to keep the files on the meeting clock.
            if self._last_chunk_index is not None:
                for _ in range(self._last_chunk_index + 1, frame.chunk_index):
                    self._write(np.zeros_like(frame.samples))
            self._write(frame.samples)
            self._last_chunk_index = frame.chunk_index

    def close(self) -> None:
        self._write(None)
        with suppress(OSError, av.FFmpegError):  # `_write` has already reported the error.
            self._files.close()

    def _write(self, samples: Samples | None) -> None:
        try:
            for index, (container, stream) in enumerate(self._outputs if self.is_recording else ()):
                frame = None
                if samples is not None:
                    frame = av.AudioFrame.from_ndarray(samples[index : index + 1], "flt", "mono")
                    frame.sample_rate = SAMPLE_RATE
                container.mux(stream.encode(frame))
        except (OSError, av.FFmpegError) as error:
            self.is_recording = False
            self._on_warning(
                f"Recording to {self.directory} stopped ({error.strerror}); the meeting continues."
            )


class Encoding(NamedTuple):
    container: str
    codec: str
    options: dict[str, str]


COMPACT_ENCODING = Encoding(
    "webm", "libopus", {"b": "16k", "frame_duration": "60", "compression_level": "5"}
)
PCM_ENCODING = Encoding("wav", "pcm_s16le", {})


def _mix_chunks(files: Sequence[tuple[Path, float]]) -> Iterator[Samples]:
    pending_readers: dict[int, list[ChunkReader]] = defaultdict(list)
    for path, start_s in files:
        pending_readers[round(start_s / CHUNK_S)] += map(ChunkReader, open_tracks(path))
    active_readers: list[ChunkReader] = []
    for chunk_index in count():
        active_readers = pending_readers.pop(
            chunk_index, active_readers
        )  # A resumed segment replaces the previous one.
        blocks = [block for reader in active_readers if (block := reader.read_chunk()) is not None]
        if not blocks and not pending_readers:
            return
        yield sum((block.sum(0) for block in blocks), np.zeros(CHUNK_SAMPLES, np.float32))


def _create_av_frames(
    files: Sequence[tuple[Path, float]], muted_intervals_s: Sequence[tuple[float, float]]
) -> Iterator[av.AudioFrame | None]:
    for chunk_index, samples in enumerate(_mix_chunks(files)):
        first_sample = chunk_index * CHUNK_SAMPLES
        for interval_s in muted_intervals_s:
            start, end = (
                max(round(time_s * SAMPLE_RATE) - first_sample, 0) for time_s in interval_s
            )
            samples[start:end] = 0
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = (
            SAMPLE_RATE,
            first_sample,
            Fraction(1, SAMPLE_RATE),
        )
        yield frame
    yield None


def mix_down(
    files: Sequence[tuple[Path, float]],
    muted_intervals_s: Sequence[tuple[float, float]],
    encoding: Encoding,
) -> tuple[bytes, float]:
    """Return the encoded mono mix of `files` and its duration in seconds.

    Each file is paired with its start in seconds on the meeting clock.
    """
    graph = Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=SAMPLE_RATE, format="flt", layout="mono"),
        # Raises quiet speakers, and prevents the sum of loud ones from clipping.
        graph.add("dynaudnorm", "gausssize=15:peak=0.8:altboundary=1"),
        graph.add("abuffersink"),
    ).configure()
    output, sample_count = io.BytesIO(), 0
    # `bitexact` makes the output reproducible.
    with av.open(output, "w", encoding.container, {"fflags": "+bitexact"}) as container:
        stream = container.add_stream(encoding.codec, SAMPLE_RATE, encoding.options, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for frame in _create_av_frames(files, muted_intervals_s):
            graph.push(frame)
            for normalized in _pull_frames(graph):
                sample_count += normalized.samples
                container.mux(stream.encode(normalized))
        container.mux(stream.encode(None))
    return output.getvalue(), sample_count / SAMPLE_RATE


def _pull_frames(graph: Graph) -> Iterator[av.AudioFrame]:
    try:
        while isinstance(frame := graph.pull(), av.AudioFrame):
            yield frame
    except BlockingIOError, EOFError:
        return
