"""Container header parsing, for the length errors that FFmpeg does not report.

A recorder that crashes leaves a header that declares too little audio. An interrupted copy declares
too much, or ends within a packet.
"""

import io
import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple
from uuid import UUID

_MAX_CHUNKS = 1000
_CHUNK_ID = re.compile(rb"[A-Za-z_][\w ]{3}")
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")
_MIN_UNDECLARED_BYTES = 2048
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8001_0000), range(0xFFFF_0000, 1 << 32))
"""Placeholder sizes that programs write when their output is a pipe."""
_OGG_FIRST_PAGE = b"OggS\0\x02" + bytes(8)
_MAX_FIRST_PAGE_BYTES = 300
_VBR_HEADER = re.compile(
    rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})|VBRI.{6}(.{4})", re.DOTALL
)
TAIL_BYTES = 1 << 17
"""Enough for two Ogg pages of the maximum size."""
_OGG_CAPTURE_PATTERN, _OGG_HEADER_BYTES, _OGG_END_OF_STREAM = b"OggS\0", 27, 4
_TS_SYNC_BYTE, _TS_CHECKED_PACKETS = 0x47, 8
_TS_SYNC_DISTANCES = {188: 188, 192: 188, 204: 204}
"""By packet size, the distance from a packet's sync byte to its end."""
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_ASF_FIELDS = struct.Struct("<16s8x16xQ16xQ8xQI")
_ASF_BROADCAST_FLAG = 1
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
"""Layer III bit rates by header index, for MPEG-1 (True) and MPEG-2 or 2.5 (False)."""


class _ChunkLayout(NamedTuple):
    """Layout of a format that is a sequence of chunks, each with an id and a size."""

    first_chunk_offset: int
    audio_chunk_id: bytes
    size_field: struct.Struct
    alignment: int = 2
    id_bytes: int = 4
    included_header_bytes: int = 0
    """Wave64 includes a chunk's header in its size."""


_WAV_LAYOUT = _ChunkLayout(12, b"data", struct.Struct("<I"))
_LAYOUTS = {
    b"RIFF": _WAV_LAYOUT,
    b"RF64": _WAV_LAYOUT,
    b"BW64": _WAV_LAYOUT,
    b"FORM": _ChunkLayout(12, b"SSND", struct.Struct(">I")),
    b"caff": _ChunkLayout(8, b"data", struct.Struct(">Q"), alignment=1),
    b"riff": _ChunkLayout(
        40, b"data", struct.Struct("<Q"), 8, id_bytes=16, included_header_bytes=24
    ),
}
_RF64_SIZE_OFFSET, _RF64_SIZE_FIELD = 28, struct.Struct("<Q")


class AudioExtent(NamedTuple):
    audio_bytes: int
    """The larger of the declared size and the actual size."""
    patches: dict[int, bytes]
    """Corrected header fields, by file offset. Empty if the file is truncated."""


def detect_header_mismatch(file: BinaryIO) -> AudioExtent | None:
    """Return the audio extent of a WAV, RF64, Wave64, AIFF or CAF file if its header is wrong."""
    file.seek(0)
    header, file_size = file.read(16), file.seek(0, io.SEEK_END)
    if (layout := _LAYOUTS.get(header[:4])) is None:
        return None
    offset = layout.first_chunk_offset
    for _ in range(_MAX_CHUNKS):
        if (chunk := _read_chunk_header(file, offset, layout)) is None:
            return None
        chunk_id, start, declared_size = chunk
        if chunk_id == layout.audio_chunk_id:
            break
        offset = min(start + declared_size + -declared_size % layout.alignment, file_size)
    else:
        return None
    size_offset, size_field, actual_size = (
        start - layout.size_field.size,
        layout.size_field,
        file_size - start,
    )
    if header[12:] == b"ds64":
        size_offset, size_field = _RF64_SIZE_OFFSET, _RF64_SIZE_FIELD
        file.seek(size_offset)
        (declared_size,) = size_field.unpack(file.read(size_field.size))
    if declared_size > actual_size:
        if not (declared_size >> 62 or any(declared_size in sizes for sizes in _UNKNOWN_SIZES)):
            return AudioExtent(declared_size, {})
    elif actual_size - declared_size < _MIN_UNDECLARED_BYTES or any(
        _is_metadata(file, start + declared_size + pad, file_size, layout)
        for pad in {0, -declared_size % layout.alignment}
    ):
        return None
    sizes = {size_offset: actual_size + layout.included_header_bytes}
    if header[:4] != b"caff":  # The other formats also declare the total file size.
        total_size_offset = (
            size_offset - size_field.size if size_field is _RF64_SIZE_FIELD else layout.id_bytes
        )
        sizes[total_size_offset] = file_size if layout.included_header_bytes else file_size - 8
    max_size = (1 << 8 * size_field.size) - 1
    return AudioExtent(
        actual_size,
        {offset: size_field.pack(min(value, max_size)) for offset, value in sizes.items()},
    )


def _read_chunk_header(
    file: BinaryIO, offset: int, layout: _ChunkLayout
) -> tuple[bytes, int, int] | None:
    """Return the id, body offset and body size of the chunk at `offset`; None at end of file."""
    file.seek(offset)
    if len(header := file.read(length := layout.id_bytes + layout.size_field.size)) < length:
        return None
    (size,) = layout.size_field.unpack(header[layout.id_bytes :])
    return header[:4], offset + length, max(size - layout.included_header_bytes, 0)


def _is_metadata(file: BinaryIO, offset: int, file_size: int, layout: _ChunkLayout) -> bool:
    file.seek(offset)
    if file.read(8).startswith(TAG_SIGNATURES):
        return True
    chunk = _read_chunk_header(file, offset, layout)
    return bool(chunk and _CHUNK_ID.fullmatch(chunk[0]) and chunk[1] + chunk[2] <= file_size)


