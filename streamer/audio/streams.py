"""Audio that can be read only once, as it arrives from a pipe or URL.

HTTPS media and HLS playlists are fetched with httpx2, because FFmpeg cannot use the operating
system's trust store and does not pass `ca_file` on to the requests for a playlist's segments.
"""

import base64
import errno
import io
import os
import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from http import HTTPStatus
from itertools import islice, tee, zip_longest
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import av
import certifi
import httpx2
import numpy as np
from av.container import InputContainer

from streamer.audio.channels.downmix import (
    estimate_downmix,
    read_initial_chunks,
    split_stream_channels,
)
from streamer.audio.channels.redundancy import ChannelPrior, find_redundant_channels
from streamer.audio.channels.speaker_map import OVERRIDE_HINT, SpeakerChannelMap, make_speaker_names
from streamer.audio.decoding import (
    NO_EXTERNAL_REFERENCES,
    MissingSamples,
    Track,
    demux_packets,
    list_tracks,
)
from streamer.audio.frames import Frame
from streamer.audio.headers import TailRecordingFile, is_tail_truncated
from streamer.audio.reader import ChunkReader, TrackSignal, read_synchronized_frames
from streamer.core.errors import StreamerError, check_speakers
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import CHUNK_SAMPLES, Samples

_PLAYLIST_SIGNATURE = b"#EXTM3U"
_PLAYLIST_URI = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"]+', re.MULTILINE)
_SEGMENT_PATH = re.compile(r"\.(ts|m4s|aac|mp3)$")
_ENCRYPTED_PREFIX = "crypto+"
_MAX_BUFFERED_BYTES = 1 << 26
_TIMEOUTS_S = (10.0, 30.0)
"""Connect and read timeouts."""
_DUPLICATE_CORRELATION = 0.98
_MIX_DETECTION_CHUNKS = 300
"""A mix is detectable only after two of its speakers have been active."""
_LOW_LATENCY_OPTIONS = {"analyzeduration": "500000"}
"""By default, FFmpeg probes several seconds of input before it returns a sample."""
_HLS_OPTIONS = {"http_persistent": "0", "http_multiple": "0"}
"""Both features require FFmpeg's own HTTP client."""


