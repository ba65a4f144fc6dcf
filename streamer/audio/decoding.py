"""Decodes a file's audio streams with FFmpeg, resampled onto a continuous 16 kHz timeline.

Audio that was lost is distinguished from silence that discontinuous transmission (DTX) omitted.
"""

import errno
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from streamer.audio.frames import Resampler
from streamer.audio.headers import (
    TAG_SIGNATURES,
    TAIL_BYTES,
    AudioExtent,
    FileSlice,
    HeaderPatchedFile,
    find_ogg_links,
    is_matroska_truncated,
    is_mp3_truncated,
    is_partial_mp3_frame,
    is_tail_truncated,
    read_truncated_asf_duration_s,
)
from streamer.core.errors import StreamerError, check_sample_rate
from streamer.core.types import CHUNK_S, MAX_SECONDS, SAMPLE_RATE, Samples

_TIMESTAMP_TOLERANCE_S = 0.06
_UNTIMED_FORMATS = ("mp3", "aac", "loas", "ac3", "eac3", "amr")
"""Formats without timestamps; durations and gaps are estimated from the bit rate."""
_UNFRAMED_FORMATS = ("wav", "w64", "aiff", "caf", "au")
"""Their packets have an arbitrary size, so a short last packet is normal."""
_CONSTANT_FRAME_CODECS, _SYNC_WORDS = ("mp2", "ac3", "eac3"), (b"\xff", b"\x0b\x77")
_MAX_FRAME_BYTES = {"mp3": 2000, "aac": 2000}
_DTX_AMPLITUDE_RATIO = 0.05
"""Relative to the peak amplitude. DTX is assumed to start only below this level."""
_INITIAL_PEAK_AMPLITUDE = 0.2
"""Assumed peak of speech until a louder block is decoded."""
_DTX_CODECS = ("opus", "speex")
"""Codecs whose encoders may omit packets during silence."""
_MAX_FRAMING_BYTES = 600
_MAX_DAMAGE_DELAY_S = 3.0
"""Delay from damage to the timestamp jump that it causes. Ogg has one timestamp per page."""
_MAX_INTERLEAVE_S = 15.0
"""A stream that is further behind the others has ended or paused. FFmpeg's muxers allow 10 s."""
_MAX_PROBED_PACKETS = 5000
_MATROSKA_DURATION = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")
NO_EXTERNAL_REFERENCES = {"protocol_whitelist": "none"}
"""Stops FFmpeg from opening the files or URLs that an input names, as a playlist does."""
_FILE_OPTIONS = NO_EXTERNAL_REFERENCES | {"max_size": "32768"}
"""`max_size` enlarges WAV packets, as the cost per packet is nearly constant."""


class _Block(NamedTuple):
    samples: Samples
    rate: int
    time_s: float | None
    may_follow_dtx: bool
    """The codec supports DTX and no input was skipped, so a timestamp jump may be silence."""
    page: int | None
    """File offset of the packet; equal for all packets of one Ogg page."""


type Packets = Iterator[av.Packet[Any]]


class _TruncatedInputError(Exception):
    """The input ended within a packet. Every complete packet has been decoded."""


def demux_packets(container: InputContainer, streams: Sequence[AudioStream]) -> Packets:
    """Demux `streams`. With a DTX codec, include all streams, so that skipped bytes mean damage."""
    supports_dtx = any(
        stream.codec_context.codec.canonical_name in _DTX_CODECS for stream in streams
    )
    return container.demux(*container.streams if supports_dtx else streams)


