"""Assigns the phrases of a channel that carries several speakers to those speakers.

A phrase is cut into segments at each likely act boundary, and each segment is embedded. A speaker
change costs little where the first pass is confident of a boundary, and much inside an act.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby, pairwise
from typing import TYPE_CHECKING

from streamer.audio.buffer import AudioBuffer
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.text import format_speaker_id
from streamer.core.types import Phrase, Word, WordBoundaryScore
from streamer.diarization.online_clustering import (
    EmbeddedSegment,
    OnlineSpeakerClustering,
    SpeakerCluster,
)

if TYPE_CHECKING:
    from streamer.diarization.embedding import Embed

_LOGIT_PER_PAUSE_S, _MAX_PAUSE_S = 3.0, 0.6
_CUT_LOGIT = -1.5
"""A segment boundary is placed wherever the boundary logit exceeds this."""
_MAX_SEGMENT_S = 2.0
_CHANGE_COST, _CHANGE_COST_PER_LOGIT, _MIN_CHANGE_COST = 2.5, 1.0, 0.25
_BACKCHANNEL_CHANGE_COST = -1.0
"""Negative, because a backchannel is usually not by the previous speaker."""
_MIN_LOOKAHEAD_S, _MAX_LOOKAHEAD_S = 0.3, 1.0
"""How much audio after a phrase is embedded with it."""
_PREDICTION_WINDOW_S, _PREDICTION_INTERVAL_S, _MIN_PREDICTION_S = 1.0, 2.0, 0.5

type ChannelClusters = Mapping[str, Sequence[SpeakerCluster]]


@dataclass
class _ChannelState:
    clustering: OnlineSpeakerClustering
    audio: AudioBuffer = field(default_factory=AudioBuffer)
    last_word: tuple[Word, WordBoundaryScore] | None = None
    predicted: SpeakerCluster | None = None
    predicted_at: float = -math.inf


class Diarizer:
    """Diarizes the channels in `clusterings`, and passes other channels' phrases through.

    `used_ids` maps each speaker ID of a resumed meeting to its channel. The IDs of new speakers are
    provisional; `SpeakerNumbering` turns them into the published ones.
    """

    def __init__(
        self,
        embed: Embed | None,
        channels: Sequence[str],
        clusterings: Mapping[str, OnlineSpeakerClustering],
        used_ids: Mapping[str, str] = {},
    ) -> None:
        self._embed, self._channel_names = embed, channels
        self._states = {name: _ChannelState(value) for name, value in clusterings.items()}
        names = (c.name for clustering in clusterings.values() for c in clustering.clusters)
        self.reserved_ids = frozenset({*channels, *used_ids, *filter(None, names)})
        """These are published unchanged."""
        self._used_ids = set(self.reserved_ids)
        for speaker_id, channel in used_ids.items():
            self._bind_to_channel(speaker_id, channel)

    def accept_audio(self, chunk: SpeechChunk) -> None:
        if state := self._states.get(self._channel_names[chunk.channel]):
            state.audio.append_chunk(chunk)

    def split_phrase(self, phrase: Phrase) -> list[Phrase]:
        """Return one phrase per speaker turn, and update the clusters."""
        if not (state := self._states.get(phrase.speaker)):
            return [phrase]
        if not phrase.words:
            end = min(phrase.end, phrase.start + _MAX_SEGMENT_S)
            segment = self._embed_segment(state, phrase.start, end, _BACKCHANNEL_CHANGE_COST)
            ranked = state.clustering.rank_clusters(segment)
            return [phrase._replace(candidate_ids=[c.name for c in ranked if c.name])]
        spans, path = self._assign_segments(state, phrase)
        turns = []
        for cluster, group in groupby(zip(path, spans, strict=False), key=lambda pair: pair[0]):
            assert cluster
            cluster.name = cluster.name or _find_unused_id(phrase.speaker, self._used_ids)
            self._bind_to_channel(cluster.name, phrase.speaker)
            turns.append((cluster.name, sum(last - first for _, (first, last) in group)))
        for cluster in filter(None, dict.fromkeys(path)):
            state.clustering.merge_duplicate(cluster)
        has_lookahead, change_follows = len(path) > len(spans), path[-1] is not path[len(spans) - 1]
        state.last_word = phrase.words[-1], phrase.boundary_scores[-1]
        state.predicted = state.clustering.last_cluster
        state.predicted_at = state.audio.end if has_lookahead and not change_follows else -math.inf
        state.audio.discard_before(phrase.end)
        return list(_split_into_turns(phrase, turns, change_follows))

    def predict_speaker(self, channel: str, start: float, end: float) -> str | None:
        """Return the likely speaker of an open phrase, for drafts. It affects no phrase."""
        if not (state := self._states.get(channel)):
            return None
        end = min(end, state.audio.end)
        if end - start >= _MIN_PREDICTION_S and end - state.predicted_at >= _PREDICTION_INTERVAL_S:
            start = max(start, end - _PREDICTION_WINDOW_S)
            segment = self._embed_segment(state, start, end, _MIN_CHANGE_COST)
            state.predicted, state.predicted_at = (
                next(iter(state.clustering.rank_clusters(segment)), None),
                end,
            )
        return state.predicted.name if state.predicted else None

    def copy_clusters(self) -> ChannelClusters:
        states = self._states.items()
        return {name: [replace(c) for c in state.clustering.clusters] for name, state in states}

    def _assign_segments(
        self, state: _ChannelState, phrase: Phrase
    ) -> tuple[list[tuple[int, int]], list[SpeakerCluster | None]]:
        """Return the segments' word index ranges, and their clusters, then the lookahead's."""
        words, scores = phrase.words, phrase.boundary_scores
        previous = [state.last_word, *zip(words, scores, strict=True)]
        starts = [*(word.start for word in words), phrase.next_start]
        logits = [
            _compute_boundary_logit(*entry, start) if entry else math.inf
            for entry, start in zip(previous, starts, strict=True)
        ]
        spans, segments = list(pairwise(_find_cuts(words, logits))), []
        for first, last in spans:
            is_backchannel = scores[first].is_backchannel and logits[first] > _CUT_LOGIT
            cost = (
                _BACKCHANNEL_CHANGE_COST if is_backchannel else _compute_change_cost(logits[first])
            )
            segments.append(
                self._embed_segment(state, words[first].start, words[last - 1].end, cost)
            )
        lookahead, start = [], phrase.next_start
        if state.audio.end - start >= _MIN_LOOKAHEAD_S:
            end = min(state.audio.end, start + _MAX_LOOKAHEAD_S)
            lookahead = [self._embed_segment(state, start, end, _compute_change_cost(logits[-1]))]
        return spans, state.clustering.assign_segments(segments, lookahead)

    def _embed_segment(
        self, state: _ChannelState, start: float, end: float, change_cost: float
    ) -> EmbeddedSegment:
        assert self._embed
        return EmbeddedSegment(self._embed(state.audio.get_samples(start, end)), change_cost)

    def _bind_to_channel(self, speaker_id: str, channel: str) -> None:
        """An enrolled speaker belongs to the first channel on which they speak."""
        self._used_ids.add(speaker_id)
        for other, state in self._states.items():
            if other != channel:
                clustering = state.clustering
                clustering.clusters = [c for c in clustering.clusters if c.name != speaker_id]


class SpeakerNumbering:
    """Numbers new speakers in the order of their first words.

    A cluster whose speech the second pass rejects as noise gets no number, so numbers have no gaps.
    """

    def __init__(self, reserved_ids: Iterable[str]) -> None:
        self._published_ids = {speaker_id: speaker_id for speaker_id in reserved_ids}

    def get_id(self, channel: str, provisional_id: str | None, assign: bool = False) -> str:
        """Return the published ID, or else the next number, which `assign` makes permanent."""
        if provisional_id in self._published_ids:
            return self._published_ids[provisional_id]
        speaker_id = _find_unused_id(channel, self._published_ids.values())
        if assign and provisional_id:
            self._published_ids[provisional_id] = speaker_id
        return speaker_id

    def number_phrase(self, phrase: Phrase, has_words: bool) -> str:
        """Return the published ID of `phrase`. One without first-pass words adds no speaker."""
        known_ids = (key for key in phrase.candidate_ids if key in self._published_ids)
        return self.get_id(phrase.speaker, next(known_ids, phrase.speaker_id), has_words)

    def rename_clusters(self, clusters: ChannelClusters) -> ChannelClusters:
        """Return `clusters` under their published IDs. The others have `has_spoken` cleared."""

        def rename(cluster: SpeakerCluster) -> SpeakerCluster:
            name = self._published_ids.get(cluster.name or "")
            return replace(cluster, name=name, has_spoken=cluster.has_spoken and name is not None)

        return {channel: [*map(rename, group)] for channel, group in clusters.items()}


def _find_unused_id(channel: str, used_ids: Collection[str]) -> str:
    candidates = (format_speaker_id(channel, number) for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_ids)


def _compute_boundary_logit(word: Word, score: WordBoundaryScore, next_start: float) -> float:
    pause_s = min(max(next_start - word.end, 0), _MAX_PAUSE_S)
    return score.boundary_logit + _LOGIT_PER_PAUSE_S * pause_s


def _compute_change_cost(boundary_logit: float) -> float:
    return max(_CHANGE_COST - _CHANGE_COST_PER_LOGIT * boundary_logit, _MIN_CHANGE_COST)


def _find_cuts(words: Sequence[Word], logits: Sequence[float]) -> list[int]:
    """Return the word indices that delimit segments. `logits[i]` is for a cut before word i."""
    cuts = [0, *(i for i in range(1, len(words)) if logits[i] > _CUT_LOGIT), len(words)]
    spans = list(pairwise(cuts))
    while spans:
        first, last = spans.pop()
        start, end = words[first].start, words[last - 1].end
        if last - first > 1 and end - start > _MAX_SEGMENT_S:
            shorter_s = {
                i: min(words[i].start - start, end - words[i].start, 1.0)
                for i in range(first + 1, last)
            }
            cut = max(shorter_s, key=lambda i: logits[i] + 2 * math.log(max(shorter_s[i], 0.01)))
            cuts.append(cut)
            spans += [(first, cut), (cut, last)]
    return sorted(cuts)


def _split_into_turns(
    phrase: Phrase, turns: Sequence[tuple[str, int]], change_follows: bool
) -> Iterator[Phrase]:
    """Yield a phrase for each (speaker ID, word count) of `turns`."""
    remaining, previous_end = phrase.words, phrase.previous_end
    for speaker_id, word_count in turns:
        words, remaining = remaining[:word_count], remaining[word_count:]
        start, end = words[0].start, max(word.end for word in words)
        yield phrase._replace(
            start=start,
            end=end,
            words=words,
            previous_end=min(previous_end, start),
            next_start=max(remaining[0].start, end) if remaining else phrase.next_start,
            boundary_scores=(),
            speaker_id=speaker_id,
            speaker_change_follows=bool(remaining) or change_follows,
        )
        previous_end = end
