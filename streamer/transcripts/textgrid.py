"""Reader for Praat's TextGrid, in its long or short text form.

Both forms are the same sequence of strings and numbers, which is tokenized here as Praat does.
pympi reads the time `5e-05` as 5, and praatio accepts a truncated file without an error.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamer.core.errors import StreamerError, check_name
from streamer.transcripts.rows import Row, assign_speakers, create_row, parse_seconds, sort_by_start
from streamer.utils.files import read_whole_text

_TOKEN = re.compile(r'("(?:[^"]++|"")*+")|!.*|([-+.]?\d[^\s"]*)|[^\s"]+')
_ROLE_NAMES = {
    "words": "words?|ort(?:-mau)?|tokens(?:align)?",
    "segments": "utt(?:erance)?s?|phrases?|sentences?|transcript(?:ion)?s?|text|ipus?|orthography",
    "speakers": "speakers?|spk",
    "annotation": "phon(?:e|eme|etic|align)?s?|syll(?:able)?s?|tones?|mau|kan(?:-mau)?|pos"
    "|notes?|comments?|gloss|translation|events?|noises?",
}
_ROLE_PATTERNS = {
    role: re.compile(
        rf"(?:{names})|(?P<prefix>.+?)[ _:/-]+(?:{names})|(?:{names})(?: ?[@_:-] ?)(?P<suffix>.+)",
        re.IGNORECASE,
    )
    for role, names in _ROLE_NAMES.items()
}
_SILENCE_LABELS = ("", "sp", "sil", "spn", "<p:>", "#", "_")
_XML_TAG = re.compile(r"<(\w+)>([^<>]*)</\1>|<\w+/>")


class _Tier(NamedTuple):
    name: str
    role: str
    speaker: str | None
    rows: list[Row]


def read_textgrid(path: Path, warnings: list[str]) -> Iterator[Row]:
    with path.open("rb") as file:
        header = file.read(12)
    if header == b"ooBinaryFile":
        raise StreamerError(f"{path} is a binary TextGrid; save it as a text file in Praat.")
    # Praat writes UTF-16 whenever a label is not ASCII.
    is_utf16 = header.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE))
    try:
        tiers = _parse_tiers(read_whole_text(path, "utf-16" if is_utf16 else "utf-8-sig"))
    except ValueError as error:
        raise StreamerError(
            f"{path} is not a valid TextGrid ({str(error)[:200]}); save it again in Praat."
        ) from error
    speech_tiers = _select_speech_tiers(tiers)
    if skipped := [t.name for t in tiers if t not in speech_tiers and t.role != "speakers"]:
        if not speech_tiers:
            raise StreamerError(
                f"{path} has no tier of words or utterances, only {', '.join(skipped[:6])}; "
                "name a tier `words`, or after its speaker."
            )
        warnings.append(f"Skipped these tiers of {path}: {', '.join(skipped)}.")
    speaker_rows = (row for tier in tiers if tier.role == "speakers" for row in tier.rows)
    turns = sort_by_start(row._replace(speaker=row.text) for row in speaker_rows)
    name_counts = Counter(tier.speaker for tier in speech_tiers)
    for number, tier in enumerate(speech_tiers, 1):
        speaker = tier.speaker or (f"tier {number}" if name_counts[None] > 1 else None)
        yield from assign_speakers((row._replace(speaker=speaker) for row in tier.rows), turns)


def _select_speech_tiers(tiers: list[_Tier]) -> list[_Tier]:
    """Prefer each speaker's word tier, because the other tiers repeat or annotate its words."""
    word_tiers = [tier for tier in tiers if tier.role == "words"]
    aligned_speakers = {tier.speaker for tier in word_tiers}
    if None in aligned_speakers:
        return word_tiers
    if word_tiers:
        aligned_speakers.add(None)
    return word_tiers + [
        tier for tier in tiers if tier.role == "segments" and tier.speaker not in aligned_speakers
    ]


def _parse_tiers(text: str) -> list[_Tier]:
    """Return the interval tiers that have labels."""
    tokens = (match[0] for match in _TOKEN.finditer(text) if match.lastindex)

    def read_token(is_string: bool) -> str:
        if not (token := next(tokens, "")):
            raise ValueError("it is truncated")
        if token.startswith('"') != is_string:
            raise ValueError(f"expected a {'string' if is_string else 'number'} at {token[:40]}")
        return token

    def read_string() -> str:
        return read_token(is_string=True)[1:-1].replace('""', '"').strip()

    def read_number() -> float:
        return float(read_token(is_string=False))

    def read_count() -> int:
        """Skip the time range that precedes every count."""
        read_number(), read_number()
        return int(read_token(is_string=False))

    if not read_string().startswith("ooTextFile") or read_string() != "TextGrid":
        raise ValueError('its header lacks `Object class = "TextGrid"`')
    tiers = []
    for _ in range(read_count()):
        is_interval_tier, name, rows = read_string() == "IntervalTier", read_string(), []
        for _ in range(read_count()):
            times = [parse_seconds(read_number()) for _ in range(2 if is_interval_tier else 1)]
            label = _XML_TAG.sub(r"\2", read_string())
            if is_interval_tier and label not in _SILENCE_LABELS:
                rows.append(create_row(label, times[0], times[1]))
        if rows:
            tiers.append(_Tier(name, *_classify_tier(name and check_name(name, "tier")), rows))
    if next(tokens, None):
        raise ValueError("it has more tiers or intervals than it declares")
    return tiers


def _classify_tier(name: str) -> tuple[str, str | None]:
    """Return the role and the speaker in a name such as `words`, `Ana - phones` or `Ana`."""
    for role, pattern in _ROLE_PATTERNS.items():
        if match := pattern.fullmatch(name):
            speaker = match["prefix"] or match["suffix"]
            if not (role == "speakers" and speaker):  # `speaker_1` is a speaker's name.
                return role, speaker
    return "segments", name or None
