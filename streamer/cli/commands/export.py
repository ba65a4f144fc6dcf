"""The `export` command."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from streamer.cli.arguments import UsageError
from streamer.cli.main import print_message
from streamer.core.errors import StreamerError, check_name
from streamer.core.types import MAX_SECONDS
from streamer.exports import render_document
from streamer.exports.document import (
    UNFINISHED_NOTICE,
    Link,
    MeetingDocument,
    build_document,
    is_export,
)
from streamer.model_store.loading import annotate_events
from streamer.session_log.reader import SessionLogReader
from streamer.session_log.recorded_audio import find_segments, read_segments
from streamer.utils.files import write_output
from streamer.utils.formatting import format_timestamp

type _AudioFiles = Sequence[tuple[Path, float]]
"""Each file with its start time in the meeting, in seconds."""

_DURATION_TOLERANCE_S = 2.0
_FORMATS_WITH_AUDIO = ("html", "eaf")
_ORIGINAL_TEXT_LOCATIONS = {"csv": "`original` column", "eaf": "header"}


def run_export(arguments: Namespace) -> None:
    if arguments.audio is not None and arguments.to not in _FORMATS_WITH_AUDIO:
        raise UsageError(f"--to {arguments.to} has no audio; drop --audio, or use html or eaf.")
    linked_files: Sequence[Path] = ()
    if is_export(arguments.log):
        from streamer.exports.corrections.reader import read_corrected_export

        (document, linked_files, warnings), logged_names = read_corrected_export(arguments.log), {}
    else:
        log = SessionLogReader(arguments.log)
        document = build_document(log.start, annotate_events(log.read_events()))
        warnings, logged_names = [], log.read_names()
    names = {speaker: logged_names.get(speaker, speaker) for speaker in document.talk_s}
    document = document.rename_speakers(_apply_name_options(arguments.name, names))
    if arguments.to in _FORMATS_WITH_AUDIO:
        document = _attach_audio(document, arguments, linked_files)
    content = render_document(arguments.to, document).encode()
    if arguments.output is None:
        sys.stdout.buffer.write(content)
    else:
        write_output(arguments.output, content, arguments.force)
    if location := _ORIGINAL_TEXT_LOCATIONS.get(arguments.to):
        print_message(
            f"The file has a copy of its words in its {location}. If you delete words, export the "
            "edited file again, and share only that export."
        )
    for warning in warnings:
        print_message(warning)
    if not document.is_finished:
        print_message(f"{arguments.log}: {UNFINISHED_NOTICE}")


def _apply_name_options(pairs: Sequence[str], names: Mapping[str, str]) -> dict[str, str]:
    """Return `names` (speaker to display name) after `OLD=NEW` pairs, where OLD may be either."""
    known_names, renames = dict.fromkeys([*names.values(), *names]), dict[str, str]()
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--name {pair} has no `=`; write it as OLD=NEW.")
        # A name may itself contain `=`.
        old = max((n for n in known_names if pair.startswith(f"{n}=")), key=len, default=None)
        if old is None:
            raise StreamerError(
                f"--name {pair} matches no speaker; choose from {', '.join(known_names)}."
            )
        new = check_name(pair[len(old) + 1 :].strip(), "speaker")
        if renames.setdefault(old, new) != new:
            raise UsageError(f"--name gives {old} two names; remove one.")
    return {speaker: renames.get(speaker, renames.get(n, n)) for speaker, n in names.items()}


def _attach_audio(
    document: MeetingDocument, arguments: Namespace, linked_files: Sequence[Path]
) -> MeetingDocument:
    """Embed or link the audio. `linked_files` are those that the input file links to."""
    is_requested, output = arguments.audio is not None, arguments.output
    files = [(path, 0.0) for path in arguments.audio or linked_files] or _find_recorded_files(
        arguments.log, document.start.run
    )
    if is_requested and not files:
        raise StreamerError(f"{arguments.log} has no recording beside it; give --audio the files.")
    if arguments.to == "html":
        if is_requested:
            return replace(document, audio=_mix_audio(document, files, is_compressed=True))
    elif is_requested and not arguments.audio:
        if output is None or output.suffix.lower() != ".eaf":
            raise UsageError("The mix is written beside the document; add --output NAME.eaf.")
        mix_path = output.with_suffix(".wav")
        write_output(mix_path, _mix_audio(document, files, is_compressed=False), arguments.force)
        files = [(mix_path, 0.0)]
    elif any(start_s for _, start_s in files):
        print_message(
            "ELAN cannot link what was recorded after resuming; add --audio to link a whole mix."
        )
        files = [(path, start_s) for path, start_s in files if not start_s]
    for path in arguments.audio or ():
        from streamer.audio.decoding import open_tracks

        open_tracks(path)  # Raises if the file has no audio.
    directory = output.resolve().parent if output else Path.cwd()
    links = (_create_link(path.resolve(), start_s, directory) for path, start_s in files)
    return replace(document, links=tuple(links))


def _find_recorded_files(log_path: Path, run_id: str) -> _AudioFiles:
    """Return the output of `--record`: a directory per segment, with a file per speaker."""
    if segments := find_segments(log_path, run_id):
        return [(file, segment.start_s) for segment in segments for file in segment.files]
    for segment in read_segments(log_path.parent):
        if segment.log_stem == log_path.stem and not segment.run:
            print_message(
                f"{segment.directory} is not used: its timestamps, channels or duration do not "
                f"match {log_path}. If it is this meeting's, give --audio its files."
            )
    return []


def _create_link(path: Path, start_s: float, directory: Path) -> Link:
    """The URL is relative to `directory`, unless `path` is on another drive."""
    if path.drive != directory.drive:
        return Link(path, path.as_uri(), start_s)
    url = quote(os.fsencode(os.path.relpath(path, directory).replace(os.sep, "/")))
    return Link(path, url if url.startswith("../") else f"./{url}", start_s)


def _mix_audio(document: MeetingDocument, files: _AudioFiles, is_compressed: bool) -> bytes:
    from streamer.audio.writer import (  # Most exports need no PyAV.
        COMPACT_ENCODING,
        PCM_ENCODING,
        mix_down,
    )

    # An external recorder may have continued while the meeting was paused.
    muted_intervals = [
        (gap.start, MAX_SECONDS if gap.ongoing else gap.end)
        for gap in document.gaps
        if gap.reason == "paused"
    ]
    audio, duration_s = mix_down(
        files, muted_intervals, COMPACT_ENCODING if is_compressed else PCM_ENCODING
    )
    if duration_s < document.duration_s - _DURATION_TOLERANCE_S:
        print_message(
            f"The audio ends at {format_timestamp(duration_s)} and the transcript at "
            f"{format_timestamp(document.duration_s)}; check that it is this meeting's."
        )
    return audio