@contextmanager
def _open_http(url: str) -> Iterator[InputContainer]:
    """Open `url` with httpx2. A failed request raises `OSError`."""
    ca_file = os.environ.get("SSL_CERT_FILE")
    # With `trust_env`, SSL_CERT_FILE would replace the system's trust store, not extend it.
    context = httpx2.create_ssl_context(trust_env=not ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It rejects many private authorities.
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise OSError(error.errno, f"SSL_CERT_FILE={ca_file}: {error.strerror}") from None
    timeout = httpx2.Timeout(_TIMEOUTS_S[1], connect=_TIMEOUTS_S[0])
    with httpx2.Client(verify=context, timeout=timeout, follow_redirects=True) as client:
        file = _HttpFile(client, url)
        is_playlist = file.is_playlist
        with (
            closing(file),
            av.open(
                file,
                "r",
                format="hls" if is_playlist else None,
                options=NO_EXTERNAL_REFERENCES
                | _LOW_LATENCY_OPTIONS
                | (_HLS_OPTIONS if is_playlist else {}),
                io_open=(lambda url, _, options: _open_resource(client, url, options))
                if is_playlist
                else None,
            ) as media,
        ):
            yield media


def _open_resource(
    client: httpx2.Client, url: str, options: Mapping[str, str]
) -> _HttpFile | io.BytesIO:
    """Open a playlist, key or segment. `options` has its byte range and AES-128 parameters."""
    start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
    try:
        file = _HttpFile(client, url.removeprefix(_ENCRYPTED_PREFIX), start, end)
    except FileNotFoundError:
        if not _SEGMENT_PATH.search(urlsplit(url).path):
            raise
        return io.BytesIO()  # An expired segment of a live playlist; the timestamps give a gap.
    if not url.startswith(_ENCRYPTED_PREFIX):
        return file
    with closing(file):
        encoded = base64.b64encode(file.read_all()).decode()
    cipher = {name: options[name] for name in ("key", "iv")}
    with av.open(f"crypto+data:audio/mp2t;base64,{encoded}", "r", "data", cipher) as segment:
        return io.BytesIO(b"".join(map(bytes, segment.demux())))


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `OSError` with a message that omits the URL, which may contain credentials."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        code = errno.ENOENT if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE) else errno.EIO
        raise OSError(code, f"HTTP status {status}") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise OSError(errno.EIO, str(error) or type(error).__name__) from None


class _HttpFile:
    """The bytes of `url` from `start` to `end` (0: unbounded), as a file object for PyAV."""

    def __init__(self, client: httpx2.Client, url: str, start: int = 0, end: int = 0) -> None:
        self.name, self._client, self._end = url, client, end
        self._buffer = b""
        self._send_request(start)
        headers = self._response.headers
        is_ranged = headers.get("Accept-Ranges") == "bytes" or "Content-Range" in headers
        self._size = int(headers.get("Content-Length", 0)) if is_ranged and not end else 0
        with _translate_errors():
            while len(self._buffer) < len(_PLAYLIST_SIGNATURE):
                if not (chunk := next(self._chunks, b"")):
                    break
                self._buffer += chunk
        self.is_playlist = self._buffer.startswith(_PLAYLIST_SIGNATURE)
        if self.is_playlist:
            # FFmpeg does not see redirects, so relative URIs are resolved here.
            base_url, text = str(self._response.url), self.read_all().decode(errors="replace")
            self._buffer = _PLAYLIST_URI.sub(lambda uri: urljoin(base_url, uri[0]), text).encode()
            self._position = self._size = 0

    def _send_request(self, start: int) -> None:
        headers = {"Accept-Encoding": "identity"}
        if start or self._end:
            headers["Range"] = f"bytes={start}-{self._end - 1 if self._end else ''}"
        with _translate_errors():
            request = self._client.build_request("GET", self.name, headers=headers)
            self._response = self._client.send(request, stream=True)
            self._response.raise_for_status()
        if start and self._response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise OSError(errno.EIO, "the server ignored a Range request")
        self._chunks, self._buffer, self._position = self._response.iter_bytes(), b"", start

    def read(self, size: int) -> bytes:
        with _translate_errors():
            self._buffer = self._buffer or next(self._chunks, b"")
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        self._position += len(data)
        return data

    def read_all(self) -> bytes:
        data = bytearray()
        while chunk := self.read(_MAX_BUFFERED_BYTES):
            data += chunk
            if len(data) > _MAX_BUFFERED_BYTES:
                raise OSError(errno.EFBIG, f"a response exceeds {_MAX_BUFFERED_BYTES} bytes")
        return bytes(data)

    def seekable(self) -> bool:
        return self._size > 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_CUR: self._position, io.SEEK_END: self._size}.get(whence, 0)
        if position != self._position:
            self.close()
            self._chunks, self._buffer, self._position = iter(()), b"", position
            if 0 <= position < self._size:
                self._send_request(position)
        return position

    def close(self) -> None:
        self._response.close()


