"""Time-constrained word alignment, and the text normalization for every word error rate (WER)."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

from streamer.core.text import FILLERS, is_word_fragment, normalize_word
from streamer.core.types import Word

MAX_ALIGNMENT_GAP_S = 0.5
"""The largest time gap between two words that may be aligned."""

_NUMERAL = re.compile(r"\d{1,15}(?:st|nd|rd|th)\b|\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,15})?")
_AMOUNT = re.compile(r"([$€£])([\d,.]*\d)")
_CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds"}
_SYMBOLS = str.maketrans({"%": " percent ", "&": " and ", "-": " ", "/": " "})
_EXPANSIONS = {
    "alright": "all right",
    "gonna": "going to",
    "wanna": "want to",
    "gotta": "got to",
    "kinda": "kind of",
    "cause": "because",
}

type _Path = tuple[float, int, int, _Path | None]
"""A linked list of aligned pairs: (score, reference index, hypothesis index, previous pair)."""


def _expand_numeral(numeral: re.Match[str]) -> str:
    import inflect  # Slow to import.

    return f" {inflect.engine().number_to_words(numeral[0], andword='')} "


@lru_cache(maxsize=1 << 14)
def _tokenize_text(text: str) -> tuple[str, ...]:
    if is_word_fragment(text) or normalize_word(text) in FILLERS:
        return ()
    text = _AMOUNT.sub(lambda amount: f"{amount[2]} {_CURRENCIES[amount[1]]}", text)
    tokens = map(normalize_word, _NUMERAL.sub(_expand_numeral, text).translate(_SYMBOLS).split())
    return tuple(
        part
        for token in tokens
        if token not in FILLERS
        for part in _EXPANSIONS.get(token, token).split()
    )


def normalize_for_wer(words: Iterable[Word]) -> Iterator[Word]:
    """Drop fillers and word fragments, and expand numerals, symbols and informal contractions.

    Each part of an expanded word has the times of the whole word.
    """
    return (Word(token, w.start, w.end) for w in words for token in _tokenize_text(w.word))


def align_words(reference: Sequence[Word], hypothesis: Sequence[Word]) -> list[int | None]:
    """Return the reference index of each hypothesis word, or None for an insertion.

    The alignment has the minimum edit distance among those that pair only words within
    `MAX_ALIGNMENT_GAP_S`. Time proximity breaks ties. Both inputs are sorted by start time.
    """
    tokens = [normalize_word(word.word) for word in reference]
    starts = [word.start for word in reference]
    latest_ends = list(accumulate((word.end for word in reference), max))
    # best[i] is the best path within reference[:i]. The list grows as the time window advances.
    best: list[_Path] = [(0.0, -1, -1, None)]
    for hypothesis_index, word in enumerate(hypothesis):
        token = normalize_word(word.word)
        first = bisect_left(latest_ends, word.start - MAX_ALIGNMENT_GAP_S)
        last = bisect_right(starts, word.end + MAX_ALIGNMENT_GAP_S)
        best += [best[-1]] * (last + 1 - len(best))
        for index in reversed(range(first, last)):
            # A match saves a deletion and an insertion; a substitution saves one of the two.
            saved_edits = 2 if tokens[index] == token else 1
            score = best[index][0] + saved_edits - 1e-3 * abs(starts[index] - word.start)
            if score > best[index + 1][0]:
                best[index + 1] = (score, index, hypothesis_index, best[index])
        for index in range(first + 1, len(best)):
            if best[index - 1][0] > best[index][0]:
                best[index] = best[index - 1]
    alignment: list[int | None] = [None] * len(hypothesis)
    path = best[-1]
    while path[3] is not None:
        alignment[path[2]], path = path[1], path[3]
    return alignment


def count_word_errors(reference: Sequence[Word], hypothesis: Sequence[Word]) -> tuple[int, int]:
    """Return (edit count, reference word count), after normalizing both inputs."""
    reference, hypothesis = list(normalize_for_wer(reference)), list(normalize_for_wer(hypothesis))
    saved_edits = sum(
        2 if reference[index].word == word.word else 1
        for word, index in zip(hypothesis, align_words(reference, hypothesis), strict=True)
        if index is not None
    )
    return len(reference) + len(hypothesis) - saved_edits, len(reference)
