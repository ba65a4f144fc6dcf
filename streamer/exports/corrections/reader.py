"""Builds a `MeetingDocument` from an edited CSV or EAF export."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from streamer.core.errors import MAX_NAME_LENGTH, StreamerError, check_speakers
from streamer.core.events import Act, Event, Gap, Start
from streamer.core.text import escape_control_characters
from streamer.core.types import MAX_SECONDS
from streamer.exports.corrections.alignment import Row, Token, WordAligner, assign_word_times
from streamer.exports.corrections.csv import read_csv
from streamer.exports.corrections.eaf import read_eaf
from streamer.exports.document import (
    ELAN_SUFFIX,
    SPREADSHEET_SUFFIXES,
    MeetingDocument,
    build_document,
)

_READERS = {**dict.fromkeys(SPREADSHEET_SUFFIXES, read_csv), ELAN_SUFFIX: read_eaf}
_MIN_MERGED_WORDS = 3
"""This many new words at the edge of a row indicate that another row was merged into it."""


class CorrectedExport(NamedTuple):
    document: MeetingDocument
    media: tuple[Path, ...]
    warnings: list[str]
    """Effects of the edits that may be unintended."""


def read_corrected_export(path: Path) -> CorrectedExport:
    edited = _READERS[path.suffix.lower()](path)
    if not edited.rows:
        raise StreamerError(f"{path} has no acts; give a file that `export` wrote.")
    originals = {event.seq: event for event in edited.originals if isinstance(event, Act)}
    if len({(act.meeting, act.run) for act in edited.originals if isinstance(act, Act)}) > 1:
        raise StreamerError(f"{path} has rows of several meetings; keep a file for each.")
    default_start = Start(meeting=next((act.meeting for act in originals.values()), path.stem))
    start = next((event for event in edited.originals if isinstance(event, Start)), default_start)
    known_labels = [*start.labels, *(act.label for act in originals.values())]
    labels = {_normalize_label(label): label for label in known_labels}
    rows = [_validate_row(row, labels) for row in edited.rows]
    aligner = WordAligner(list(originals.values()))
    tokens = aligner.align(rows)
    acts = [
        _build_act(start, rows[index], index, tokens[index], aligner) for index in range(len(rows))
    ]
    acts = sorted(_renumber_acts(acts, tokens), key=lambda act: act.seq)

    active_speakers = dict.fromkeys(act.speaker for act in acts)
    dropped = {act.speaker for act in originals.values()} - active_speakers.keys()
    speakers = dict.fromkeys(
        [*(name for name in start.speakers if name not in dropped), *active_speakers]
    )
    mixed = tuple(name for name in start.mixed if name not in dropped)
    start = replace(start, speakers=check_speakers(list(speakers)), mixed=mixed)
    gaps = _reassign_gaps(edited.originals, rows, dropped)
    document = replace_dataclass(
        build_document(start, [*acts, *gaps]), is_finished=edited.is_finished
    )
    return CorrectedExport(
        document, edited.media, list(_iter_warnings(path, acts, tokens, known_labels))
    )


def _reassign_gaps(
    originals: Sequence[Event], rows: Sequence[Row], dropped: set[str]
) -> Iterator[Gap]:
    """Move the gaps of `dropped` speakers to their new names, as a rename may anonymize them."""
    for gap in (event for event in originals if isinstance(event, Gap)):
        if gap.speaker not in dropped:
            yield gap
            continue
        names = {r.speaker for r in rows if r.origin and r.origin.speaker == gap.speaker}
        yield from (replace(gap, speaker=name) for name in sorted(names))


def _iter_warnings(
    path: Path, acts: list[Act], tokens: list[list[Token]], labels: list[str]
) -> Iterator[str]:
    if estimated := sum(token.source is None for row in tokens for token in row):
        yield f"{path}: times are estimated for {estimated} of {sum(map(len, tokens))} words."
    if labels and (new := sorted({act.label for act in acts} - set(labels))):
        yield f"{path} has labels of its own: {', '.join(new)}."


def _normalize_label(label: str) -> str:
    """Fold case, because spreadsheets capitalize typed text."""
    return "_".join(escape_control_characters(label).casefold().split())


def _validate_row(row: Row, labels: dict[str, str]) -> Row:
    for column, value in (("speaker", row.speaker), ("label", row.label), ("text", row.text)):
        if not value.strip():
            raise StreamerError(f"{row.location} has no {column}; fill it in, or delete the act.")
    if max(len(row.speaker), len(row.label)) > MAX_NAME_LENGTH:
        raise StreamerError(
            f"{row.location} has a speaker or label of over {MAX_NAME_LENGTH} characters; "
            "shorten it."
        )
    times = [time for time in (0, row.start, row.end, MAX_SECONDS) if time is not None]
    if times != sorted(times):
        raise StreamerError(
            f"{row.location} runs from {row.start} to {row.end} s; correct its times."
        )
    label = labels.get(_normalize_label(row.label))
    if label is None and len(parts := row.label.split()) > 1 and set(parts) <= labels.keys():
        raise StreamerError(f"{row.location} has several labels ({row.label}); keep one.")
    return row._replace(label=row.label if row.label in labels.values() else label or row.label)


def _resolve_boundary(
    row: Row, index: int, tokens: list[Token], aligner: WordAligner, edge: int
) -> float | None:
    """Return the start (`edge` 0) or end (-1) of `row`, or None to derive it from the words.

    An unedited boundary is derived if words have moved across it.
    """
    given = (row.start, row.end)[edge]
    if row.origin is None or given != (row.origin.start, row.origin.end)[edge]:
        return given
    exported, source = aligner.words[row.origin.seq], tokens[edge].source
    outer = tokens[-_MIN_MERGED_WORDS:] if edge else tokens[:_MIN_MERGED_WORDS]
    has_moved_out = exported and exported[edge].row not in (index, None)
    has_moved_in = source and source.act.seq != row.origin.seq
    has_grown = len(tokens) >= len(exported) + _MIN_MERGED_WORDS and not any(
        t.source for t in outer
    )
    is_crossed = has_moved_out or has_moved_in or has_grown
    return None if is_crossed and any(token.source for token in tokens) else given


def _build_act(
    meeting: Start, row: Row, index: int, tokens: list[Token], aligner: WordAligner
) -> Act:
    """Build the act of `row`, with the `seq` and `replies_to` of its main source act."""
    sources = Counter(token.source.act.seq for token in tokens if token.source)
    origin = aligner.words[sources.most_common(1)[0][0]][0].act if sources else row.origin
    start, end = (_resolve_boundary(row, index, tokens, aligner, edge) for edge in (0, -1))
    if start is None and end is None and not sources:
        raise StreamerError(f"{row.location} has new words and no times; give its start and end.")
    texts = [token.text for token in tokens]
    if origin and (start, end, texts) == (origin.start, origin.end, [w.word for w in origin.words]):
        act = origin
    else:
        words = assign_word_times(tokens, start, end)
        start = words[0].start if start is None else start
        end = max(word.end for word in words) if end is None else end
        # Models see only words, so a moved boundary also moves the outermost word.
        if not origin or start != origin.start:
            words[0] = replace(words[0], start=start)
        if not origin or end != origin.end:
            words[-1] = replace(words[-1], end=end)
        act = Act(
            meeting=meeting.meeting,
            run=meeting.run,
            seq=0,
            speaker=row.speaker,
            label=row.label,
            confidence=1.0,
            start=start,
            end=end,
            committed_at=max(end, origin.committed_at if origin else 0),
            text=" ".join(texts),
            words=tuple(words),
        )
        if origin:
            inherited_fields = (
                "seq",
                "label",
                "confidence",
                "recogniser",
                "importance",
                "replies_to",
            )
            act = replace(act, **{name: getattr(origin, name) for name in inherited_fields})
    confidence = act.confidence if row.label == act.label else 1.0
    return replace(act, speaker=row.speaker, label=row.label, confidence=confidence)


def _renumber_acts(acts: Sequence[Act], tokens: Sequence[list[Token]]) -> Iterator[Act]:
    """Renumber `seq` if acts were added, and remap `replies_to`."""
    ranks, previous = {}, 0
    for index in sorted(range(len(acts)), key=lambda index: acts[index].start):
        ranks[index] = previous = acts[index].seq or previous
    order = sorted(ranks, key=ranks.__getitem__)
    needs_numbers = len({act.seq for act in acts} - {0}) < len(acts)
    seqs = {index: n if needs_numbers else ranks[index] for n, index in enumerate(order, 1)}
    new_seqs = {t.source.act.seq: seqs[index] for index in order for t in tokens[index] if t.source}
    new_seqs |= {acts[index].seq: seqs[index] for index in order}
    for index, act in enumerate(acts):
        target = new_seqs.get(act.replies_to) if act.replies_to else None
        is_earlier = target is not None and target < seqs[index]
        yield replace(act, seq=seqs[index], replies_to=target if is_earlier else None)
