"""Detects the format of transcript files, and merges them into the timed words of one meeting."""

import codecs
import mimetypes
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Literal

from streamer.core.errors import (
    MAX_NAME_LENGTH,
    MAX_SPEAKERS,
    StreamerError,
    check_name,
    check_segment_text,
    check_speakers,
)
from streamer.core.types import RecognitionUpdate, Word
from streamer.transcripts.json_formats import read_json
from streamer.transcripts.nist import RTTM_TYPES, read_ctm, read_rttm, read_stm
from streamer.transcripts.rows import Row
from streamer.transcripts.subtitles import read_subtitles
from streamer.transcripts.textgrid import read_textgrid
from streamer.transcripts.timestamps import fill_missing_times, generate_timed_words, join_subwords
from streamer.transcripts.turn_layouts import detect_layout, read_docx_lines, read_turns
from streamer.transcripts.word_clock import generate_word_updates
from streamer.utils.files import NumberedLines, read_numbered_lines

TRANSCRIPT_SUFFIXES = (".ctm", ".json", ".vtt", ".srt", ".sbv", ".textgrid", ".stm")
"""The formats that directory discovery accepts, in order of preference."""
AMBIGUOUS_SUFFIXES = (".rttm", ".docx", ".txt")
"""In a directory, these are more often diarization output, notes or a chat than a transcript."""
UNKNOWN_SPEAKER = "unknown"

_SUPPORTED_FORMATS = (
    "WebVTT, SRT, SBV, Teams' Word export, Zoom's saved captions, Otter's text, "
    "a recogniser's JSON, CTM, STM, RTTM, SegLST or TextGrid"
)
_DETECTION_LINES, _DETECTION_BYTES = 200, 4096
_NUMBER = r"-?(?:\d++[.,]?\d*+|\.\d+)(?:[eE][-+]?\d+)?"
_OPTIONAL_NUMBER = rf"(?:{_NUMBER}|(?i:<?NA>?|nan|none|null|unknown|[-*]))(?!\S)"
_FIRST_LINE_PATTERNS = {
    ".vtt": re.compile(r"WEBVTT\b.*", re.IGNORECASE),
    ".sbv": re.compile(r"\d+:\d\d:\d\d\.\d+,\d+:\d\d:\d\d\.\d+"),
    ".json": re.compile(r'(\[\s*)?\{\s*(".*)?|\['),
    ".textgrid": re.compile(r'File type = "ooTextFile.*'),
}
_RECORD_PATTERNS = {
    ".rttm": re.compile(rf"({'|'.join(RTTM_TYPES)})\s+\S+\s+\S+\s+{_OPTIONAL_NUMBER}"),
    # A CTM's fifth field, its word, can also be a number, but only a confidence follows it.
    ".stm": re.compile(rf"(\S+\s+){{3}}{_NUMBER}\s+{_NUMBER}\s+(?!{_OPTIONAL_NUMBER})\S"),
    ".ctm": re.compile(
        rf"(\S+\s+){{2}}{_NUMBER}\s+{_OPTIONAL_NUMBER}(\s+\S+)?(\s*(;;|$)|\s+{_OPTIONAL_NUMBER})"
    ),
}
_SRT_TIMING = re.compile(r"\s*\d+:\d+:\d+,\d+\s*-->")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x7f]")
_ANSI_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
_PLAYLIST = re.compile(r"#EXTM3U|ffconcat |v=0\s|<MPD\b")
_CHANNEL_ID = re.compile(r"\d+|[A-Za-z]")
_MAX_WORD_S, _MAX_PHRASE_WORD_S = 15, 100
"""If most rows exceed these durations per word, the times are not in seconds."""


def is_transcript(path: Path) -> bool:
    """Tell whether `read_rows` handles `path`, if only to refuse it as an unknown transcript."""
    return path.suffix.lower() in (*TRANSCRIPT_SUFFIXES, *AMBIGUOUS_SUFFIXES) or _is_text(path)


def has_transcript_content(path: Path) -> bool:
    """Tell whether a file with one of `AMBIGUOUS_SUFFIXES` starts with timed words."""
    if path.suffix.lower() not in AMBIGUOUS_SUFFIXES or not path.is_file():
        return False
    try:
        return any(row.start is not None for row in islice(read_rows(path, []), 1))
    except StreamerError, OSError:
        return False


