"""Reads and writes `*.voices` files of speaker embeddings, which only their owner can read."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from streamer.core.errors import StreamerError, check_speakers
from streamer.diarization.diarizer import ChannelClusters
from streamer.diarization.embedding import SpeakerEmbedding, SpeakerModel
from streamer.diarization.online_clustering import SpeakerCluster
from streamer.utils.files import read_whole_text, write_output

_CHECKPOINT_INTERVAL_S = 5.0


class _StoredCluster(msgspec.Struct, rename={"duration_s": "seconds"}):
    name: str
    is_enrolled: bool
    has_spoken: bool
    duration_s: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    mean: list[Annotated[float, msgspec.Meta(ge=-1.01, le=1.01)]]

    def to_cluster(self) -> SpeakerCluster:
        centroid = SpeakerEmbedding(np.array(self.mean, np.float32), self.duration_s)
        return SpeakerCluster(centroid, self.name, self.is_enrolled, self.has_spoken)


class _EmbeddingFile(msgspec.Struct, rename={"signature": "model"}):
    signature: list[float]
    """Identifies the speaker model. Another model's embeddings would match at random."""
    channels: dict[str, list[_StoredCluster]]


def write_clusters(path: Path, model: SpeakerModel, clusters: ChannelClusters) -> None:
    """Write the clusters that have a name."""
    channels = {
        channel: [
            _StoredCluster(
                c.name, c.is_enrolled, c.has_spoken, c.centroid.duration_s, c.centroid.mean.tolist()
            )
            for c in group
            if c.name
        ]
        for channel, group in clusters.items()
    }
    content = msgspec.json.encode(_EmbeddingFile(model.signature.tolist(), channels))
    write_output(path, content, force=True)


def read_clusters(path: Path, model: SpeakerModel) -> dict[str, list[SpeakerCluster]]:
    try:
        file = msgspec.json.decode(read_whole_text(path), type=_EmbeddingFile)
        if any(len(c.mean) != len(file.signature) for cs in file.channels.values() for c in cs):
            raise ValueError("the vector lengths differ")
    except (ValueError, RecursionError) as error:
        raise StreamerError(f"{path} is not a voice print file ({error}); delete it.") from error
    if not model.has_signature(file.signature):
        raise StreamerError(
            f"{path} was made with another speaker model; use that model, or delete the file."
        )
    for group in file.channels.values():
        check_speakers([cluster.name for cluster in group])
    return {channel: [c.to_cluster() for c in group] for channel, group in file.channels.items()}


class EmbeddingCheckpoint:
    """Stores a live meeting's speaker embeddings beside its log until it ends, for `--resume`."""

    def __init__(self, path: Path, model: SpeakerModel, on_warning: Callable[[str], None]) -> None:
        self._path, self._model, self._on_warning = path, model, on_warning
        self._clusters: ChannelClusters = {}
        self._names: list[str | None] = []
        self._written_at, self._has_failed = -math.inf, False

    def update(self, clusters: ChannelClusters, now: float) -> None:
        """Write `clusters` if their names have changed, or `_CHECKPOINT_INTERVAL_S` has passed."""
        self._clusters = clusters
        names = [cluster.name for group in clusters.values() for cluster in group]
        if names != self._names or now >= self._written_at + _CHECKPOINT_INTERVAL_S:
            self._names, self._written_at = names, now
            self.write()

    def write(self) -> None:
        try:
            if self._clusters:
                write_clusters(self._path, self._model, self._clusters)
        except StreamerError as error:
            if not self._has_failed:
                self._on_warning(f"{error} After --resume, the speakers would get new numbers.")
            self._has_failed = True
