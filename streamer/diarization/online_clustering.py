"""Incremental speaker clustering for one channel, by a Viterbi search over each phrase."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.core.errors import MAX_CLUSTERS

if TYPE_CHECKING:
    from streamer.diarization.embedding import SpeakerEmbedding

SAME_SPEAKER_SIMILARITY = 0.7
"""Clusters that become more similar than this are merged."""
_NEW_SPEAKER_COST, _EXPECTED_NEW_SPEAKER_COST = 3.0, 2.0
"""The second applies if the speaker count is given."""
_NEW_SPEAKER_TIME_SCALE_S = 60.0
"""The cost grows with the speech so far. Otherwise outliers would accumulate as clusters."""
_MIN_NEW_SPEAKER_S = 0.8
"""A shorter embedding may resemble any speaker, or be a cough."""
_ENROLLED_MISMATCH_WEIGHT, _MIN_ENROLLED_UPDATE_LOGIT = 2.0, 2.0
_DURATION_PRIOR_WEIGHT = 0.3
"""A speaker with little speech so far is less likely to speak next."""


@dataclass(eq=False)
class SpeakerCluster:
    centroid: SpeakerEmbedding
    name: str | None = None
    """The speaker ID. Unless the speaker is enrolled, it is None until their first word."""
    is_enrolled: bool = False
    has_spoken: bool = False

    def compute_speaker_logit(self, embedding: SpeakerEmbedding) -> float:
        """Return the log odds of this speaker. A wrong name costs more than a wrong number."""
        logit = self.centroid.compute_same_speaker_logit(embedding)
        return logit * _ENROLLED_MISMATCH_WEIGHT if self.is_enrolled and logit < 0 else logit

    def update_centroid(self, embedding: SpeakerEmbedding) -> bool:
        """Merge `embedding` into the centroid, and return whether it was accepted.

        An enrolled centroid needs a clear match, or it could drift to another speaker.
        """
        if self.is_enrolled and self.compute_speaker_logit(embedding) <= _MIN_ENROLLED_UPDATE_LOGIT:
            return False
        self.centroid = self.centroid.merge(embedding)
        return True


class EmbeddedSegment(NamedTuple):
    """A segment that is assumed to have one speaker."""

    embedding: SpeakerEmbedding
    change_cost: float
    """The negative log odds of a speaker change before it."""


class OnlineSpeakerClustering:
    """With `speaker_count`, at most that many clusters receive speech.

    A cluster shorter than `_MIN_NEW_SPEAKER_S` may be noise, and must not exclude a real speaker.
    So when the count is reached, a new speaker takes over such a cluster, and its ID.
    """

    def __init__(
        self, clusters: Iterable[SpeakerCluster] = (), speaker_count: int | None = None
    ) -> None:
        self.clusters, self._speaker_count = list(clusters), speaker_count
        self.last_cluster: SpeakerCluster | None = None
        self._speech_s = sum(c.centroid.duration_s for c in self.clusters if c.has_spoken)

    def assign_segments(
        self, segments: Sequence[EmbeddedSegment], lookahead: Sequence[EmbeddedSegment] = ()
    ) -> list[SpeakerCluster | None]:
        """Return the cluster of each of `segments` and `lookahead`, and update the centroids.

        `lookahead` updates nothing, and gets None if it seems to be a new speaker's.
        """
        sequence, old_count = [*segments, *lookahead], len(self.clusters)
        replaceable = [
            c
            for c in self.clusters
            if c.has_spoken and not c.is_enrolled and c.centroid.duration_s < _MIN_NEW_SPEAKER_S
        ]
        path = self._find_best_path(sequence, replaceable)
        for _ in segments:
            unassigned = [s.embedding for s, c in zip(sequence, path, strict=True) if c is None]
            if None not in path[: len(segments)] or not self._is_new_speaker(unassigned):
                break
            candidates = unassigned[: path[: len(segments)].count(None)]
            seed = max(candidates, key=lambda embedding: embedding.duration_s)
            if replaceable and self._is_full:
                replaceable.pop(0).centroid = seed
            else:
                self.clusters.append(SpeakerCluster(seed, has_spoken=True))
            path = self._find_best_path(sequence, replaceable)
        if None in path[: len(segments)]:
            path = self._find_best_path(sequence, allow_new=False)
        self.clusters[old_count:] = [
            cluster for cluster in self.clusters[old_count:] if cluster in path[: len(segments)]
        ]
        for (embedding, _), cluster in zip(segments, path, strict=False):
            assert cluster
            self._speech_s += embedding.duration_s
            if cluster.centroid is not embedding:
                cluster.update_centroid(embedding)
            self.last_cluster, cluster.has_spoken = cluster, True
        return path

    def rank_clusters(self, segment: EmbeddedSegment) -> list[SpeakerCluster]:
        """Return the clusters with speech, the most likely first, without updating them."""
        embedding, change_cost = segment
        logits = {c: c.compute_speaker_logit(embedding) for c in self.clusters if c.has_spoken}
        return sorted(
            (c for c in logits if logits[c] > 0 or not c.is_enrolled),
            key=lambda c: change_cost * (c is not self.last_cluster) - logits[c],
        )

    def merge_duplicate(self, cluster: SpeakerCluster) -> None:
        """Merge `cluster` with the most similar other one, if they are the same speaker.

        The ID that remains is that of the enrolled, else the named, else the longer cluster.
        """
        similarities = {
            other: other.centroid.compute_similarity(cluster.centroid)
            for other in self.clusters
            if other is not cluster and not (other.is_enrolled and cluster.is_enrolled)
        }
        nearest = max(similarities, key=similarities.__getitem__, default=None)
        if nearest and cluster in self.clusters and similarities[nearest] > SAME_SPEAKER_SIMILARITY:
            source, target = sorted(
                (cluster, nearest),
                key=lambda c: (c.is_enrolled, bool(c.name), c.centroid.duration_s),
            )
            if target.update_centroid(source.centroid):
                target.has_spoken |= source.has_spoken
                self.clusters.remove(source)
                self.last_cluster = target if self.last_cluster is source else self.last_cluster

    @property
    def _is_full(self) -> bool:
        """Whether the given speaker count is reached, including enrolled speakers yet to speak."""
        count = sum(cluster.has_spoken or cluster.is_enrolled for cluster in self.clusters)
        return count >= (self._speaker_count or math.inf)

    def _is_new_speaker(self, unassigned: Sequence[SpeakerEmbedding]) -> bool:
        """Short speech starts a cluster only as the first, or to avoid a wrong enrolled name."""
        return (
            sum(embedding.duration_s for embedding in unassigned) >= _MIN_NEW_SPEAKER_S
            or not self.clusters
            or (any(cluster.is_enrolled for cluster in self.clusters) and not self._is_full)
        )

    def _compute_entry_costs(self, can_replace: bool, allow_new: bool) -> NDArray[np.float64]:
        """Return the cost of a change to each cluster, and last to a new speaker."""
        has_spoken = [cluster.has_spoken for cluster in self.clusters]
        durations_s = np.array([cluster.centroid.duration_s for cluster in self.clusters])
        new_cost = _EXPECTED_NEW_SPEAKER_COST if self._speaker_count else _NEW_SPEAKER_COST
        new_cost += math.log1p(self._speech_s / _NEW_SPEAKER_TIME_SCALE_S)
        costs = np.append(
            _DURATION_PRIOR_WEIGHT * np.log(durations_s.max() / durations_s), new_cost
        )
        if sum(has_spoken) >= (self._speaker_count or MAX_CLUSTERS):
            return np.where([*has_spoken, can_replace and self._is_full], costs, math.inf)
        has_capacity = sum(not cluster.name for cluster in self.clusters) < 2 * MAX_CLUSTERS
        return costs if allow_new and has_capacity else np.append(costs[:-1], math.inf)

    def _find_best_path(
        self,
        segments: Sequence[EmbeddedSegment],
        replaceable: Sequence[SpeakerCluster] = (),
        allow_new: bool = True,
    ) -> list[SpeakerCluster | None]:
        """Run the Viterbi search. Its states are the clusters, and None for a new speaker."""
        if not self.clusters:
            return [None] * len(segments)
        states = [*self.clusters, None]
        costs = entry_costs = self._compute_entry_costs(bool(replaceable), allow_new)
        if self.last_cluster:
            costs = np.array([0.0 if state is self.last_cluster else math.inf for state in states])
        backpointers = []
        for embedding, change_cost in segments:
            totals = np.where(np.eye(len(states)), 0.0, change_cost + entry_costs) + costs[:, None]
            logits = [cluster.compute_speaker_logit(embedding) for cluster in self.clusters]
            backpointers.append(totals.argmin(0))
            costs = totals.min(0) - [*logits, 0.0]
        path = [int(costs.argmin())]
        for pointers in backpointers[:0:-1]:
            path.append(int(pointers[path[-1]]))
        return [states[index] for index in reversed(path)]
