"""The annotator's input features: of an act, and of its pairs with candidate reply targets."""

import re
from collections import Counter, deque
from itertools import pairwise
from math import log1p
from typing import NamedTuple

from streamer.core.events import Act
from streamer.core.labels import is_backchannel, is_proposal, is_question, is_unfinished
from streamer.core.text import FILLERS, Punctuation, get_trailing_punctuation, normalize_word

_MODAL = (
    r"(?:'ll| will| shall| should| must| gonna| gotta|(?:'m|'re|'s| am| are| is) (?:gonna|going to)"
    r"|(?:'ve)? got to| (?:have|has|need|needs) to)"
)
_TASK_VERBS = (
    "work on|working on|work together|look into|looking into|look at|looking at|find out|"
    "think about|follow up|take care|set up|get back|sort out|deal with|send|email|mail|write|"
    "prepare|check|ask|contact|finish|complete|fix|update|review|draft|book|schedule|arrange|"
    "organise|organize|investigate|research|explore|report|fill|post|share|circulate"
)
_TIME_EXPRESSIONS = (
    "next (?:meeting|time|week|month)|meantime|tomorrow|tonight|this (?:afternoon|week)|"
    "(?:mon|tues|wednes|thurs|fri)day|(?:after|before) (?:this|the|lunch)|end of the (?:day|week)|"
    "(?:0|half an) (?:minutes|hour)|deadline"
)
_TASK_PATTERNS = [
    re.compile(rf"\b(?:{pattern})\b")
    for pattern in (
        f"i{_MODAL}|let me|i can",
        f"you(?: 0| guys| all| both)?{_MODAL}|(?:can|could|would|will) you|you (?:can|could|to)",
        f"we{_MODAL}|let's",
        _MODAL.replace("(?:", r"\w+(?:", 1),
        _TASK_VERBS,
        _TIME_EXPRESSIONS,
        "actions?|tasks?|assignments?|instructions?|responsible|homework|individual",
    )
]


def _match_task_patterns(tokens: list[str]) -> list[bool]:
    """Return binary task features, as AMI has too few action items to learn each phrasing."""
    text = " ".join(tokens)
    matches = [bool(pattern.search(text)) for pattern in _TASK_PATTERNS]
    first_person, second_person, _, any_subject, has_task_verb, has_time, _ = matches
    is_commitment = first_person or second_person or any_subject
    return [*matches, is_commitment and has_task_verb, is_commitment and has_time]


_COMMITMENT = (
    rf"(?:^| )(?:(?!(?:we|it|that|this|which|there|they)\b)\w+{_MODAL}|i can|please"
    r"|(?:can|could|would|will) you|(?:want|like|need) you to)"
    r"(?: (?:just|also|then|please|quickly|go and|try to|try and|uh|um))*"
)
_ACTION_VERBS = (
    "send|email|mail|forward|circulate|share|post|call|phone|ping|contact|talk to|speak to|"
    "get back|get in touch|reach out|follow up|chase|look into|find out|investigate|take care|"
    "sort out|set up|book|schedule|arrange|organi[sz]e|prepare|draft|write up|review|update|fix|"
    "file|submit|work on|be working on"
)
_DEADLINES = (
    "(?:by|before|for) (?:the |our )?next meeting|(?:next|this) week|next month|tomorrow|"
    "tonight|this afternoon|(?:mon|tues|wednes|thurs|fri)day|end of (?:the )?(?:day|week|month)"
)
_TASK_STATEMENT = re.compile(
    rf"{_COMMITMENT} (?:{_ACTION_VERBS}|(?:\S+ ){{1,10}}(?:{_DEADLINES}))\b"
)


def is_task_statement(tokens: list[str]) -> bool:
    """Return whether someone commits to, or is asked for, an action or anything with a deadline."""
    return bool(_TASK_STATEMENT.search(" ".join(tokens)))


MAX_REPLY_CANDIDATES = 12
"""A reply target is selected among this many of the latest acts, excluding backchannels."""
NUMBER_TOKEN = "0"
_HISTORY_ACT_COUNT = 100
_MIN_CONTENT_WORD_LENGTH = 5
_MAX_GAP_S, _TURN_PAUSE_S = 30.0, 1.0
_NUMBER_WORDS = frozenset(
    "two three four five six seven eight nine ten eleven twelve fifteen twenty thirty forty fifty "
    "sixty seventy eighty ninety hundred thousand million".split()
)


class _ActSummary(NamedTuple):
    seq: int
    speaker: str
    start: float
    end: float
    token_count: int
    content_words: frozenset[str]
    is_backchannel: bool


class ActFeatures(NamedTuple):
    tokens: list[str]
    dense_features: list[float]
    candidates: list[int]
    """The `seq` of each candidate reply target, latest first."""
    pair_features: list[list[float]]
    """The pair features of the act with each candidate."""


def extract_ngrams(tokens: list[str]) -> list[str]:
    """Return the unigrams and bigrams. The act's boundaries are empty tokens in bigrams."""
    return [*tokens, *map(" ".join, pairwise(["", *tokens, ""]))]


def tokenize_words(words: list[str]) -> list[str]:
    """Map all numbers to one token, as recognizers differ in whether they write digits."""
    tokens = filter(None, map(normalize_word, words))
    return [
        NUMBER_TOKEN if token in _NUMBER_WORDS or token[0].isdigit() else token for token in tokens
    ]


def _encode_gap(gap_s: float) -> tuple[float, float]:
    """Return the log durations of (pause, overlap), one of which is zero."""
    magnitude = log1p(min(abs(gap_s), _MAX_GAP_S))
    return (magnitude, 0.0) if gap_s > 0 else (0.0, magnitude)