def read_rows(path: Path, warnings: list[str]) -> Iterator[Row]:
    """Yield the rows of `path`, and append to `warnings` a message for any skipped content."""
    suffix = path.suffix.lower()
    lines: NumberedLines = read_docx_lines(path) if suffix == ".docx" else read_numbered_lines(path)
    if suffix not in (*TRANSCRIPT_SUFFIXES, ".rttm"):
        first_lines = list(islice(lines, _DETECTION_LINES))
        lines, texts = chain(first_lines, lines), [line for _, line in first_lines]
        suffix = "" if suffix == ".docx" else _detect_suffix(texts)
        if suffix in ("", ".ctm", ".stm") and (layout := detect_layout(texts)):
            return read_turns(path, (line for _, line in lines), layout, warnings)
        if not path.is_file() and suffix not in (".ctm", ".stm", ".rttm"):
            suffix = ""  # The other readers reopen `path`, and a pipe's first lines are consumed.
    match suffix:
        case ".ctm":
            return read_ctm(path, lines)
        case ".stm":
            return read_stm(path, lines)
        case ".rttm":
            return read_rttm(path, lines)
        case ".json":
            return read_json(path)
        case ".textgrid":
            return read_textgrid(path, warnings)
        case ".vtt" | ".srt" | ".sbv":
            return read_subtitles(path, warnings)
    raise StreamerError(
        f"{path} is an unknown transcript format; give {_SUPPORTED_FORMATS}, with timestamps."
    )


def _detect_suffix(first_lines: list[str]) -> str:
    """Return the suffix of the format that `first_lines` are in, or an empty string."""
    lines = [line.strip() for line in first_lines if line.strip()]
    records = [line for line in lines if not line.startswith((";;", "#"))]
    if not records:
        return "" if any(line.startswith("#") for line in lines) else ".ctm"
    if any(_SRT_TIMING.match(line) or line.startswith("<v ") for line in records[:3]):
        return ".srt"
    for suffix, pattern in _RECORD_PATTERNS.items():
        if 2 * sum(bool(pattern.match(record)) for record in records) > len(records):
            return suffix
    suffixes = (key for key, p in _FIRST_LINE_PATTERNS.items() if p.fullmatch(records[0]))
    return next(suffixes, "")


def _is_text(path: Path) -> bool:
    """Return False for media suffixes and playlists, which are decoded as audio, and for pipes."""
    if (mimetypes.guess_file_type(path)[0] or "").startswith(("audio/", "video/")):
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            data = file.read(_DETECTION_BYTES)
    except OSError:
        return False
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    is_binary = _CONTROL_CHARACTER.search(text) or 10 * text.count("\ufffd") >= len(text)
    return not (is_binary or _PLAYLIST.search(text))