class AudioStream:
    """The audio tracks of a pipe or URL. The constructor blocks until their headers arrive."""

    def __init__(
        self,
        name: str,
        media: AbstractContextManager[InputContainer],
        check_truncation: Callable[[], bool] = lambda: False,
    ) -> None:
        self._name, self._has_samples, self._ended_track_count = name, False, 0
        with self._translate_errors(), ExitStack() as resources:
            container = resources.enter_context(media)
            tracks = _select_tracks(container, name)
            self._channel_count = sum(track.channels for track in tracks)
            check_speakers([str(channel) for channel in range(self._channel_count)])
            streams = [container.streams.audio[track.stream] for track in tracks]
            packet_iterators = tee(demux_packets(container, streams), len(tracks))
            self._readers = {
                track: ChunkReader(
                    track, self._monitor_blocks(track.decode(container, packets, check_truncation))
                )
                for track, packets in zip(tracks, packet_iterators, strict=True)
            }
            self._resources = resources.pop_all()

    def create_speaker_map(self, tracks: str, speaker: str | None) -> SpeakerChannelMap:
        """Map channels to speakers. With several channels, this blocks until speech arrives."""
        chunks = self._peek_chunks()
        initial_chunks = read_initial_chunks(chunks) if self._channel_count > 1 else []
        signals = []
        for track in self._readers:
            track_chunks, channels = (
                [chunk[self._get_rows(track)] for chunk in initial_chunks],
                range(track.channels),
            )
            if speaker or tracks == "mix":
                downmixes = [estimate_downmix(track_chunks, channels)]
            elif tracks == "all":
                downmixes = [estimate_downmix(track_chunks, [channel]) for channel in channels]
            else:
                downmixes = split_stream_channels(track_chunks, len(channels))
            signals += [TrackSignal(track, downmix) for downmix in downmixes]
        groups = [signals] if speaker or tracks == "mix" else [[signal] for signal in signals]
        is_inferred = self._channel_count > 1 and not speaker and tracks == "auto"
        excluded = ""
        if is_inferred and len(self._readers) > 1:
            groups = self._group_duplicates(signals, initial_chunks)
            if len(groups) > 2:
                initial_chunks += islice(chunks, _MIX_DETECTION_CHUNKS - len(initial_chunks))
                for group in self._find_mixes(groups, initial_chunks):
                    groups.remove(group)
                    number = group[0].track.stream + 1
                    excluded += f"; left out track {number} (a mix of the others)"
        names = [speaker] if speaker else make_speaker_names(ROOM_CHANNEL, len(groups))
        speakers = dict(zip(check_speakers(names), groups, strict=True))
        mapping = f"the {self._channel_count} channels of {self._name} to {', '.join(names)}"
        warnings = [f"Mapped {mapping}{excluded}. {OVERRIDE_HINT}"] if is_inferred else []
        return SpeakerChannelMap(speakers, () if speaker or names[1:] else tuple(names), warnings)

    def read_frames(self, speaker_map: SpeakerChannelMap) -> Iterator[Frame]:
        with self._resources:
            yield from read_synchronized_frames(speaker_map.speakers, self._readers)

    def _peek_chunks(self) -> Iterator[Samples]:
        """Yield the channels of all tracks as one array, until every track has ended."""
        silences = [
            np.zeros((track.channels, CHUNK_SAMPLES), np.float32) for track in self._readers
        ]
        for chunks in zip_longest(*(reader.peek() for reader in self._readers.values())):
            pairs = zip(chunks, silences, strict=True)
            yield np.vstack([silence if chunk is None else chunk for chunk, silence in pairs])

    def _get_rows(self, track: Track) -> slice:
        start = sum(other.channels for other in self._readers if other.stream < track.stream)
        return slice(start, start + track.channels)

    def _extract_signal(self, signal: TrackSignal, chunk: Samples) -> Samples:
        return signal.downmix.apply(chunk[self._get_rows(signal.track)])

    def _group_duplicates(
        self, signals: list[TrackSignal], initial_chunks: list[Samples]
    ) -> list[list[TrackSignal]]:
        """Group signals with one waveform. A group is averaged, so no later audio is dropped."""
        waveforms = {
            signal: np.ravel([self._extract_signal(signal, chunk) for chunk in initial_chunks])
            for signal in signals
        }
        groups: dict[TrackSignal, list[TrackSignal]] = {}
        for signal, waveform in waveforms.items():
            threshold = _DUPLICATE_CORRELATION * np.linalg.norm(waveform)
            matches = (
                first
                for first in groups
                if first.track != signal.track
                and waveforms[first] @ waveform > threshold * np.linalg.norm(waveforms[first])
            )
            groups.setdefault(next(matches, signal), []).append(signal)
        return list(groups.values())

    def _find_mixes(
        self, groups: list[list[TrackSignal]], initial_chunks: list[Samples]
    ) -> list[list[TrackSignal]]:
        chunks = (
            np.stack([self._extract_signal(group[0], chunk) for group in groups])
            for chunk in initial_chunks
        )
        redundant = find_redundant_channels(chunks, [ChannelPrior()] * len(groups))
        return [groups[row] for row, component_rows in redundant.items() if len(component_rows) > 1]

    def _monitor_blocks(
        self, blocks: Iterator[Samples | MissingSamples]
    ) -> Iterator[Samples | MissingSamples]:
        with self._translate_errors():
            for block in blocks:
                self._has_samples = True
                yield block
            self._ended_track_count += 1
            if not self._has_samples and self._ended_track_count == len(self._readers):
                raise OSError(errno.EIO, "no samples were decoded")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            template = "Could not read {} as audio ({}); check it, and use a streamable format."
            if self._has_samples:
                template = "{} broke off ({}); continue with --resume."
            # FFmpeg's message would include the full URL.
            raise StreamerError(template.format(self._name, error.strerror)) from None


