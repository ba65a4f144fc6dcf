"""Splitting phrases into turns. The fake speaker model identifies a speaker by sample value."""

import numpy as np
import pytest

from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.types import SAMPLE_RATE, Phrase, Word, WordBoundaryScore
from streamer.diarization.diarizer import Diarizer, SpeakerNumbering
from streamer.diarization.embedding import SpeakerEmbedding
from streamer.diarization.online_clustering import OnlineSpeakerClustering, SpeakerCluster

WORD_S = 0.4
NO_BOUNDARY, BOUNDARY = WordBoundaryScore(-7.0, False), WordBoundaryScore(3.0, False)


def embed_samples(samples):
    histogram = np.bincount(samples.astype(int), minlength=8).astype(np.float32)
    return SpeakerEmbedding.from_vector(histogram, len(samples) / SAMPLE_RATE)


def create_enrolled(name, speaker):
    return SpeakerCluster(embed_samples(np.full(5 * SAMPLE_RATE, speaker)), name, is_enrolled=True)


class DiarizerHarness:
    def __init__(self, channels=("room",), **clusterings):
        self._channels, self._position_s = channels, 0.0
        clusterings = clusterings or {"room": OnlineSpeakerClustering()}
        self._diarizer = Diarizer(embed_samples, channels, clusterings)
        self._numbering = SpeakerNumbering(self._diarizer.reserved_ids)

    def split_phrase(self, *acts, channel="room", is_noise=False):
        """Return each turn's published ID, word count and `speaker_change_follows`.

        An act lists the speaker of each word. `is_noise` means that the second pass rejects it.
        """
        speakers = [speaker for act in acts for speaker in act]
        samples = np.repeat(speakers, round(WORD_S * SAMPLE_RATE)).astype(np.float32)
        start, index = self._position_s, self._channels.index(channel)
        chunk = SpeechChunk(index, round(start * SAMPLE_RATE), samples, None, True)
        self._diarizer.accept_audio(chunk)
        starts = (start + WORD_S * np.arange(len(speakers))).tolist()
        words = tuple(Word("word", at, at + WORD_S) for at in starts)
        end = words[-1].end
        self._position_s = end + 1
        scores = tuple(s for act in acts for s in [*[NO_BOUNDARY] * (len(act) - 1), BOUNDARY])
        phrase = Phrase(channel, start, end, words, start, end, boundary_scores=scores)
        return [
            (
                self._numbering.number_phrase(turn, has_words=not is_noise),
                len(turn.words),
                turn.speaker_change_follows,
            )
            for turn in self._diarizer.split_phrase(phrase)
        ]

    def identify_wordless(self, speaker):
        """Return the published ID of a segment in which only the second pass finds words."""
        start, samples = self._position_s, np.full(SAMPLE_RATE, speaker, np.float32)
        self._diarizer.accept_audio(SpeechChunk(0, round(start * SAMPLE_RATE), samples, None, True))
        (turn,) = self._diarizer.split_phrase(
            Phrase("room", start, start + 1, (), start, start + 1)
        )
        return self._numbering.number_phrase(turn, has_words=True)

    def identify_speakers(self, *speakers):
        """Return the published ID of one phrase by each of `speakers`."""
        return [turn[0] for speaker in speakers for turn in self.split_phrase([speaker] * 4)]


def test_speaker_changes_at_act_boundary_but_not_inside_act():
    harness = DiarizerHarness()
    assert harness.split_phrase([1] * 4, [2] * 4) == [("room-1", 4, True), ("room-2", 4, False)]
    assert harness.split_phrase([1, 1, 2, 1, 1]) == [("room-1", 5, False)]


def test_long_act_is_split_at_clear_speaker_change():
    harness = DiarizerHarness()
    harness.split_phrase([1] * 4, [2] * 4)
    assert [turn[0] for turn in harness.split_phrase([1] * 8 + [2] * 8)] == ["room-1", "room-2"]


def test_rejected_noise_gets_no_number():
    harness = DiarizerHarness()
    harness.split_phrase([5] * 3, is_noise=True)
    assert harness.split_phrase([1] * 4) == [("room-1", 4, False)]


def test_backchannel_that_resembles_rejected_noise_adds_no_speaker():
    harness = DiarizerHarness()
    harness.split_phrase([1] * 4)
    harness.split_phrase([5] * 3, is_noise=True)
    assert harness.identify_wordless(5) == "room-1"


def test_short_noise_does_not_count_towards_speaker_count():
    harness = DiarizerHarness(room=OnlineSpeakerClustering(speaker_count=2))
    harness.split_phrase([5], is_noise=True)
    assert harness.identify_speakers(1, 2, 1, 2) == ["room-1", "room-2"] * 2


def test_replacing_a_published_short_cluster_does_not_exceed_speaker_count():
    harness = DiarizerHarness(room=OnlineSpeakerClustering(speaker_count=2))
    assert harness.split_phrase([5]) == [("room-1", 1, False)]
    assert harness.identify_speakers(1, 2) == ["room-2", "room-1"]
    assert {*harness.identify_speakers(3, 5, 1, 2)} == {"room-1", "room-2"}


@pytest.mark.parametrize(
    ("speakers", "expected"), [((1, 2), ["Ana", "Ben"]), ((1, 3, 2), ["Ana", "room-1", "Ben"])]
)
def test_short_noise_does_not_exclude_an_enrolled_speaker(speakers, expected):
    enrolled = [create_enrolled("Ana", 1), create_enrolled("Ben", 2)]
    harness = DiarizerHarness(room=OnlineSpeakerClustering(enrolled, len(speakers)))
    harness.split_phrase([5], is_noise=True)
    assert harness.identify_speakers(*speakers) == expected


def test_id_that_is_a_channel_name_is_skipped():
    assert DiarizerHarness(("room", "room-1")).identify_speakers(1) == ["room-2"]


def test_enrolled_speaker_is_bound_to_one_channel():
    channels = ("room", "call")
    clusterings = {name: OnlineSpeakerClustering([create_enrolled("Ana", 1)]) for name in channels}
    harness = DiarizerHarness(channels, **clusterings)
    assert harness.split_phrase([1] * 4) == [("Ana", 4, False)]
    assert harness.split_phrase([1] * 4, channel="call") == [("call-1", 4, False)]
