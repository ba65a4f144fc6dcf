"""Removes non-speech annotations: `[door slams]`, `(upbeat music)`, `<unk>`."""

import re
from collections.abc import Iterable, Iterator

from streamer.transcripts.rows import Row

_ROW_SEPARATOR = "\x1f"
_MAX_ANNOTATION_ROWS = 200
_MIN_PAUSE_S, _MAX_ANNOTATION_PAUSE_S = 0.5, 10.0
_MUSIC_SYMBOLS = "\u2669-\u266c\U0001f3b5\U0001f3b6"
_NOISE_TOKEN = re.compile(
    r"[<\[{](unk|eps|sil|spn|/?s|\w*noise|laugh\w*|breath|cough|music|vocalsound|disfmarker|gap"
    r"|sic|ph|phonetic|blank_audio|speaker_\w+|_\w+|[\W_]+)[>\]}]|(?-i:\{[A-Z_]+\})|\+\+.*|!sil",
    re.IGNORECASE,
)
_ENCLOSED = re.compile(
    r"\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)|<[^<>\s][^<>]*>"
    rf"|([*{_MUSIC_SYMBOLS}])\s*(?:[^\s*\[({_MUSIC_SYMBOLS}]+\s*){{1,4}}+\1"
)
_UNCLOSED = re.compile(
    rf"(\[[^\[\]]*|\{{[^{{}}]*|\([^()]*|(?<!\S)[<*{_MUSIC_SYMBOLS}][^>*]{{0,30}})$",
)
_INFLECTION = r"(?:e|e?s|ed|ings?|ter|se)?"
_ANNOTATION_WORD = re.compile(
    r"\b(?:inaudibl[ey]|indistinct(?:ly)?|indiscernible|unintelligible|cross.?talk|applause"
    r"|laughter|(?:laugh|chuckl|giggl|cough|sneez|sigh|gasp|groan|grunt|yawn|inhal|exhal|mumbl"
    r"|murmur|scoff|sobb?|stammer|chatter)(?:e?s|ing)|(?:noise|sounds?) of|music play\w+"
    r"|clear(?:s|ing) (?:\w+ )?throat|vibrates|no audio|audio (?:cuts|drops) out)\b",
    re.IGNORECASE,
)
"""Identifies an annotation regardless of its other words."""
_SOUND_WORD = re.compile(
    r"\b(laugh|chuckl|giggl|music|applau|applaud|clapp?|cheer|cough|sneez|sniff|sniffl|sigh|gasp"
    r"|groan|grunt|yawn|breath|inhal|exhal|throat|mumbl|murmur|mutter|whisper|chatter|overlapp?"
    r"|silence|silent|paus|noise|static|beep|bleep|buzz|ring|ringtone|chim|knock|slamm?|bang|click"
    r"|typing|rustl|bark|footstep|door|doorbell|foreign|shuffl|creak|squeak|rumbl|thud|thump|siren"
    r"|vibrat|scream|shout|yell|whistl|humm?|sobb?|crying|cries|scoff|snort|stammer|stutter|tapp?"
    r"|thunder|bell|ding|singing|sings|speaking|speaks|talking|screech|revving|honk|chirp"
    r"|clatter|crackl|whirr?|whoosh|blowing|roar|hiss|echoing|smack|snor|gulp|moan|pant|meow|growl|jingl"
    r"|clink|splash|gunshot|explosion|interruption|unclear|garbled|muffled|distortion|gavel)"
    rf"{_INFLECTION}\b",
    re.IGNORECASE,
)
_SOUND_QUALIFIER = re.compile(
    r"(?:a|an|and|in|of|on|over|no|all|both|everyone|audience|crowd|group|people|man|men|woman"
    r"|women|child|children|baby|dog|cat|bird|car|engine|tire|horn|wind|rain|water|phone|telephone"
    r"|cell|cellphone|computer|keyboard|mouse|paper|chair|table|alarm|clock|notification|mic"
    r"|microphone|lip|nose|hand|background|distance|distant|ambient|vocali[sz]ed|non|speech|multiple"
    r"|simultaneous|loud|soft|quiet|gentle|gently|light|heavy|heavily|deep|long|short|brief|faint"
    r"|nervous|awkward|sharp|slow|upbeat|dramatic|tense|calm|sad|happy|cheerful|bright|somber"
    r"|ominous|suspenseful|instrumental|theme|intro|outro|piano|guitar|jazz|rock|pop|electronic"
    r"|classical|play|continu|stopp?|end|fad|open|clos|shut|clear|cut|out|breaking|up|language"
    r"|spanish|french|german|italian|portuguese|russian|chinese|mandarin|japanese|korean|arabic"
    rf"|hindi|english|audio|sound|voice|song)(?:ly|{_INFLECTION})",
    re.IGNORECASE,
)
"""The words allowed in an annotation whose sound word is ambiguous, such as "ring" or "door"."""
_FUNCTION_WORD = re.compile(r"\b(?:the|a|an|at|to|by|for|on|in|or)\b|[.?!]\]", re.IGNORECASE)
_SURNAME = re.compile(r"(?<=\w )(?:Bell|Ding|Pant)$")
_TIMESTAMP = re.compile(r"\d+(?::\d\d)+(?:\.\d+)?")
_MAX_LABEL_WORDS = 3
_SPEECH_WORD = re.compile(
    r"\b(i|we|you|it|my|our|your|that|this|is|was|not|yes|no|yeah|okay|uh|um)\b|\d|%|-\)",
    re.IGNORECASE,
)
_MUSIC_SYMBOL = re.compile(f"[{_MUSIC_SYMBOLS}]\ufe0f?")


