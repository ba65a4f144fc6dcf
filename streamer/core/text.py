"""Word normalization, default channel names, and escaping of user-supplied text."""

import re
from enum import IntEnum
from functools import lru_cache
from urllib.parse import quote

FILLERS = frozenset({"uh", "um", "eh", "ah", "mm", "hmm", "huh", "mmhmm", "uhhuh", "mmmm"})

_NON_WORD_CHARACTERS = re.compile(r"[^\w']|_")
_ABBREVIATION = re.compile(r"\W*((\w\.){2,}|(mr|mrs|ms|dr|prof|st|vs)\.)", re.IGNORECASE)
_CLOSING_PUNCTUATION = "\"')]\u2019\u201d"
_SPELLING_VARIANTS = {
    "ok": "okay",
    "kay": "okay",
    "mkay": "okay",
    "mhm": "mmhmm",
    "mmhm": "mmhmm",
    "mhmm": "mmhmm",
    "umhum": "mmhmm",
    "mmm": "mm",
    "hm": "hmm",
    "er": "uh",
    "erm": "um",
    "uhm": "um",
    "umm": "um",
    "cuz": "cause",
    "yup": "yep",
}


@lru_cache(maxsize=1 << 14)
def normalize_word(word: str) -> str:
    """Return the model token for `word`: `T_V_` is `tv`, and `O.K.,` is `okay`.

    Corpora, transcripts and recognizers share these tokens. Events keep the original spelling.
    """
    token = _NON_WORD_CHARACTERS.sub("", word.lower().replace("\u2019", "'")).strip("'")
    return _SPELLING_VARIANTS.get(token, token)


class Punctuation(IntEnum):
    """Punctuation after a word."""

    NONE = 0
    COMMA = 1
    PERIOD = 2
    QUESTION = 3


@lru_cache(maxsize=1 << 14)
def get_trailing_punctuation(word: str) -> Punctuation:
    word = word.rstrip(_CLOSING_PUNCTUATION)
    if word.endswith(("?", "?!")):
        return Punctuation.QUESTION
    if word.endswith((",", ";", ":", "...", "\u2026")):
        return Punctuation.COMMA
    ends_sentence = word.endswith((".", "!")) and not _ABBREVIATION.fullmatch(word)
    return Punctuation.PERIOD if ends_sentence else Punctuation.NONE


def is_word_fragment(word: str) -> bool:
    return word.rstrip(".,?").endswith("-")


ROOM_CHANNEL = "room"
"""The channel name of a microphone that all speakers share."""
CALL_CHANNEL = "call"
"""The channel name of the computer's audio output: the far end of a call."""
ME_CHANNEL = "me"
"""The channel name of the default microphone in a call."""

_CONTROL_CHARACTERS = "\x00-\x1f\x7f-\x9f"
_SEPARATOR_AND_BIDI_CHARACTERS = "\u2028-\u202e\u2066-\u2069"
_UNPRINTABLE = re.compile(
    f"[{_CONTROL_CHARACTERS}{_SEPARATOR_AND_BIDI_CHARACTERS}\ud800-\udfff\ufffe\uffff]"
)
_MAX_FILE_NAME_BYTES = 200


def format_speaker_id(channel: str, number: int) -> str:
    return f"{channel}-{number}"


def escape_control_characters(text: str) -> str:
    """Backslash-escape the characters that a terminal interprets or that are invalid in XML."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _percent_encode(name: str, reserved: str) -> str:
    return "".join(
        quote(character, safe="")
        if character in reserved or not character.isprintable()
        else character
        for character in name
    )


def encode_topic_level(name: str) -> str:
    return _percent_encode(name, "/+#%")


def encode_file_name(name: str) -> str:
    encoded = re.sub(r"^\.", "%2E", _percent_encode(name, '/\\:*?"<>|%'))
    return encoded.encode()[:_MAX_FILE_NAME_BYTES].decode(errors="ignore")
