"""The neural scorer's input features, shared by training and inference."""

from collections.abc import Sequence
from functools import lru_cache

from streamer.core.text import is_word_fragment
from streamer.decoder.timeline import SilenceObservation, WordObservation

PIECES_PER_WORD = 4
TOKEN_INPUT_COUNT = 1 + PIECES_PER_WORD + 2
"""The word, its pieces, and the first and last word of the floor holder's spurt."""
COMMON_WORD_COUNT = 400
"""Other speakers' words count as unknown from this word ID on."""
TIMING_FEATURE_COUNT = 12
FRAGMENT_FEATURE_INDEX, SILENCE_FEATURE_INDEX = 3, 4
REVISED_WORD_COUNT = 4
"""Each step revises the costs of this many of the newest words."""
REVISED_WORD_COUNT_IN_SILENCE = 2
NEURAL_ACT_LENGTHS = 8
_MAX_WORD_CHARACTERS = 100
"""A longer word has no pieces, as in the training of all stored models."""


class InputEncoder:
    """Maps words to word and word-piece IDs. ID 0 is an unknown word, or padding."""

    def __init__(self, words: Sequence[str], pieces: Sequence[str]) -> None:
        from tokenizers import Tokenizer  # Lazy: the other scorers do not need it.
        from tokenizers.models import WordPiece
        from tokenizers.pre_tokenizers import WhitespaceSplit

        self._word_ids = {word: index for index, word in enumerate(words, 1)}
        piece_ids = {piece: index for index, piece in enumerate(["[UNK]", *pieces])}
        tokenizer = Tokenizer(WordPiece(piece_ids, max_input_chars_per_word=_MAX_WORD_CHARACTERS))
        tokenizer.pre_tokenizer = WhitespaceSplit()
        self._tokenizer = tokenizer.compile()
        self._get_token_ids = lru_cache(maxsize=1 << 14)(self._compute_token_ids)

    def _compute_token_ids(self, token: str) -> tuple[int, ...]:
        pieces = self._tokenizer.encode(token.replace("'", " ' ")).ids
        return (self._word_ids.get(token, 0), *(pieces + [0] * PIECES_PER_WORD)[:PIECES_PER_WORD])

    def _get_common_word_id(self, token: str) -> int:
        word_id = self._word_ids.get(token, 0)
        return word_id if word_id < COMMON_WORD_COUNT else 0

    def encode_tokens(self, observation: WordObservation) -> tuple[int, ...]:
        return (
            *self._get_token_ids(observation.token),
            self._get_common_word_id(observation.floor.holder_first_token),
            self._get_common_word_id(observation.floor.holder_last_token),
        )


def compute_timing_features(observation: WordObservation | SilenceObservation) -> tuple[float, ...]:
    """Return the timing features. They are non-negative, as the network takes their logarithms."""
    floor = observation.floor
    if isinstance(observation, WordObservation):
        word = observation.word
        duration_s = min(word.end - word.start, 3.0)
        per_letter_s = duration_s / (len(observation.token) + 2)
        own_features = (
            duration_s,
            per_letter_s,
            observation.pause_before_s,
            is_word_fragment(word.word),
            0.0,
        )
    else:
        own_features = (0.0, 0.0, 0.0, False, observation.seconds)
    return (
        *own_features,
        min(floor.own_spurt_s, 30.0),
        floor.own_recent_s,
        floor.others_recent_s,
        min(floor.others_speaking, 3),
        floor.since_holder_began_s,
        floor.since_holder_stopped_s,
        max(floor.since_holder_began_s - floor.since_holder_stopped_s, 0.0),
    )
