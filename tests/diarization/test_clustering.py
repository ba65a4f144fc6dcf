"""Speaker clustering, with simulated embeddings that are as noisy as real ones."""

from itertools import islice

import numpy as np
import pytest
import soxr

from streamer.audio.recording import Recording
from streamer.diarization.embedding import SpeakerEmbedding, SpeakerModel
from streamer.diarization.offline_clustering import cluster_embeddings, extract_embeddings
from streamer.diarization.online_clustering import (
    MAX_CLUSTERS,
    EmbeddedSegment,
    OnlineSpeakerClustering,
    SpeakerCluster,
)
from tests.media import SAMPLE_RATE, encode_audio


class SimulatedSpeakers:
    def __init__(self, count):
        self.rng = np.random.default_rng(0)
        room = self._draw_vector()
        self._vectors = [0.45 * room + 0.89 * self._draw_vector() for _ in range(count)]

    def _draw_vector(self):
        return self.rng.normal(size=192).astype(np.float32) / 192**0.5

    def draw_embedding(self, speaker, duration_s=1.5):
        noise = (1.5 / duration_s) ** 0.5 * self._draw_vector()
        return SpeakerEmbedding.from_vector(self._vectors[speaker] + noise, duration_s)

    def assign_turn(self, clustering, speaker, duration_s=1.5):
        """Assign two segments of `duration_s` each, and return the cluster of the first."""
        segments = [EmbeddedSegment(self.draw_embedding(speaker, duration_s), c) for c in (1, 6)]
        cluster, _ = clustering.assign_segments(segments)
        clustering.merge_duplicate(cluster)
        return cluster


@pytest.mark.parametrize("count", [1, 4])
def test_clusters_are_stable_for_hours(count):
    speakers, clustering = SimulatedSpeakers(count), OnlineSpeakerClustering()
    clusters = [speakers.assign_turn(clustering, index) for index in range(count)]
    error_count = sum(
        speakers.assign_turn(clustering, index, speakers.rng.uniform(0.4, 2)) is not clusters[index]
        for index in speakers.rng.integers(count, size=3000)
    )
    assert clustering.clusters == clusters and error_count < 15


@pytest.mark.parametrize(("speaker_count", "expected"), [(2, 2), (None, MAX_CLUSTERS)])
def test_cluster_count_is_limited(speaker_count, expected):
    speakers = SimulatedSpeakers(MAX_CLUSTERS + 5)
    clustering = OnlineSpeakerClustering(speaker_count=speaker_count)
    for index in range(MAX_CLUSTERS + 5):
        speakers.assign_turn(clustering, index, 3)
    assert len(clustering.clusters) == expected


def test_two_new_speakers_in_one_phrase_get_two_clusters():
    speakers = SimulatedSpeakers(2)
    segments = [EmbeddedSegment(speakers.draw_embedding(index), 2.0) for index in (0, 0, 1, 1)]
    path = OnlineSpeakerClustering().assign_segments(segments)
    assert path[0] is path[1] is not path[2] is path[3]


@pytest.mark.parametrize("speaker_count", [None, 2])
def test_unknown_speaker_gets_no_enrolled_name_even_if_all_are_enrolled(speaker_count):
    speakers = SimulatedSpeakers(3)
    enrolled = [
        SpeakerCluster(speakers.draw_embedding(index, 5), str(index), is_enrolled=True)
        for index in (0, 1)
    ]
    clustering = OnlineSpeakerClustering(enrolled, speaker_count)
    assert speakers.assign_turn(clustering, 0).name == "0"
    assert speakers.assign_turn(clustering, 2, 0.4).name is None


def test_enrolled_centroid_ignores_speech_assigned_only_because_of_the_limit():
    speakers = SimulatedSpeakers(2)
    ana = SpeakerCluster(sample := speakers.draw_embedding(0, 5), "Ana", is_enrolled=True)
    clustering = OnlineSpeakerClustering([ana], speaker_count=1)
    speakers.assign_turn(clustering, 0)
    updated = ana.centroid
    assert speakers.assign_turn(clustering, 1) is ana
    assert ana.centroid is updated is not sample


def test_cluster_embeddings_finds_three_speakers_and_drops_outlier():
    speakers = SimulatedSpeakers(4)
    embeddings = [speakers.draw_embedding(i, 1.2) for i in [0] * 30 + [1] * 10 + [2] * 4 + [3]]
    centroids = cluster_embeddings(embeddings, None)
    assert len(centroids) == 3
    for index, centroid in enumerate(centroids):
        assert centroid.compute_similarity(speakers.draw_embedding(index, 99)) > 0.8
    assert len(cluster_embeddings(embeddings, 2)) == 2
    assert len(cluster_embeddings(embeddings[:30], None)) == 1


@pytest.mark.parametrize(
    ("similarity", "window_count", "speaker_count", "expected"),
    [(0.55, 3, None, 1), (0.3, 3, None, 2), (0.55, 12, None, 2), (0.55, 3, 2, 2)],
)
def test_small_cluster_similar_to_a_speaker_is_dropped(
    similarity, window_count, speaker_count, expected
):
    matrix = np.random.default_rng(0).normal(size=(192, 60))
    first, orthogonal, *noises = np.linalg.qr(matrix)[0].T.astype(np.float32)
    second = similarity * first + (1 - similarity**2) ** 0.5 * orthogonal
    pairs = zip([first] * 20 + [second] * window_count, noises, strict=False)
    embeddings = [SpeakerEmbedding.from_vector(vector + noise, 1.5) for vector, noise in pairs]
    assert len(cluster_embeddings(embeddings, speaker_count)) == expected


def read_excerpt(test_data, name, duration_s):
    frames = islice(
        Recording([test_data / f"audio/{name}/room.flac"]).read_frames(), 10 * duration_s
    )
    return np.hstack([frame.samples for frame in frames])


@pytest.mark.real_data
def test_telephone_audio_has_the_speaker_count_of_its_source(test_data, voices, tmp_path):
    spectrum = np.fft.rfft(read_excerpt(test_data, "ES2004a_600", 28))
    frequencies = np.linspace(0, SAMPLE_RATE / 2, spectrum.shape[1])
    filtered = np.fft.irfft(spectrum * ((frequencies > 300) & (frequencies < 3400)))
    path = encode_audio(tmp_path / "call.wav", filtered, "pcm_mulaw", 8000)
    embeddings = extract_embeddings(Recording([path]).read_frames(), 0, SpeakerModel(voices))
    assert len(cluster_embeddings(embeddings, None)) == 3


@pytest.mark.real_data
def test_only_narrowband_embeddings_are_compensated(test_data, voices):
    wideband = read_excerpt(test_data, "IS1000a_240", 4)[0, 2 * SAMPLE_RATE :]
    narrowband = soxr.resample(soxr.resample(wideband, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE)
    model = SpeakerModel(voices)
    compensated = [model(wideband), model(narrowband)]
    model._narrowband_offset = None
    assert np.array_equal(compensated[0].mean, model(wideband).mean)
    # An uncompensated embedding, as earlier releases stored it, still identifies its speaker.
    assert 0.8 < compensated[1].mean @ model(narrowband).mean < 0.995
