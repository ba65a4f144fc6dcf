"""The user-facing exception, the input limits, and the checks that enforce them."""

from collections import Counter
from collections.abc import Sequence


class StreamerError(Exception):
    """An error that the user can fix. The message is one sentence: cause, then remedy."""


MAX_SPEAKERS = 64
MAX_CLUSTERS = 24
MAX_LOGGED_SPEAKERS = 1000
MAX_NAME_LENGTH = 200
MAX_WORD_LENGTH = 200
MAX_INPUT_WORD_LENGTH = 10_000
"""A transcript's word is split at `MAX_WORD_LENGTH` up to this length, and rejected above it."""
MAX_SEGMENT_LENGTH = 1 << 20
MAX_SEGMENT_JSON_TOKENS = 500_000
MAX_JSON_STRING_LENGTH = 8 << 20
MAX_DOCX_BYTES = 64 << 20
MAX_ACT_WORDS = 500
MAX_LABELS = 100
MAX_LINE_BYTES = 1 << 20
MAX_WHOLE_FILE_BYTES = 256 << 20
SAMPLE_RATES = range(8_000, 384_001)


def check_name(name: str, kind: str) -> str:
    """Return `name` if it is valid. `kind`, such as "speaker", is for the error message."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise StreamerError(
            f"The {kind} name {name[:30]!r} has {len(name)} characters; use 1 to {MAX_NAME_LENGTH}."
        )
    if any("\ud800" <= character <= "\udfff" for character in name):
        raise StreamerError(f"The {kind} name {name!a} is not valid Unicode; rename it.")
    return name


def check_segment_text(text: str, source: str) -> str:
    if len(text) > MAX_SEGMENT_LENGTH:
        raise StreamerError(
            f"{source} has a segment of over {MAX_SEGMENT_LENGTH} characters, the limit; split it."
        )
    if len(text) > MAX_INPUT_WORD_LENGTH:
        word = max(text.split(), key=len, default="")
        if len(word) > MAX_INPUT_WORD_LENGTH:
            raise StreamerError(
                f"{source} has a word of over {MAX_INPUT_WORD_LENGTH} characters, the limit: "
                f"{word[:30]!r}; check that it is the right file."
            )
    return text


def check_speakers(names: Sequence[str]) -> tuple[str, ...]:
    if len(names) > MAX_SPEAKERS:
        raise StreamerError(f"There are over {MAX_SPEAKERS} speakers, the limit; give fewer.")
    for name, count in Counter(names).items():
        check_name(name, "speaker")
        if count > 1:
            raise StreamerError(f"{count} speakers are named {name!r}; use unique names.")
    return tuple(names)


def check_sample_rate(sample_rate: int, source: str) -> int:
    if sample_rate not in SAMPLE_RATES:
        raise StreamerError(
            f"{source} is sampled at {sample_rate} Hz; resample it to 8 to 384 kHz."
        )
    return sample_rate
