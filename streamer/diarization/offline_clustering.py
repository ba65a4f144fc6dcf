"""Finds the speakers in audio that is available in advance: a recording or an enrolment sample."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np

from streamer.audio.frames import Frame
from streamer.audio.prosody import track_pitch
from streamer.core.errors import MAX_CLUSTERS
from streamer.core.types import Samples
from streamer.diarization.embedding import Embed, SpeakerEmbedding
from streamer.diarization.online_clustering import OnlineSpeakerClustering, SpeakerCluster
from streamer.utils.resources import count_cores

_WINDOW_CHUNKS, _PAUSE_CHUNKS, _MIN_VOICED_CHUNKS = 12, 4, 4
_MAX_WINDOWS = 800
_MIN_ENROLMENT_S = 1.0
_MERGE_SIMILARITY = 0.6
_MIN_CLUSTER_S, _MIN_CLUSTER_FRACTION, _RELIABLE_CLUSTER_S = 2.0, 0.02, 10.0
"""A smaller cluster may be laughter or overlapping speech."""
_MAX_SMALL_CLUSTER_SIMILARITY = 0.5
"""A small cluster that is more similar to a speaker is that speaker, in another tone or noise."""


def enrol_speaker(name: str, frames: Iterable[Frame], embed: Embed) -> SpeakerCluster | None:
    """Return the cluster of the speaker on channel 0, or None if there is too little speech."""
    embeddings = extract_embeddings(frames, 0, embed)
    if sum(embedding.duration_s for embedding in embeddings) < _MIN_ENROLMENT_S:
        return None
    return SpeakerCluster(reduce(SpeakerEmbedding.merge, embeddings), name, is_enrolled=True)


def cluster_recording(
    frames: Iterable[Frame],
    channel_index: int,
    embed: Embed,
    enrolled_speakers: Sequence[SpeakerCluster],
    speaker_count: int | None,
) -> OnlineSpeakerClustering | None:
    """Return a clustering seeded with the recording's speakers, or None for one unnamed speaker."""
    centroids = cluster_embeddings(extract_embeddings(frames, channel_index, embed), speaker_count)
    if len(centroids) < 2 and not enrolled_speakers and not speaker_count:
        return None
    clusters = [*enrolled_speakers, *map(SpeakerCluster, centroids)]
    clustering = OnlineSpeakerClustering(clusters, speaker_count)
    for cluster in enrolled_speakers:
        clustering.merge_duplicate(cluster)
    return clustering


def extract_embeddings(
    frames: Iterable[Frame], channel_index: int, embed: Embed
) -> list[SpeakerEmbedding]:
    """Embed speech windows, subsampled to under `_MAX_WINDOWS`, as embedding dominates the cost."""
    windows, stride = [], 1
    for index, window in enumerate(_generate_windows(frames, channel_index)):
        if index % stride == 0:
            windows.append(window)
        if len(windows) == _MAX_WINDOWS:
            windows, stride = windows[::2], stride * 2
    with ThreadPoolExecutor(count_cores()) as pool:
        return list(pool.map(embed, windows))


def cluster_embeddings(
    embeddings: Sequence[SpeakerEmbedding], speaker_count: int | None
) -> list[SpeakerEmbedding]:
    """Return the centroids of average-linkage agglomerative clustering, the longest first."""
    if not embeddings:
        return []
    members = {index: [embedding] for index, embedding in enumerate(embeddings)}
    vectors = np.array([embedding.direction / embedding.reliability for embedding in embeddings])
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    durations_s = np.array([embedding.duration_s for embedding in embeddings])
    total_s = sum(durations_s.tolist())
    while similarity.max() > _MERGE_SIMILARITY:
        target, source = pair = list(divmod(int(similarity.argmax()), len(embeddings)))
        similarity[target] = np.average(similarity[pair], 0, durations_s[pair])
        similarity[:, target] = similarity[target]
        similarity[source] = similarity[:, source] = -np.inf
        durations_s[target] += durations_s[source]
        members[target] += members.pop(source)
    min_duration_s = max(_MIN_CLUSTER_S, min(_MIN_CLUSTER_FRACTION * total_s, _RELIABLE_CLUSTER_S))
    order = sorted(members, key=lambda index: -durations_s[index])
    largest, *others = (reduce(SpeakerEmbedding.merge, members[index]) for index in order)
    centroids = [largest]
    for other in others:
        if other.duration_s >= min_duration_s and (
            speaker_count
            or other.duration_s >= _RELIABLE_CLUSTER_S
            or max(map(other.compute_similarity, centroids)) < _MAX_SMALL_CLUSTER_SIMILARITY
        ):
            centroids.append(other)
    return centroids[: speaker_count or MAX_CLUSTERS]


def _generate_windows(frames: Iterable[Frame], channel_index: int) -> Iterator[Samples]:
    """Yield short windows of voiced speech, none of which spans a pause."""
    chunks: list[Samples] = []
    voiced: list[bool] = []
    for frame in frames:
        is_voiced = bool((track_pitch(frame.samples[channel_index]) > 0).sum() > 1)
        if is_voiced or chunks:
            chunks.append(frame.samples[channel_index])
            voiced.append(is_voiced)
        if len(chunks) == _WINDOW_CHUNKS or (chunks and not any(voiced[-_PAUSE_CHUNKS:])):
            if sum(voiced) >= _MIN_VOICED_CHUNKS:
                yield np.concatenate(chunks[: len(chunks) + 1 - voiced[::-1].index(True)])
            chunks, voiced = [], []