def _select_tracks(media: InputContainer, name: str) -> list[Track]:
    tracks = [track._replace(duration_s=None) for track in list_tracks(media, name)]
    if media.format.name != "hls":
        return tracks
    # A playlist's variants and named renditions are alternatives, not additional speakers.
    metadata = [media.streams.audio[track.stream].metadata for track in tracks]
    variants = [(tags.get("variant_bitrate"), tags.get("comment")) for tags in metadata]
    return [
        track for track, variant in zip(tracks, variants, strict=True) if variant == variants[0]
    ]


def open_pipe(path: Path | None) -> AudioStream:
    """Open the FIFO at `path`, or standard input if `path` is None."""

    file: TailRecordingFile
    format_name = ""

    @contextmanager
    def open_container() -> Iterator[InputContainer]:
        nonlocal file, format_name
        with TailRecordingFile(path or 0, closefd=bool(path)) as file:
            if file.isatty():
                raise StreamerError("Standard input is a terminal; pipe some audio into it.")
            with av.open(file, "r", options=NO_EXTERNAL_REFERENCES | _LOW_LATENCY_OPTIONS) as media:
                format_name = media.format.name
                yield media

    name = str(path or "standard input")
    return AudioStream(name, open_container(), lambda: is_tail_truncated(format_name, file.tail))


def open_url(url: str) -> AudioStream:
    options = _LOW_LATENCY_OPTIONS | {
        # A playlist may reference other URLs, but no local resource.
        "protocol_blacklist": "file,fd,pipe,unix,concat,concatf,subfile",
        "tls_verify": "1",
        "ca_file": ssl.get_default_verify_paths().cafile or certifi.where(),
        "format_whitelist": ",".join(av.formats_available - {"hls"}),
    }

    @contextmanager
    def open_container() -> Iterator[InputContainer]:
        source: AbstractContextManager[InputContainer] = _open_http(url)
        if component_rows.scheme != "https":
            try:
                source = av.open(url, "r", options=options, timeout=_TIMEOUTS_S)
            except av.FFmpegError as error:
                # EINVAL is `format_whitelist` rejecting a playlist, whose segments may use HTTPS.
                if (component_rows.scheme, error.errno) != ("http", errno.EINVAL):
                    raise
        with source as media:
            yield media

    try:
        component_rows = urlsplit(url)
    except ValueError:
        raise StreamerError("The input is not a valid URL; check its syntax.") from None
    # The user information, path and query may contain credentials.
    return AudioStream(
        f"{component_rows.scheme}://{component_rows.netloc.rpartition('@')[2]}", open_container()
    )