class Transcript:
    """The words of one or more files. They are sorted in a temporary database, to bound memory."""

    def __init__(self, paths: Sequence[Path], meeting: str | None = None) -> None:
        self.warnings: list[str] = []
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(f"CREATE TABLE rows ({', '.join(Row._fields)}, file)")
        self._database.execute("CREATE TABLE words (speaker, word, start, end)")
        for file_index, path in enumerate(paths):
            self._insert_rows(file_index, path)
        self._assign_speaker_per_file(paths, meeting)
        self._select_meeting(meeting)
        counts = self._insert_words()
        self.speakers = check_speakers(self._select_distinct("speaker FROM words"))
        self.duration_s = self._database.execute("SELECT max(end) FROM words").fetchone()[0]
        self.times: Literal["measured", "estimated"] = (
            "estimated" if counts["estimated"] else "measured"
        )
        if not (word_count := counts["words"]):
            self.warnings.append("The transcript contains no words.")
        if count := counts["estimated"]:
            self.warnings.append(f"Estimated the times of {count} of {word_count} words.")
        if count := counts["repaired"]:
            self.warnings.append(f"Repaired the invalid times of {count} of {word_count} words.")

    @staticmethod
    def read_meeting_ids(path: Path) -> set[str]:
        return {row.meeting for row in read_rows(path, [])}

    def read_updates(self) -> Iterator[RecognitionUpdate]:
        query = "SELECT speaker, word, start, end FROM words ORDER BY start, speaker, rowid"
        records = self._database.execute(query)
        return generate_word_updates((record[0], Word(*record[1:])) for record in records)

    def _insert_rows(self, file_index: int, path: Path) -> None:
        rows = _check_lengths(read_rows(path, self.warnings), path)
        rows = (row._replace(text=_ANSI_COLOR_CODE.sub("", row.text)) for row in rows)
        rows = fill_missing_times(join_subwords(_check_time_unit(rows, path)))
        insert = f"INSERT INTO rows VALUES ({'?, ' * len(Row._fields)}{file_index})"
        # `fill_missing_times` merges untimed rows, such as the lines of one cue, into a segment.
        self._database.executemany(insert, _check_lengths(rows, path))
        query = f"1 FROM rows WHERE file = {file_index} AND speaker IS"
        if self._select_distinct(f"{query} NULL"):
            has_names = self._select_distinct(f"{query} NOT NULL")
            self._database.execute(
                "UPDATE rows SET speaker = ? WHERE speaker IS NULL",
                (UNKNOWN_SPEAKER if has_names else check_name(path.stem, "speaker"),),
            )

    def _assign_speaker_per_file(self, paths: Sequence[Path], meeting: str | None) -> None:
        """Detect a file per speaker: recognizers write each recording's name as the meeting ID."""
        query = "SELECT DISTINCT file, meeting, speaker FROM rows LIMIT ?"
        records = self._database.execute(query, (len(paths) + 1,)).fetchall()
        files, recordings, speakers = ({record[n] for record in records} for n in range(3))
        is_one_per_file = len(records) == len(files) > 1 and "" not in recordings
        if not is_one_per_file or (len(recordings) > 1 and meeting in recordings):
            return
        if len(recordings) == 1 and len(speakers) == len(files):
            return
        names = {
            i: paths[i].stem if _CHANNEL_ID.fullmatch(name) else name for i, _, name in records
        }
        if len(set(names.values())) == len(files):
            self._database.executemany(
                "UPDATE rows SET speaker = ?, meeting = iif(?, '', meeting) WHERE file = ?",
                [(check_name(n, "speaker"), len(recordings) > 1, i) for i, n in names.items()],
            )
            self.warnings.append(f"Read each file as one speaker: {', '.join(names.values())}.")

    def _select_meeting(self, meeting: str | None) -> None:
        self.meetings = self._select_distinct("meeting FROM rows WHERE meeting != ''")
        if len(self.meetings) > 1:
            if meeting not in self.meetings:
                raise StreamerError(
                    f"The transcript contains several meetings ({', '.join(self.meetings[:3])}); "
                    "choose one with --meeting."
                )
            self._database.execute("DELETE FROM rows WHERE meeting != ?", (meeting,))
            self.meetings = [meeting]

    def _insert_words(self) -> Counter[str]:
        counts = Counter[str]()
        records = self._database.execute(
            "SELECT * FROM rows ORDER BY file, speaker, sort_time, rowid"
        )
        for (_, name), group in groupby(records, lambda record: (record[-1], record[3])):
            speaker = unicodedata.normalize("NFC", name)
            words = generate_timed_words((Row(*record[:-1]) for record in group), counts)
            self._database.executemany(
                "INSERT INTO words VALUES (?, ?, ?, ?)",
                ((speaker, word.word, word.start, word.end) for word in words),
            )
        return counts

    def _select_distinct(self, clause: str) -> list[str]:
        query = f"SELECT DISTINCT {clause} ORDER BY 1 LIMIT {100 * MAX_SPEAKERS}"
        return [name for (name,) in self._database.execute(query)]


def _check_lengths(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    source, last_word = str(path), ""
    for row in rows:
        # Subwords that are each within the limit can form a word that exceeds it.
        text = (last_word if row.is_continuation else "") + row.text
        last_word = check_segment_text(text, source).rpartition(" ")[2]
        for name, kind in ((row.speaker, "speaker"), (row.meeting, "meeting")):
            if name and len(name) > MAX_NAME_LENGTH:
                check_name(name, kind)
        yield row


def _check_time_unit(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    """Yield `rows`, then raise if they have no times, or times that are not in seconds."""
    has_words, timed_count, overlong_count = False, 0, 0
    for row in rows:
        has_words = has_words or bool(row.text.strip())
        timed_count += row.start is not None
        if row.start is not None and row.end is not None and (word_count := len(row.text.split())):
            max_word_s = _MAX_PHRASE_WORD_S if row.is_phrase else _MAX_WORD_S
            overlong_count += row.end - row.start > word_count * max_word_s
        yield row
    if has_words and not timed_count:
        raise StreamerError(f"{path} has words but no times; transcribe it with timestamps.")
    if 2 * overlong_count > timed_count:
        raise StreamerError(
            f"Most words in {path} last over {_MAX_WORD_S} s, so its times seem to be "
            "milliseconds or frames; convert them to seconds."
        )
