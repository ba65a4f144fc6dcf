"""Extracts speakers and text from subtitle cues, as Teams, Zoom, YouTube and Whisper write them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from streamer.core.errors import MAX_NAME_LENGTH
from streamer.transcripts.non_speech import has_sound_word
from streamer.transcripts.rows import Row
from streamer.transcripts.subtitle_cues import (
    Cue,
    get_voice_tag,
    parse_timestamp,
    read_cues,
    strip_markup,
)

_MAX_TRANSITION_CUE_S = 0.05
"""YouTube shows a completed line alone for 10 ms before it scrolls up."""
_VOICE_TAG = re.compile(r"(?=<v[ .\t])", re.IGNORECASE)
_INLINE_TIMESTAMP = re.compile(
    r"<(\d[\d:.]+)>(?:(?<=\s<\d\d:\d\d:\d\d\.\d\d\d>)|(?=(?:<c[^<>]*>)?\s))"
)
_SPEAKER_CHANGE_MARKER = re.compile(r"^(>>+\s*|[-\u2013\u2014](?![-\d])\s*)")
_BEFORE_CHEVRONS = re.compile(r"(?<=[\s.?!])(?=>>)")
_BEFORE_DASH = re.compile(r"(?<=[.?!] )(?=[-\u2013\u2014] ?[A-Z])")
_LABEL = re.compile(
    rf"\[([^\[\]]{{1,{MAX_NAME_LENGTH}}})\]:|[(\[](speaker[ _]?\w+)[)\]]"
    r"|(?:[(\[][^()\[\]]{1,20}[)\]]\s*)?"
    rf"([^:?!\[(][^:?!]{{0,{MAX_NAME_LENGTH - 1}}}?)\s?:(?!\S)",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"[(\[]([^()\[\]]{1,60})[)\]](?!:)")
_MAX_NAME_WORDS = 8
"""A longer label must be capitalized like a name with a job title."""
_HEADING = re.compile(
    r"(?:^|\s)(?:action|agenda|announcement|answer|blocker|conclusion|deadline|decision|example"
    r"|fyi|goal|idea|important|issue|item|note|objective|option|outcome|plan|point|priority|problem"
    r"|proposal|question|recap|reminder|result|risk|solution|status|step|summary|takeaway|task|tip"
    r"|to.?do|follow.?up|topic|update|warning)s?(?: #?\d+| one| two| three| [a-c])?$"
    r"|^action items? for ",
    re.IGNORECASE,
)
_NAME_WITH_TITLE = re.compile(r"(?:[^\W\d_a-z][^\s,]* ){1,4}[^\W\d_a-z][^\s,]*(?:,| [|(/@\u2013-])")
_BEFORE_TITLE = re.compile(r",| [|(/@\u2013-]")
_SENTENCE_WORD = re.compile(
    r"(?<!\S)(?:[Ww]e|[Yy]ou|[Tt]his|[Tt]hat|[Hh]ere|It|it|is|are|was|were|have|has|said|says)\b"
)
_NAME_PARTICLE = re.compile(r"a[lt]|and|bin|d[aeiou]s?|de[lnr]|el|for|l[ae]|of|the|v[ao]n|y")


def read_subtitles(path: Path, warnings: list[str] | None = None) -> Iterator[Row]:
    """Yield the rows of `path`, and append to `warnings` a message for unreadable timestamps."""
    # Detecting the file's conventions needs several passes, and `path` may be a pipe.
    with TemporaryFile() as spool:

        def reread_cues() -> Iterator[Cue]:
            spool.seek(0)
            return map(msgspec.json.Decoder(Cue).decode, spool)

        cues = _merge_highlighted_cues(read_cues(path, warnings))
        spool.writelines(msgspec.json.encode(cue) + b"\n" for cue in cues)
        repeats = Counter(_count_repeated_lines(*pair) > 0 for pair in pairwise(reread_cues()))
        deduplicate = _remove_repeated_lines if 2 * repeats[True] >= repeats[False] else iter
        labels, speaker = _SpeakerLabels(deduplicate(reread_cues())), None
        for cue in deduplicate(reread_cues()):
            for row in _split_cue(cue, labels, speaker if labels.are_persistent else None):
                speaker = row.speaker
                yield row


def _merge_highlighted_cues(cues: Iterable[Cue]) -> Iterator[Cue]:
    """Undo Whisper's `--highlight_words`, which repeats a cue with each word underlined in turn."""
    pending, previous_text = None, ""
    for cue in cues:
        text = " ".join(cue.lines)
        is_highlight = text != previous_text and "<u>" in text + previous_text
        if pending and is_highlight and strip_markup(text) == strip_markup(previous_text):
            pending = pending._replace(end=cue.end)
        else:
            yield from [pending] if pending else ()
            pending = cue
        previous_text = text
    yield from [pending] if pending else ()


