"""Word normalization, prosodic features, and Gaussian mixtures."""

import math

import numpy as np
import pytest

from streamer.core.text import normalize_word
from streamer.core.types import NO_ACOUSTICS, Word
from streamer.decoder.prosody import Lexicon, MeetingWordStatistics, SpeakerProsody
from streamer.decoder.scorers.dbn import GaussianMixture
from streamer.decoder.timeline import WordObservation
from streamer.training.dbn import fit_mixture


@pytest.mark.parametrize(
    "spellings",
    [
        "o_k okay OK O.K., 'kay",
        "mm-hmm mhm Mm-hmm.",
        "t_v_ TV t.v.",
        "uh-huh uhhuh",
        "don't Don\u2019t",
    ],
)
def test_normalize_word_maps_spelling_variants_to_one_token(spellings):
    assert len({normalize_word(word) for word in spellings.split()}) == 1


def test_relevance_increases_with_count_and_pause_is_capped():
    prosody = SpeakerProsody(MeetingWordStatistics(Lexicon([0.9999, 0.0001], [-1.0, -1.0])))
    observation = WordObservation(Word("x", 0, 0.35), "x", 0, NO_ACOUSTICS, None)
    first, second = (
        prosody.extract_features(observation, 1, 1.0),
        prosody.extract_features(observation, 1, 60.0),
    )
    assert 0 < first.relevance < second.relevance
    assert first.pause == second.pause
    assert math.isnan(first.f0_mean)


def test_mixture_selects_component_count_and_marginalizes_missing_features():
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 1, (4000, 2)) + 6 * rng.integers(2, size=(4000, 1))
    rows[::2, 1] = np.nan
    mixture = fit_mixture(rows)
    assert np.sort(mixture.means[:, 1]) == pytest.approx([0, 6], abs=0.2)
    marginal = GaussianMixture(mixture.log_weights, mixture.means[:, :1], mixture.variances[:, :1])
    assert mixture.compute_log_density(np.array([1.0, np.nan])) == pytest.approx(
        marginal.compute_log_density(np.array([1.0]))
    )
