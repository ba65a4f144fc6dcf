"""Applies the user's spelling of names and terms.

A glossary in the prompt increases the errors on other words. So a phrase is transcribed without
it, and a term is tried only as a replacement for phonetically similar words.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Indel

from streamer.asr.base import WordHypothesis
from streamer.core.errors import MAX_WORD_LENGTH, StreamerError
from streamer.core.text import FILLERS, normalize_word
from streamer.utils.files import read_numbered_lines

MAX_TERMS = 1000
_MIN_SIMILARITY = 0.6
_MIN_DISTINCTIVE_KEY_LENGTH = 5
"""A shorter phonetic key must match exactly, and is ambiguous without a score."""
_BASE_CANDIDATE_COUNT = 4
_RESPACING_TOLERANCE_NATS = 3.0
"""`DataBricks` replaces `data bricks`, although its likelihood is slightly lower."""
_SUFFIX = re.compile(r"('s)?[.,?!]*$")
_PHONETIC_RULES = (
    (r"[\W_]", ""),
    (r"ph|v", "f"),
    (r"c(?=[eiy])|z|sh|ch|j", "s"),
    (r"x", "ks"),
    (r"[cqg]", "k"),
    (r"b", "p"),
    (r"d", "t"),
    (r"m", "n"),
    (r"h", ""),
    (r"[ouw]+", "o"),
    (r"[eiy]+", "i"),
    (r"(.)\1+", r"\1"),
)

type WordScorer = Callable[[Sequence[str], str], float]
"""Returns the log likelihood of some words for the audio, with a term as the prompt."""


def read_glossary(path: Path) -> tuple[str, ...]:
    """Read one name or term per line."""
    terms: dict[str, None] = {}
    for line_number, line in read_numbered_lines(path):
        if term := " ".join(line.split()):
            terms[term] = None
        if len(term) > MAX_WORD_LENGTH:
            raise StreamerError(
                f"{path}, line {line_number}, is over {MAX_WORD_LENGTH} characters, the limit; "
                "write one name or term per line."
            )
        if len(terms) > MAX_TERMS:
            raise StreamerError(f"{path} has over {MAX_TERMS} terms, the limit; remove some.")
    return tuple(terms)


class Glossary:
    def __init__(self, terms: Sequence[str]) -> None:
        self._terms = [" ".join(term.split()) for term in terms if normalize_word(term)]
        self._keys = [_compute_phonetic_key(term) for term in self._terms]
        self._max_words = 2 + max((len(term.split()) for term in self._terms), default=0)

    def apply_terms(
        self, hypothesis: Sequence[WordHypothesis], score_words: WordScorer | None
    ) -> Sequence[WordHypothesis]:
        """Substitute each term that is phonetically similar to some words and scores better.

        Without `score_words`, a term needs only a distinctive phonetic key that matches.
        """
        score = cache(score_words) if score_words else None
        substitutions = []
        for similarity, start, end, term in self._find_candidates(hypothesis):
            old, new = hypothesis[start:end], _create_term_words(term, hypothesis[start:end])
            if _get_texts(new) == _get_texts(old):
                substitutions.append((math.inf, start, end, list(old)))
            elif score:
                texts = _get_texts([*hypothesis[:start], *new, *hypothesis[end:]])
                gain = score(texts, term) - score(_get_texts(hypothesis), term)
                is_respaced = len(new) != len(old) and _join_letters(new) == _join_letters(old)
                if gain > (-_RESPACING_TOLERANCE_NATS if is_respaced else 0):
                    substitutions.append((gain, start, end, new))
            elif len(_compute_phonetic_key(term)) >= _MIN_DISTINCTIVE_KEY_LENGTH:
                substitutions.append((similarity / len(old), start, end, new))
        replaced: dict[int, list[WordHypothesis]] = {}
        for _, start, end, words in sorted(substitutions, reverse=True):
            if replaced.keys().isdisjoint(range(start, end)):
                replaced |= {index: [] for index in range(start, end)} | {start: words}
        return [new for index, word in enumerate(hypothesis) for new in replaced.get(index, [word])]

    def _find_candidates(
        self, hypothesis: Sequence[WordHypothesis]
    ) -> list[tuple[float, int, int, str]]:
        """Return the best few (similarity, start, end, term), as each costs a decoder pass."""
        candidates = []
        for start, end in combinations(range(len(hypothesis) + 1), 2) if self._terms else ():
            texts = _get_texts(hypothesis[start:end])
            if len(texts) > self._max_words or not FILLERS.isdisjoint(map(normalize_word, texts)):
                continue
            key = _compute_phonetic_key(" ".join(texts))
            # The higher the recognizer's confidence, the more similar a term must be.
            confidence = min(word.probability for word in hypothesis[start:end])
            matches = process.extract(
                key,
                self._keys,
                scorer=Indel.normalized_similarity,
                score_cutoff=max(_MIN_SIMILARITY, 0.5 + 0.45 * confidence),
            )
            candidates += [
                (similarity, start, end, self._terms[index])
                for term_key, similarity, index in matches
                if term_key == key or min(len(term_key), len(key)) >= _MIN_DISTINCTIVE_KEY_LENGTH
            ]
        return sorted(candidates, reverse=True)[: _BASE_CANDIDATE_COUNT + len(hypothesis) // 4]


def _get_texts(words: Sequence[WordHypothesis]) -> tuple[str, ...]:
    return tuple(word.text for word in words)


def _join_letters(words: Sequence[WordHypothesis]) -> str:
    return normalize_word("".join(_get_texts(words)))


def _create_term_words(term: str, words: Sequence[WordHypothesis]) -> list[WordHypothesis]:
    """Return `term` with the time span of `words`, and their possessive and punctuation."""
    suffix = _SUFFIX.search(words[-1].text)
    texts = (term + (suffix[0] if suffix and not term.endswith(suffix[0]) else "")).split()
    times = np.linspace(words[0].start, words[-1].end, len(texts) + 1).tolist()
    return [
        WordHypothesis(text, *span, 1.0, is_aligned=words[0].is_aligned)
        for text, span in zip(texts, pairwise(times), strict=True)
    ]


def _compute_phonetic_key(text: str) -> str:
    """Return a coarse phonetic spelling, in which `Kubernetes` resembles `Cooper Nettie's`."""
    key = unicodedata.normalize("NFKD", text.lower())
    for pattern, replacement in _PHONETIC_RULES:
        key = re.sub(pattern, replacement, key)
    return key