def _count_repeated_lines(previous: Cue, cue: Cue) -> int:
    """Count the lines that a rolling caption repeats.

    Only a transition cue can be repeated entirely, because a lone "Yeah." may be spoken twice.
    """
    duration_s = 0 if cue.start is None or cue.end is None else cue.end - cue.start
    max_count = len(cue.lines) - (not 0 < duration_s < _MAX_TRANSITION_CUE_S)
    for count in range(min(len(previous.lines), max_count, 4), 0, -1):
        if [*map(strip_markup, previous.lines[-count:])] == [*map(strip_markup, cue.lines[:count])]:
            return count
    return 0


def _remove_repeated_lines(cues: Iterable[Cue]) -> Iterator[Cue]:
    for previous, cue in pairwise(chain([Cue(None, None, [])], cues)):
        yield cue._replace(lines=cue.lines[_count_repeated_lines(previous, cue) :])


def _split_label(text: str) -> tuple[str | None, str]:
    text = _SPEAKER_CHANGE_MARKER.sub("", text)
    if match := _LABEL.match(text):
        label = match[match.lastindex or 0].strip()
        if len(label.split()) <= _MAX_NAME_WORDS or _is_full_name(label):
            return label, text[match.end() :].lstrip()
    return None, text


def _is_capitalized(label: str) -> bool:
    return len(words := label.split()) <= 3 and not any(word[0].islower() for word in words)


def _is_full_name(label: str) -> bool:
    """Detect "Ana de la Cruz" or "Ana Silva, head of sales", of any length."""
    words = [word for word in label.split() if not _NAME_PARTICLE.fullmatch(word)]
    lowercase_count = sum(word[0].islower() for word in words)
    if _NAME_WITH_TITLE.match(label):
        return lowercase_count <= max(4, len(words) / 2) and not _SENTENCE_WORD.search(label)
    return len(words) > 1 and not lowercase_count and not label.isupper()


def _is_likely_name(label: str) -> bool:
    return _is_full_name(label) or _is_capitalized(label)


def _is_heading(label: str) -> bool:
    subject = _BEFORE_TITLE.split(label)[0] if _NAME_WITH_TITLE.match(label) else label
    return bool(_HEADING.search(subject))


def _is_prose(label: str) -> bool:
    if len(words := label.split()) < 3 or _is_full_name(label):
        return False
    return (words[-1].isalpha() and words[-1].islower()) or bool(_SENTENCE_WORD.search(label))


def _split_turns(text: str) -> list[str]:
    """Split a line before each speaker change marker."""
    parts = _BEFORE_DASH.split(text) if text.startswith(("-", "\u2013", "\u2014")) else [text]
    return [turn for part in parts for turn in _BEFORE_CHEVRONS.split(part)]


def _split_bracketed(text: str) -> tuple[str | None, str]:
    """Find "[Ana Silva]", but not "[THUNDER]" or "[Music]"."""
    match = _BRACKETED.match(text := _SPEAKER_CHANGE_MARKER.sub("", text))
    name = match[1].strip() if match else ""
    if match and _is_capitalized(name) and name.upper() != name and not has_sound_word(name):
        return name, text[match.end() :]
    return None, text