def _decode_blocks(
    container: InputContainer,
    stream: AudioStream,
    channel_count: int,
    shared_packets: Packets | None,
) -> Iterator[_Block]:
    """Yield what decodes, then raise `TruncatedInputError` if the last packet is incomplete.

    `shared_packets` come from a pipe or URL. A read error is then raised, and an empty block
    advances the time while only other streams have packets, so that those are not blocked.
    """
    origin_s = (container.start_time or 0) / av.time_base
    codec, to_float = stream.codec_context, av.AudioResampler("flt")
    supports_dtx = codec.codec.canonical_name in _DTX_CODECS
    first_rate, bit_rate = codec.sample_rate, codec.bit_rate
    packets = shared_packets or demux_packets(container, [stream])
    last_packet, has_failed, latest_s = None, False, 0.0
    last_offset, consumed_bytes, since_damage_s = None, 0, math.inf
    while True:
        try:
            if (packet := next(packets, None)) is None:
                break
            if packet.stream_index == stream.index and packet.size:
                last_packet, has_failed = packet, False
            if packet.pos is not None and packet.pos > (last_offset or -1):
                offset_delta = packet.pos - (last_offset or packet.pos)
                if last_offset is not None and offset_delta > consumed_bytes + _MAX_FRAMING_BYTES:
                    since_damage_s = 0
                # FFmpeg skips unparsable bytes, or returns them as one oversized packet.
                if bit_rate and offset_delta > _MAX_FRAME_BYTES.get(
                    container.format.name, math.inf
                ):
                    origin_s -= 8 * offset_delta / bit_rate
                last_offset, consumed_bytes = packet.pos, 0
            consumed_bytes += packet.size
            frames = packet.decode() if packet.stream_index == stream.index else []
        except av.FFmpegError as error:
            if shared_packets and _is_connection_error(error, container):
                raise
            since_damage_s = 0
            has_failed |= isinstance(error, av.InvalidDataError)
            continue
        if shared_packets and packet.pts is not None and isinstance(packet.stream, AudioStream):
            packet_s = float(packet.pts * packet.time_base) - origin_s
            if packet.stream_index == stream.index:
                latest_s = packet_s
            elif packet_s - _MAX_INTERLEAVE_S > latest_s:
                latest_s = packet_s - _MAX_INTERLEAVE_S
                yield _Block(
                    np.empty((channel_count, 0), np.float32), first_rate, latest_s, False, None
                )
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            time_s = None if frame.time is None else frame.time - origin_s
            length_s = frame.samples / frame.sample_rate
            # Without timestamps, FFmpeg may count frames at the first frame's sample rate.
            if frame.sample_rate != first_rate and container.format.name in _UNTIMED_FORMATS:
                origin_s += float((packet.duration or 0) * packet.time_base or length_s) - length_s
            elif frame.sample_rate != first_rate and packet.pos is None:
                time_s = None
            try:
                converted = to_float.resample(frame)
            except ValueError:  # The stream changed its format.
                to_float = av.AudioResampler("flt")
                converted = to_float.resample(frame)
            is_intact = since_damage_s > _MAX_DAMAGE_DELAY_S
            for float_frame in converted:
                samples = _extract_samples(float_frame, channel_count)
                yield _Block(
                    samples, frame.sample_rate, time_s, supports_dtx and is_intact, last_offset
                )
                time_s = None
            since_damage_s += length_s
    if last_packet is not None and _is_partial_packet(last_packet, stream, has_failed):
        raise _TruncatedInputError


def _is_partial_packet(packet: av.Packet[Any], stream: AudioStream, has_failed: bool) -> bool:
    codec = stream.codec_context
    if codec.codec.canonical_name == "mp3":  # Trailing tags also fail to decode.
        return is_partial_mp3_frame(bytes(packet), codec.sample_rate)
    if codec.codec.canonical_name in _CONSTANT_FRAME_CODECS and codec.bit_rate:
        frame_s = float((packet.duration or 0) * packet.time_base)
        return (
            bytes(packet).startswith(_SYNC_WORDS) and packet.size < codec.bit_rate * frame_s / 8 - 2
        )
    if stream.container.format.name in _UNFRAMED_FORMATS:
        return False
    return packet.is_corrupt or (has_failed and not bytes(packet).startswith(TAG_SIGNATURES))


def _is_connection_error(error: av.FFmpegError, container: InputContainer) -> bool:
    # Without a content length, a stream ends by closing, which FFmpeg reports as EIO.
    is_end_of_stream = error.errno == errno.EIO and (container.size or 0) <= 0
    return isinstance(error, OSError | av.ExitError) and not is_end_of_stream


def _extract_samples(frame: av.AudioFrame, channel_count: int) -> Samples:
    samples = frame.to_ndarray().reshape(frame.samples, -1).T.astype(np.float32)
    if len(samples) != channel_count:
        samples = samples.mean(0, keepdims=True).repeat(channel_count, 0)
    if not np.abs(samples).max(initial=0) < 1e6:
        samples = np.nan_to_num(samples).clip(-1, 1)
    return samples