def is_mp3_truncated(path: Path, first_frame_offset: int) -> bool:
    """Compare the file size with the Xing or VBRI header, an MP3's only declaration of length."""
    with path.open("rb") as file:
        start = file.seek(max(first_frame_offset - 1500, 0))
        match = _VBR_HEADER.search(file.read(first_frame_offset - start))
        actual_size = file.seek(0, io.SEEK_END) - start
    return bool(match and int.from_bytes(match[1] or match[2]) > actual_size)


def find_ogg_links(path: Path) -> list[range]:
    """Return the byte range of each link of a chained Ogg. FFmpeg stops at a change of format."""
    starts, offset, buffer = [0], 0, b""
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            buffer = buffer[-len(_OGG_FIRST_PAGE) + 1 :] + block
            offset += len(block)
            starts += [
                offset - len(buffer) + m.start() for m in re.finditer(_OGG_FIRST_PAGE, buffer)
            ]
    # Adjacent first pages belong to multiplexed streams of a single link.
    boundaries = [
        start for previous, start in pairwise(starts) if start - previous > _MAX_FIRST_PAGE_BYTES
    ]
    return [range(start, end) for start, end in pairwise([0, *boundaries, offset])]


class HeaderPatchedFile(io.FileIO):
    """Applies `extent.patches` on reading, so that the header declares all of the audio."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.extent = None
        if self.seekable():
            self.extent = detect_header_mismatch(self)
            self.seek(0)

    def read(self, size: int | None = -1, /) -> bytes:
        if self.extent is None:
            return super().read(size)
        start, data = self.tell(), bytearray(super().read(size))
        for offset, patch in self.extent.patches.items():
            for index, byte in enumerate(patch, offset - start):
                if 0 <= index < len(data):
                    data[index] = byte
        return bytes(data)


class FileSlice(io.FileIO):
    """Presents `byte_range` of a file as a whole file."""

    def __init__(self, path: Path, byte_range: range) -> None:
        super().__init__(path)
        self._byte_range = byte_range
        self.seek(0)

    def tell(self) -> int:
        return super().tell() - self._byte_range.start

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = {io.SEEK_CUR: self.tell(), io.SEEK_END: len(self._byte_range)}.get(whence, 0)
        return super().seek(self._byte_range.start + origin + offset) - self._byte_range.start

    def read(self, size: int | None = -1, /) -> bytes:
        remaining_bytes = max(len(self._byte_range) - self.tell(), 0)
        return super().read(
            remaining_bytes if size is None or size < 0 else min(size, remaining_bytes)
        )


def is_tail_truncated(format_name: str, tail: bytes) -> bool:
    """Check `tail`, the last `TAIL_BYTES` of the input, for an unterminated Ogg or MPEG-TS."""
    if format_name == "ogg":
        page = tail[max(tail.rfind(_OGG_CAPTURE_PATTERN), 0) :]
        if len(page) < _OGG_HEADER_BYTES:
            return True
        body_offset = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
        page_size = body_offset + sum(page[_OGG_HEADER_BYTES:body_offset])
        return len(page) < page_size or not page[5] & _OGG_END_OF_STREAM
    if format_name == "mpegts":
        return all(
            set(tail[-distance::-size][:_TS_CHECKED_PACKETS]) != {_TS_SYNC_BYTE}
            for size, distance in _TS_SYNC_DISTANCES.items()
        )
    return False


def is_partial_mp3_frame(frame: bytes, sample_rate: int) -> bool:
    """Return whether `frame` is shorter than its Layer III header declares."""
    if len(frame) < 3 or frame[0] != 0xFF or frame[1] & 0xE6 != 0xE2:
        return False
    is_mpeg1 = bool(frame[1] & 0x08)
    bit_rate = 1000 * _MP3_KILOBITS[is_mpeg1][frame[2] >> 4]
    return len(frame) < (144 if is_mpeg1 else 72) * bit_rate // sample_rate


def is_matroska_truncated(file: BinaryIO) -> bool:
    """Return whether an EBML element extends past the end of `file`."""
    file_size, offset = file.seek(0, io.SEEK_END), 0
    while offset < file_size:
        file.seek(offset)
        header = file.read(12).ljust(12, b"\x80")
        id_length = 9 - header[0].bit_length()
        if id_length > 4 or not header[id_length]:
            return False  # Padding or corruption, which the demuxer handles.
        size_length = 9 - header[id_length].bit_length()
        unknown_size = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        # A streaming muxer leaves Segment and Cluster sizes unknown; their children follow.
        offset += id_length + size_length + (0 if size == unknown_size else size)
        if header.startswith(_MATROSKA_SEGMENT_ID) and size != unknown_size:
            break
    return offset > file_size


def read_truncated_asf_duration_s(file: BinaryIO) -> float | None:
    """Return the declared duration if `file` is smaller than declared, when FFmpeg ignores it."""
    file.seek(0)
    header = file.read(1 << 24)
    offset = header.find(_ASF_FILE_PROPERTIES)
    if not 0 <= offset <= len(header) - _ASF_FIELDS.size:
        return None
    _, declared_size, duration_100ns, preroll_ms, flags = _ASF_FIELDS.unpack_from(header, offset)
    if flags & _ASF_BROADCAST_FLAG or declared_size <= file.seek(0, io.SEEK_END):
        return None
    return float(duration_100ns / 1e7 - preroll_ms / 1e3)


class TailRecordingFile(io.FileIO):
    """Retains the last `TAIL_BYTES` that were read, since a pipe cannot seek to them."""

    tail = b""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        return data