class _SpeakerLabels:
    """Classifies the labels before a colon as names ("Ana: Yes") or speech ("Note: this")."""

    def __init__(self, cues: Iterable[Cue]) -> None:
        counts, after_marker, before_capital = Counter[str](), set[str](), set[str]()
        cue_count = repeat_count = bracketed_count = 0
        previous_label, has_voice_tags, starts_with_label = None, False, False
        for cue_count, cue in enumerate((cue for cue in cues if cue.lines), 1):
            has_voice_tags = has_voice_tags or bool(_VOICE_TAG.search(cue.lines[0]))
            turns = [turn for line in cue.lines for turn in _split_turns(strip_markup(line))]
            after_marker.update(_split_label(t)[0] or "" for t in turns if t.startswith(">>"))
            label, text = _split_label(turns[0])
            if label:
                counts[label] += 1
                repeat_count, previous_label = repeat_count + (label == previous_label), label
                starts_with_label |= cue_count == 1 and not _is_heading(label)
                if not text[:1].islower():
                    before_capital.add(label)
            elif turns[0].lstrip("->").lstrip().startswith(("[", "(")):
                bracketed_count += all(_split_bracketed(" ".join(map(strip_markup, cue.lines))))
        self._are_bracketed = not has_voice_tags and bracketed_count > max(1, cue_count / 3)
        # Zoom labels every cue, and a participant may be called "Galaxy Note".
        is_fully_labeled = counts.total() == cue_count and not all(map(_is_heading, counts))
        for label, count in list(counts.items()):
            is_recurring = count > 2 and (is_fully_labeled or not _is_heading(label))
            if not is_recurring and (_is_heading(label) or _is_prose(label)):
                del counts[label]
        labeled_count, candidates = counts.total(), set(filter(_is_likely_name, counts))
        # Unlike headings, names precede a capital letter and are used from the first cue on.
        confident_count = sum(
            name.isupper()
            or (counts[name] > 1 and (starts_with_label or name in before_capital))
            or (" " in name and starts_with_label and name in before_capital)
            for name in candidates
        )
        self._are_regular = 2 * labeled_count > cue_count and (
            labeled_count > 1 or bool(candidates)
        )
        names = set(counts) if self._are_regular else candidates if confident_count > 1 else set()
        names |= {n for n in after_marker if n and _is_likely_name(n) and not _is_heading(n)}
        self._names = set() if has_voice_tags else names
        are_sparse = cue_count - labeled_count > max(1, repeat_count, labeled_count / 2)
        self.are_persistent = self._are_bracketed or bool(
            self._names and (are_sparse or self._names & after_marker)
        )
        """Labels mark only speaker changes, so an unlabeled cue has the previous speaker."""

    def split_speaker(self, text: str, has_marker: bool) -> tuple[str | None, str]:
        if self._are_bracketed and (result := _split_bracketed(text))[0]:
            return result
        label, remainder = _split_label(text)
        # A speaker who never starts a cue is not in `_names`.
        is_expected = has_marker or (self._are_regular and not remainder[:1].islower())
        is_likely = label and is_expected and _is_likely_name(label) and not _is_heading(label)
        if label in self._names or (self._names and is_likely):
            return label, remainder
        return None, _SPEAKER_CHANGE_MARKER.sub("", text)


def _split_cue(cue: Cue, labels: _SpeakerLabels, speaker: str | None) -> list[Row]:
    """Return a row per line, speaker turn and inline timestamp. `speaker` is the default."""
    rows, tagged_speaker = list[Row](), None
    for span in (span for line in cue.lines for span in _VOICE_TAG.split(line) if span):
        tagged_speaker = get_voice_tag(span) or tagged_speaker
        markup, *timed_parts = _INLINE_TIMESTAMP.split(span)
        for turn in _split_turns(strip_markup(markup)):
            has_marker = bool(_SPEAKER_CHANGE_MARKER.match(turn))
            label, text = labels.split_speaker(turn, has_marker)
            # A cue's first dash may belong to the previous speaker.
            is_change = turn.startswith(">>") or (has_marker and bool(rows))
            speaker = label or tagged_speaker or (None if is_change else speaker)
            if is_change or (has_marker and text[:1].isupper()):
                text = f">> {text}"
            start = None if rows else cue.start
            rows.append(Row(text, start, None, speaker, is_phrase=True, sort_time=cue.start))
        for time_s, markup in zip(
            map(parse_timestamp, timed_parts[::2]), timed_parts[1::2], strict=True
        ):
            rows[-1] = rows[-1]._replace(end=time_s)
            rows.append(rows[-1]._replace(text=strip_markup(markup), start=time_s, end=None))
    return rows and [*rows[:-1], rows[-1]._replace(end=cue.end)]