def remove_non_speech(rows: Iterable[Row]) -> Iterator[Row]:
    """Remove the annotations from one speaker's rows. An annotation may span several rows."""
    pending, text, is_after_boundary, previous = list[Row](), "", True, None
    for row in rows:
        pause_s = (row.start or 0) - (previous.end or 0) if previous else 0
        if pending and (len(pending) == _MAX_ANNOTATION_ROWS or pause_s > _MAX_ANNOTATION_PAUSE_S):
            yield from _strip_annotations(pending, text, is_after_boundary)
            pending = []
        if not pending:
            text = ""
            is_after_boundary = (
                not previous or pause_s > _MIN_PAUSE_S or _ends_sentence(previous.text)
            )
        previous = row
        if not _NOISE_TOKEN.fullmatch(row.text) or row.is_phrase:
            pending.append(row)
            text += row.text.replace(_ROW_SEPARATOR, " ") + _ROW_SEPARATOR
            if not _UNCLOSED.search(text):
                yield from _strip_annotations(pending, text, is_after_boundary)
                pending = []
    yield from _strip_annotations(pending, text, is_after_boundary) if pending else ()


def has_sound_word(text: str) -> bool:
    return bool(_SOUND_WORD.search(_SURNAME.sub("", text)) or _ANNOTATION_WORD.search(text))


def _is_sound_description(enclosed: str) -> bool:
    text = _TIMESTAMP.sub("", enclosed.replace(_ROW_SEPARATOR, " "))
    if _NOISE_TOKEN.fullmatch(text) or (
        _ANNOTATION_WORD.search(text) and not _SPEECH_WORD.search(text)
    ):
        return True
    words = re.findall(r"[^\W_]+", text)
    if not words:
        return text[0] == "["
    # A label ending in a sound word: "(funky music)", "[printer whirs]", not "(two clicks)".
    suffixes = ("music", "noise", "noises", "ing", *(("s",) if text[0] == "[" else ()))
    if (
        _is_label(text)
        and _SOUND_WORD.fullmatch(words[-1])
        and words[-1].lower().endswith(suffixes)
    ):
        return True
    return any(map(_SOUND_WORD.fullmatch, words)) and all(
        _SOUND_WORD.fullmatch(word) or _SOUND_QUALIFIER.fullmatch(word) for word in words
    )


def _is_label(enclosed: str) -> bool:
    is_sentence = _SPEECH_WORD.search(enclosed) or _FUNCTION_WORD.search(enclosed)
    return len(enclosed.split()) <= _MAX_LABEL_WORDS and not is_sentence


def _ends_sentence(text: str) -> bool:
    return not re.search(r"[\w,;]['\"\u2019\u201d]?$", text.rstrip()[-2:])


def _strip_annotations(rows: list[Row], text: str, is_after_boundary: bool) -> Iterator[Row]:
    def replace_annotation(match: re.Match[str]) -> str:
        enclosed, following = match[0], text[match.end() : match.end() + 20].lstrip()
        preceding = text[max(match.start() - 20, 0) : match.start()]
        starts_phrase = rows[0].is_phrase and is_after_boundary and not preceding.strip("> ")
        is_caption_label = starts_phrase and enclosed[0] == "[" and _is_label(enclosed)
        is_annotation = (is_caption_label and not following[:1].islower()) or (
            _is_sound_description(enclosed) and (enclosed[1:-1] or not preceding[-1:].isalnum())
        )
        separator = " " if text[match.end()].isalnum() else ""
        return (
            separator + _ROW_SEPARATOR * enclosed.count(_ROW_SEPARATOR)
            if is_annotation
            else enclosed
        )

    texts = _MUSIC_SYMBOL.sub(" ", _ENCLOSED.sub(replace_annotation, text)).split(_ROW_SEPARATOR)
    for row, stripped in zip(rows, texts, strict=False):
        yield row if stripped == row.text else row._replace(text=stripped.strip())