def _resolve_dtx_pauses(blocks: Iterator[_Block]) -> Iterator[_Block]:
    """Clear `may_follow_dtx` after a loud block, as an encoder enters DTX only in silence."""
    peak, amplitude, end_s = _INITIAL_PEAK_AMPLITUDE, 0.0, 0.0
    for page_blocks in (group for _, group in groupby(blocks, lambda block: block.page)):
        for first_block in page_blocks:
            pending = [first_block]
            if (
                first_block.may_follow_dtx
                and 0 < end_s < (first_block.time_s or 0) - _TIMESTAMP_TOLERANCE_S
            ):
                pending = _move_pause_after_silence(
                    [first_block, *page_blocks], _DTX_AMPLITUDE_RATIO * peak
                )
            for block in pending:
                end_s = (block.time_s or end_s) + block.samples.shape[1] / block.rate
                if block.may_follow_dtx:
                    follows_silence, amplitude = (
                        amplitude <= _DTX_AMPLITUDE_RATIO * peak,
                        _get_amplitude(block),
                    )
                    peak = max(peak, amplitude)
                    block = block._replace(may_follow_dtx=follows_silence)
                yield block


def _move_pause_after_silence(page_blocks: list[_Block], threshold: float) -> list[_Block]:
    """Clear the timestamps up to the last silent block of an Ogg page.

    Ogg derives timestamps backwards from the end of a page, which moves a pause to its start.
    """
    pause_index = max(
        (
            count
            for count, block in enumerate(page_blocks[:-1], 1)
            if _get_amplitude(block) <= threshold
        ),
        default=0,
    )
    return [block._replace(time_s=None) for block in page_blocks[:pause_index]] + page_blocks[
        pause_index:
    ]


def _get_amplitude(block: _Block) -> float:
    return float(abs(block.samples).max(initial=0))


class MissingSamples(NamedTuple):
    """An interval of `length` samples for which the input has no audio."""

    length: int
    is_loss: bool = True
    """False for silence that was never transmitted."""


@contextmanager
def _open_container(
    path: Path, byte_range: range | None = None
) -> Iterator[tuple[InputContainer, AudioExtent | None]]:
    try:
        if path.is_file() and not path.stat().st_size:  # PyAV would print an error of its own.
            raise StreamerError(f"{path} is empty; check that it was recorded or copied.")
        with (
            FileSlice(path, byte_range) if byte_range else HeaderPatchedFile(path) as file,
            av.open(file, "r", options=_FILE_OPTIONS) as container,
        ):
            yield container, file.extent if isinstance(file, HeaderPatchedFile) else None
    except (av.FFmpegError, OSError) as error:
        raise StreamerError(
            f"Could not read {path} as audio ({error.strerror}); give an audio or video file, "
            "a transcript, or a session log."
        ) from error


class Track(NamedTuple):
    """One audio stream of a file, pipe or URL. `stream` indexes the container's audio streams."""

    source: str
    stream: int
    channels: int
    duration_s: float | None
    is_duration_exact: bool = True
    """If true, audio that ends before `duration_s` is truncated."""
    links: tuple[range, ...] = ()
    """Byte range of each link of a chained Ogg file."""
    is_truncated: bool = False
    """The container's framing shows that the end of the file is missing."""

    def read(self) -> Iterator[Samples | MissingSamples]:
        """Yield [channel, sample] blocks at 16 kHz."""
        *earlier_links, last_link = self.links or [None]
        for link in earlier_links:
            with _open_container(Path(self.source), link) as (container, _):
                yield from self.decode(container)
        with _open_container(Path(self.source), last_link) as (container, _):
            yield from self.decode(container, check_truncation=lambda: self.is_truncated)

    def decode(
        self,
        container: InputContainer,
        shared_packets: Packets | None = None,
        check_truncation: Callable[[], bool] = lambda: False,
    ) -> Iterator[Samples | MissingSamples]:
        """See `_decode_blocks` for `shared_packets`. `check_truncation` is called last."""
        resampler, rate, position_s = None, 0, 0.0
        stream = container.streams.audio[self.stream]
        has_partial_packet = False

        def read_blocks() -> Iterator[_Block]:
            nonlocal has_partial_packet
            try:
                yield from _decode_blocks(container, stream, self.channels, shared_packets)
            except _TruncatedInputError:
                has_partial_packet = True

        for block in _resolve_dtx_pauses(read_blocks()):
            missing_s = 0.0 if block.time_s is None else block.time_s - position_s
            is_discontinuous = _TIMESTAMP_TOLERANCE_S < missing_s < MAX_SECONDS / 100
            if resampler is None or is_discontinuous or block.rate != rate:
                if resampler:
                    yield resampler.flush()
                rate = check_sample_rate(block.rate, self.source)
                resampler = Resampler(rate, self.channels)
            if is_discontinuous:
                is_loss = block.samples.size > 0 and not block.may_follow_dtx
                yield MissingSamples(round(missing_s * SAMPLE_RATE), is_loss)
                position_s += missing_s
            yield resampler.resample(block.samples)
            position_s += block.samples.shape[1] / rate
        if resampler:
            yield resampler.flush()
        missing_s = (self.duration_s or 0) - position_s
        if self.is_duration_exact and 0.5 < missing_s < 86_400:
            yield MissingSamples(round(missing_s * SAMPLE_RATE))
        elif position_s and (has_partial_packet or check_truncation()):
            yield MissingSamples(round(CHUNK_S * SAMPLE_RATE))  # The missing duration is unknown.


