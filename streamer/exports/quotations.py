"""Builds readable quotations: removes disfluencies, and joins the clauses of a sentence."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from streamer.core.events import Act
from streamer.core.labels import has_content, is_backchannel, is_question
from streamer.core.text import (
    Punctuation,
    get_trailing_punctuation,
    is_word_fragment,
    normalize_word,
)
from streamer.decoder.annotator_features import NUMBER_TOKEN, tokenize_words
from streamer.utils.formatting import format_sentence

_HESITATION = re.compile(r"([Uu]h|[Uu]h?m+|[Ee]rm|(?P<ambiguous>[Ee][rh]|[Mm]m+))[,.?!\u2026]*")
"""Matched as written, since "ER", "U.M." and "M&M" are words. In lower case, the `ambiguous`
ones are also units and acronyms."""
_INTERJECTION_ENDS = frozenset("oh huh hum hmm".split())
_SUBJECTS = frozenset(
    "i we they he she i'll i'm i've i'd we'll we're we've we'd they'll they're they've he's she's "
    "you'll you're you've it's it'll that's there's let's".split()
)
_NEVER_DOUBLED = _SUBJECTS | frozenset("the an and but if my our your their".split())
"""Unlike "that that", "had had" or "log in in May", one of these twice in a row is a restart."""
_RESTART_STARTS = _NEVER_DOUBLED | frozenset("it you this that there".split())
_RESTART_WORDS = _RESTART_STARTS | frozenset(
    "a am is are was were have has had can could will would shall should might must don't "
    "need want going to of for with just".split()
)
_CLAUSE_STARTS = (_RESTART_STARTS - {"that", "and"}) | frozenset(
    "what where when who why how which maybe".split()
)
_CONTINUATION_WORDS = frozenset(
    "and or which because cause that to with for of than although".split()
)
_DANGLING_WORDS = frozenset("and or but because the a an to of for with is are if which".split())
_MAX_RESTART_WORDS = 4
_MAX_PAUSE_S = 1.5
_MIN_WORDS, _MAX_WORDS = 5, 40


def remove_disfluencies(text: str) -> str:
    """Remove hesitations and restarts, but no word that may be intended."""
    words = text.split()
    if all(map(_HESITATION.fullmatch, words)):
        return ""
    fluent_words: list[str] = []
    for previous, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        if _is_hesitation(previous, word, following) or _is_false_start(word, following):
            continue
        fluent_words.append(word)
        for length in range(1, min(_MAX_RESTART_WORDS, len(fluent_words) // 2) + 1):
            if _is_restart(fluent_words[-2 * length : -length], fluent_words[-length:]):
                del fluent_words[-2 * length : -length]
                break
    return " ".join(fluent_words)


def _is_hesitation(previous: str, word: str, following: str) -> bool:
    if (
        not (match := _HESITATION.fullmatch(word))
        or normalize_word(following) in _INTERJECTION_ENDS
    ):
        return False
    if not previous or get_trailing_punctuation(previous):
        return not match["ambiguous"] or get_trailing_punctuation(word) == Punctuation.COMMA
    is_unit = normalize_word(word) == "um" and tokenize_words([previous]) in (
        [NUMBER_TOKEN],
        ["one"],
    )
    return word.islower() and not match["ambiguous"] and not is_unit


def _is_false_start(word: str, following: str) -> bool:
    """A grade ("B- because"), a dash and a suspended hyphen ("o- or p-") are not cut off."""
    stem = word.removesuffix("-")
    if not (is_word_fragment(word) and stem.isalpha()) or stem.isupper():
        return False
    return following.lower().startswith(stem.lower()) and following not in ("and", "or", "to")


def _is_restart(first: list[str], repetition: list[str]) -> bool:
    """Only function words qualify: "Walla Walla", "very very" and "ten ten" are intended."""
    start = normalize_word(first[0])
    if start != normalize_word(repetition[0]) or start not in (
        _NEVER_DOUBLED if len(first) == 1 else _RESTART_STARTS
    ):
        return False
    tokens = list(map(normalize_word, first))
    if tokens != list(map(normalize_word, repetition)) or not _RESTART_WORDS.issuperset(tokens):
        return False
    has_name = any(
        not word.islower() and not re.match(r"I\b", word) for word in first[1:] + repetition
    )
    is_acronym = first[0].isupper() and start != "i"
    return not (has_name or is_acronym or any(map(get_trailing_punctuation, first)))


def _is_discourse_marker(word: str, following: str) -> bool:
    """In "so far", "well done" and "like I said", the first word is part of the meaning."""
    token = word.lower().removesuffix(",")
    if word.isupper() or token not in ("so", "and", "well", "like"):
        return False
    starts_clause = token != "like" and normalize_word(following) in _CLAUSE_STARTS
    return token == "and" or word.endswith(",") or starts_clause


@dataclass(frozen=True)
class Quotation:
    acts: tuple[Act, ...]
    """Consecutive acts of one speaker. Links target the `seq` of the first."""

    @property
    def speaker(self) -> str:
        return self.acts[0].speaker

    @property
    def start(self) -> float:
        return self.acts[0].start

    @cached_property
    def text(self) -> str:
        """Printable, and not yet escaped for any format."""
        texts = [remove_disfluencies(act.text) or act.text for act in self.acts]
        first, _, rest = texts[0].partition(" ")
        if len(words := rest.split()) > 2 and _is_discourse_marker(first, words[0]):
            texts[0] = rest
        return " ".join(
            format_sentence(replace(a, text=t)) for a, t in zip(self.acts, texts, strict=True)
        )


class QuotationBuilder:
    """Extends an act, which is often one clause, with the rest of its sentence."""

    def __init__(self, acts: Sequence[Act]) -> None:
        acts_by_speaker: dict[str, list[Act]] = defaultdict(list)
        for act in acts:
            if not is_backchannel(act.label) and remove_disfluencies(act.text):
                acts_by_speaker[act.speaker].append(act)
        self._before: dict[int, Act] = {}
        self._after: dict[int, Act] = {}
        for speaker_acts in acts_by_speaker.values():
            for first, second in pairwise(speaker_acts):
                if second.start - first.end < _MAX_PAUSE_S and _are_joinable(first, second):
                    self._after[first.seq], self._before[second.seq] = second, first

    def build_quotation(self, act: Act) -> Quotation:
        acts = [act]

        def is_within_limit(other: Act) -> bool:
            return _count_words([*acts, other]) <= _MAX_WORDS

        while (before := self._before.get(acts[0].seq)) and is_within_limit(before):
            if not _is_continuation(before, acts[0]):
                break
            acts.insert(0, before)
        while (after := self._after.get(acts[-1].seq)) and is_within_limit(after):
            if not (_is_continuation(acts[-1], after) or _count_words(acts) < _MIN_WORDS):
                break
            acts.append(after)
        return Quotation(tuple(acts))


def _count_words(acts: Sequence[Act]) -> int:
    return sum(len(remove_disfluencies(act.text).split()) for act in acts)


def _are_joinable(first: Act, second: Act) -> bool:
    have_content = has_content(first.label) and has_content(second.label)
    return have_content and is_question(first.label) == is_question(second.label)


def _is_continuation(first: Act, second: Act) -> bool:
    """Return whether `second` continues `first`. Consecutive questions usually rephrase one."""
    last, following = (
        remove_disfluencies(first.text).split()[-1],
        remove_disfluencies(second.text).split()[0],
    )
    is_dangling = (
        normalize_word(last) in _DANGLING_WORDS
        or get_trailing_punctuation(last) == Punctuation.COMMA
    )
    return (
        is_dangling or normalize_word(following) in _CONTINUATION_WORDS or is_question(first.label)
    )