def _encode_label(label: str) -> list[bool]:
    """Return label class indicators. They are all false for an unknown, custom label."""
    predicates = (is_question, is_backchannel, is_unfinished, is_proposal)
    return [
        *(predicate(label) for predicate in predicates),
        *(label == name for name in ("statement", "inform", "assess")),
        label in ("other", "be_positive", "be_negative", "comment_understanding"),
    ]


class ActHistory:
    """A meeting's latest acts. Speakers are only compared, so new ones may appear at any time."""

    def __init__(self) -> None:
        self._recent_acts: deque[_ActSummary] = deque()
        self._candidates: deque[_ActSummary] = deque(maxlen=MAX_REPLY_CANDIDATES)
        self._word_counts: Counter[str] = Counter()
        self._speaker_token_counts: Counter[str] = Counter()

    def extract_features(self, act: Act) -> ActFeatures:
        words = act.text.split()
        tokens = tokenize_words(words)
        content_words = (
            frozenset(token for token in tokens if len(token) >= _MIN_CONTENT_WORD_LENGTH) - FILLERS
        )
        current = _ActSummary(
            act.seq,
            act.speaker,
            act.start,
            act.end,
            len(tokens),
            content_words,
            is_backchannel(act.label),
        )
        punctuation = get_trailing_punctuation(words[-1]) if words else Punctuation.NONE
        dense_features = [
            *_encode_label(act.label),
            *(
                punctuation == value
                for value in (Punctuation.COMMA, Punctuation.PERIOD, Punctuation.QUESTION)
            ),
            sum(token in FILLERS for token in tokens) / (len(tokens) + 1),
            *self._compute_context_features(current),
            *_match_task_patterns(tokens),
            log1p(sum(len(token) >= 8 for token in tokens)),
            log1p(len(set(tokens) - FILLERS)) - 1.5,
        ]
        candidates = [earlier.seq for earlier in self._candidates]
        features = ActFeatures(
            tokens, dense_features, candidates, self._compute_pair_features(current)
        )
        self._append_act(current)
        return features

    def _compute_context_features(self, current: _ActSummary) -> list[float]:
        own_last = next(
            (
                earlier
                for earlier in reversed(self._recent_acts)
                if earlier.speaker == current.speaker
            ),
            None,
        )
        previous = self._candidates[0] if self._candidates else None
        word_counts = [self._word_counts[token] for token in current.content_words]
        return [
            log1p(current.token_count) - 1.5,
            log1p(max(current.end - current.start, 0)) - 1,
            log1p(len(current.content_words)),
            log1p(word_counts.count(0)),
            log1p(sum(count >= 3 for count in word_counts)),
            _encode_gap(current.start - own_last.end if own_last else _MAX_GAP_S)[0] / 2,
            own_last is not None and current.start - own_last.end < 0.1,
            *_encode_gap(current.start - previous.end if previous else 0.0),
            previous is not None and previous.speaker == current.speaker,
            sum(earlier.speaker == current.speaker for earlier in self._candidates)
            / MAX_REPLY_CANDIDATES,
            self._speaker_token_counts[current.speaker] / (self._speaker_token_counts.total() + 1),
            len(self._speaker_token_counts) <= 1,
        ]

    def _compute_pair_features(self, current: _ActSummary) -> list[list[float]]:
        relations: list[list[float]] = []
        own_token_count = other_token_count = 0
        tokens_since: Counter[str] = Counter()
        next_starts: dict[str, float] = {}
        own_acts = [earlier for earlier in self._candidates if earlier.speaker == current.speaker]
        turn_start = current.start
        for earlier in own_acts:
            turn_start = earlier.start if turn_start - earlier.end < _TURN_PAUSE_S else turn_start
        for rank, earlier in enumerate(self._candidates):
            is_own = earlier.speaker == current.speaker
            relations.append(
                [
                    is_own,
                    len(self._speaker_token_counts) <= 1,
                    log1p(rank),
                    *_encode_gap(current.start - earlier.end),
                    *_encode_gap(current.start - earlier.start),
                    *_encode_gap(turn_start - earlier.end),
                    earlier.start > turn_start,
                    earlier.end > current.end,
                    log1p(own_token_count) / 2,
                    log1p(other_token_count) / 2,
                    log1p(tokens_since[earlier.speaker]) / 2,
                    earlier.speaker not in next_starts,
                    _encode_gap(next_starts.get(earlier.speaker, 0.0) - earlier.end)[0],
                    self._speaker_token_counts[earlier.speaker]
                    / self._speaker_token_counts.total(),
                    log1p(len(current.content_words & earlier.content_words)),
                    bool(own_acts)
                    and not is_own
                    and not own_acts[0].content_words.isdisjoint(earlier.content_words),
                ]
            )
            next_starts[earlier.speaker] = earlier.start
            tokens_since[earlier.speaker] += earlier.token_count
            own_token_count += earlier.token_count * is_own
            other_token_count += earlier.token_count * (not is_own)
        return relations

    def _append_act(self, current: _ActSummary) -> None:
        if not current.is_backchannel:
            self._candidates.appendleft(current)
        self._recent_acts.append(current)
        self._word_counts.update(current.content_words)
        self._speaker_token_counts[current.speaker] += current.token_count + 1
        if len(self._recent_acts) > _HISTORY_ACT_COUNT:
            oldest = self._recent_acts.popleft()
            for token in oldest.content_words:
                _decrement_count(self._word_counts, token, 1)
            _decrement_count(self._speaker_token_counts, oldest.speaker, oldest.token_count + 1)


def _decrement_count(counts: Counter[str], key: str, amount: int) -> None:
    counts[key] -= amount
    if not counts[key]:
        del counts[key]