def open_tracks(path: Path) -> list[Track]:
    """Return the audio tracks of `path`, with durations corrected from its headers."""
    with _open_container(path) as (container, extent):
        tracks = _mark_truncated(list_tracks(container, str(path)), path, container.format.name)
        first_stream = container.streams.audio[0]
        if (
            extent
            and len(container.streams) == 1
            and (bit_rate := first_stream.codec_context.bit_rate)
        ):
            duration_s = 8 * extent.audio_bytes / bit_rate
            return [tracks[0]._replace(duration_s=duration_s, is_truncated=not extent.patches)]
        if extent and not extent.patches:
            return [track._replace(is_truncated=True) for track in tracks]
        if container.format.name == "mp3":
            is_exact = is_mp3_truncated(path, next(container.demux(first_stream)).pos or 0)
            return [tracks[0]._replace(is_duration_exact=is_exact)]
        if (
            container.format.name == "ogg"
            and len(tracks) == 1
            and (links := find_ogg_links(path))[1:]
        ):
            return [_merge_ogg_links(tracks[0], links)]
        return tracks


def _mark_truncated(tracks: list[Track], path: Path, format_name: str) -> list[Track]:
    with path.open("rb") as file:
        if format_name == "asf" and (duration_s := read_truncated_asf_duration_s(file)):
            return [track._replace(duration_s=duration_s) for track in tracks]
        if format_name == "matroska,webm":
            is_truncated = is_matroska_truncated(file)
        else:
            file.seek(max(file.seek(0, io.SEEK_END) - TAIL_BYTES, 0))
            is_truncated = is_tail_truncated(format_name, file.read())
    return [track._replace(is_truncated=is_truncated) for track in tracks]


def _merge_ogg_links(first_track: Track, links: Sequence[range]) -> Track:
    link_tracks: dict[range, Track] = {}
    for link in links:
        # A link that is truncated within its headers has no audio.
        with (
            suppress(StreamerError),
            _open_container(Path(first_track.source), link) as (container, _),
        ):
            link_tracks[link] = list_tracks(container, first_track.source)[0]
    duration_s = sum(track.duration_s or 0 for track in link_tracks.values())
    return first_track._replace(
        duration_s=duration_s, is_duration_exact=False, links=tuple(link_tracks)
    )


def has_audio(path: Path) -> bool:
    """Return whether a packet of `path` decodes; FFmpeg's format probe alone is unreliable."""
    with suppress(StreamerError), _open_container(path) as (container, _):
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        for packet in islice(container.demux(*streams), _MAX_PROBED_PACKETS) if streams else ():
            with suppress(av.FFmpegError):
                if packet.decode():
                    return True
    return False


def list_tracks(container: InputContainer, source: str) -> list[Track]:
    tracks, is_exact = [], container.format.name not in _UNTIMED_FORMATS
    for index, stream in enumerate(container.streams.audio):
        if (codec := stream.codec_context) is None or not codec.layout.nb_channels:
            continue
        check_sample_rate(codec.sample_rate, source)
        duration_s = _get_duration_s(container, stream)
        tracks.append(Track(source, index, codec.layout.nb_channels, duration_s, is_exact))
    if not tracks:
        raise StreamerError(f"{source} has no sound; give an input with an audio stream.")
    return tracks


def _get_duration_s(container: InputContainer, stream: AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if not container.duration:
        return None
    # Matroska stores the end time, and with several streams stores each one's only in a tag.
    end_s = container.duration / av.time_base
    if len(container.streams) > 1:
        if not (tag := _MATROSKA_DURATION.fullmatch(stream.metadata.get("DURATION", ""))):
            return None
        end_s = min(end_s, 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]))
    return end_s - max(container.start_time or 0, 0) / av.time_base
