"""Estimates the `dbn` scorer: factored language models, boundary costs and prosody mixtures."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamer.core.labels import TagSet
from streamer.corpora.base import LabeledMeeting
from streamer.decoder.prosody import (
    Lexicon,
    MeetingWordStatistics,
    SpeakerProsody,
    compute_log_duration,
)
from streamer.decoder.scorers.backoff import BOUNDARY_WORD_ID, UNKNOWN_WORD_ID, build_word_ids
from streamer.decoder.scorers.dbn import (
    BLOCK_COUNT,
    BLOCK_WORDS,
    DBN_ACT_LENGTHS,
    GaussianMixture,
    PendingWordBuffer,
)
from streamer.decoder.timeline import generate_steps
from streamer.training.ngram import (
    Sentence,
    WordTable,
    build_vocabulary,
    build_word_table,
    compute_conditional_costs,
    count_indices,
    count_ngrams,
    fit_backoff_level,
    iterate_sentences,
)
from streamer.training.prosody import Floats

_PAPER_WEIGHTS = {"own": 0.585, "other": 0.027, "text": 0.388}
_COMMON_WORD_COUNT = 1000
_ENDING_PRIOR_STRENGTH, _COMPONENT_PRIOR_STRENGTH = 20, 30
_MIN_ACOUSTIC_WORDS = 2000
_MAX_COMPONENTS, _MAX_MIXTURE_ROWS, _EM_ITERATIONS = 32, 20_000, 15
_VARIANCE_FLOOR = 0.03
"""Relative to the global variance. Pauses cluster at 0 and at the cap, where it would collapse."""


def get_paper_weights(sources: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return the weights of the paper's four configurations, normalized over `sources`."""
    total = sum(_PAPER_WEIGHTS[source] for source in sources)
    normalized = {source: round(_PAPER_WEIGHTS[source] / total, 4) for source in sources}
    configurations = {
        "flm": {"own": 1.0},
        "iflm1": dict.fromkeys(sources, round(1 / len(sources), 4)),
        "iflm2": normalized,
        "hybrid": {**normalized, "hybrid": 1.0},
    }
    return {name: {**weights, "prosody": 1.0} for name, weights in configurations.items()}


def fit_dbn(
    meetings: Sequence[LabeledMeeting], tags: TagSet, unlabeled: Mapping[str, Sequence[Sentence]]
) -> dict[str, NDArray[Any]]:
    """Return the arrays of the model file. Each text in `unlabeled` adds a language model."""
    sentences, label_count = list(iterate_sentences(meetings, tags)), len(tags.labels)
    vocabulary = build_vocabulary(chain(sentences, *unlabeled.values()))
    word_ids = build_word_ids(vocabulary)
    words = build_word_table(sentences, word_ids)
    lexicon = _fit_lexicon(meetings, words, len(word_ids) + 2)
    label_trigrams = count_indices(
        (label_count + 1, label_count + 1, label_count), *words.labels[words.positions == 0].T
    )
    arrays = {
        "vocabulary": np.array(vocabulary),
        "discourse": compute_conditional_costs(label_trigrams, levels=2),
        "word_endings": _fit_word_ending_costs(words, label_count),
        "boundary": _fit_boundary_costs(words, label_count),
        **{f"lexicon.{name}": np.array(x, np.float32) for name, x in lexicon._asdict().items()},
        **_fit_factored_model("own", words, label_count),
        **_fit_prosody_mixtures(meetings, tags, word_ids, lexicon),
    }
    for name, text in unlabeled.items():
        words = build_word_table([Sentence(sentence.tokens) for sentence in text], word_ids)
        arrays |= _fit_factored_model(name, words, label_count=1)
    return arrays


def _fit_factored_model(name: str, words: WordTable, label_count: int) -> dict[str, NDArray[Any]]:
    block, is_first = (
        np.minimum(words.positions // BLOCK_WORDS, BLOCK_COUNT - 1),
        words.positions == 0,
    )
    column = block * label_count + words.labels[:, 2]
    bigrams = count_ngrams(
        np.where(is_first, BOUNDARY_WORD_ID, np.roll(words.ids, 1)), words.ids, column
    )
    # Lower levels use continuation counts. A first word has no context, and keeps its raw count.
    has_context = bigrams.context != BOUNDARY_WORD_ID
    ids = np.concatenate([bigrams.word[has_context], words.ids[is_first]])
    columns = np.concatenate([bigrams.column[has_context], column[is_first]])
    by_act = count_ngrams(np.zeros_like(ids), ids, columns)
    by_block = count_ngrams(by_act.context, by_act.word, by_act.column // label_count)
    return {
        f"{name}.acts": np.array(label_count),
        **fit_backoff_level(f"{name}.previous", bigrams),
        **fit_backoff_level(f"{name}.act", by_act),
        **fit_backoff_level(f"{name}.block", by_block),
    }


def _fit_boundary_costs(words: WordTable, label_count: int) -> NDArray[np.float32]:
    """Return -log p(E | previous act, act, counters). Only the first block uses the counter C."""
    positions = np.arange(DBN_ACT_LENGTHS)
    bins = np.where(positions < BLOCK_WORDS, positions, BLOCK_WORDS - 1 + positions // BLOCK_WORDS)
    counts = count_indices(
        (label_count + 1, label_count, int(bins[-1]) + 1, 2),
        *words.labels[:, 1:].T,
        bins[np.minimum(words.positions, DBN_ACT_LENGTHS - 1)],
        words.is_last.astype(int),
    )
    return compute_conditional_costs(counts, levels=3)[:, :, bins].astype(np.float32)


def _fit_word_ending_costs(words: WordTable, label_count: int) -> NDArray[np.float16]:
    """Return a common word's offset to the cost of E, as [word, is not first, E, label]."""
    is_common = words.ids < _COMMON_WORD_COUNT
    indices = np.array([words.ids, words.positions > 0, words.is_last, words.labels[:, 2]])
    counts = count_indices((_COMMON_WORD_COUNT, 2, 2, label_count), *indices[:, is_common])
    baseline = count_indices((2, 2, label_count), *indices[1:]) + 1
    baseline /= baseline.sum(1, keepdims=True)
    # Under a label where a word is rare, the prior is its effect over all labels.
    expected = (counts.sum(2, keepdims=True) * baseline).sum(3, keepdims=True)
    prior = baseline * (counts.sum(3, keepdims=True) + 1) / (expected + 1)
    smoothed = counts + _ENDING_PRIOR_STRENGTH * prior / prior.sum(2, keepdims=True)
    costs: Floats = np.log(baseline * smoothed.sum(2, keepdims=True) / smoothed)
    return costs.astype(np.float16)


def _fit_lexicon(meetings: Sequence[LabeledMeeting], words: WordTable, size: int) -> Lexicon:
    acts = (act for meeting in meetings for act in meeting.acts)
    durations = np.array([compute_log_duration(w.end - w.start) for act in acts for w in act.words])
    counts = np.bincount(words.ids, minlength=size)
    # The prior is the mean over word types, which rare words dominate.
    prior_duration = np.average(durations, weights=1 / counts[words.ids])
    mean_durations = (np.bincount(words.ids, durations, size) + prior_duration) / (counts + 1)
    return Lexicon(((counts + 1) / (counts + 1).sum()).tolist(), mean_durations.tolist())


def _extract_prosody_rows(
    meeting: LabeledMeeting, tags: TagSet, word_ids: Mapping[str, int], lexicon: Lexicon
) -> Iterator[tuple[float, ...]]:
    """Yield (is not first in its act, is last, label, *prosodic features) for each word."""
    statistics, word_counts = MeetingWordStatistics(lexicon), Counter[str]()
    states = {
        speaker: (SpeakerProsody(statistics), PendingWordBuffer(), [-1, *words.act_indices, -1])
        for speaker, words in meeting.words_by_speaker.items()
    }
    for speaker, _, observation in generate_steps(meeting.generate_updates()):
        prosody, buffer, act_indices = states[speaker]
        if released := buffer.accept_observation(observation):
            word, pause_s = released
            before, act, after = act_indices[word_counts[speaker] : word_counts[speaker] + 3]
            word_counts[speaker] += 1
            features = prosody.extract_features(
                word, word_ids.get(word.token, UNKNOWN_WORD_ID), pause_s
            )
            yield before == act, act != after, tags.labels.index(meeting.acts[act].label), *features


def _fit_prosody_mixtures(
    meetings: Sequence[LabeledMeeting], tags: TagSet, word_ids: Mapping[str, int], lexicon: Lexicon
) -> dict[str, NDArray[Any]]:
    rows = np.array(
        [r for m in meetings for r in _extract_prosody_rows(m, tags, word_ids, lexicon)]
    )
    (is_not_first, is_last, label), features = rows[:, :3].T.astype(int), rows[:, 3:]
    is_too_sparse = np.isfinite(features).sum(0) < min(_MIN_ACOUSTIC_WORDS, len(features) // 2)
    features[:, is_too_sparse] = np.nan
    arrays: dict[str, NDArray[Any]] = {}
    for outcome, mask in (("stay", is_last == 0), ("close", is_last == 1)):
        mixture = fit_mixture(features[mask])
        prior = _COMPONENT_PRIOR_STRENGTH * np.exp(mixture.log_weights)
        weights = np.tile(prior, (2, len(tags.labels), 1))
        for batch in np.array_split(np.flatnonzero(mask), mask.sum() // 10_000 + 1):
            responsibilities = _compute_responsibilities(mixture, features[batch])
            np.add.at(weights, (is_not_first[batch], label[batch]), responsibilities)
        arrays |= {f"{outcome}.{name}": array for name, array in mixture._asdict().items()}
        arrays[f"{outcome}.label_shares"] = weights / weights.sum(-1, keepdims=True)
    return arrays


def _compute_responsibilities(mixture: GaussianMixture, rows: Floats) -> Floats:
    """Return p(component | row)."""
    log_joint = mixture.compute_component_log_densities(rows)
    joint = np.exp(log_joint - log_joint.max(1, keepdims=True))
    return np.asarray(joint / joint.sum(1, keepdims=True))


def _run_em_step(mixture: GaussianMixture, rows: Floats, min_variance: Floats) -> GaussianMixture:
    """A NaN contributes nothing to its feature's statistics."""
    responsibilities = _compute_responsibilities(mixture, rows)
    values, mass = np.nan_to_num(rows), responsibilities.T @ ~np.isnan(rows) + 1e-9
    means = responsibilities.T @ values / mass
    return GaussianMixture(
        np.log(responsibilities.mean(0) + 1e-12),
        np.where(np.isnan(mixture.means), np.nan, means),
        np.maximum(responsibilities.T @ values**2 / mass - means**2, min_variance),
    )


def fit_mixture(rows: Floats) -> GaussianMixture:
    """Fit a mixture to `rows`, where NaN is missing. Split all components while BIC improves."""
    rng = np.random.default_rng(0)
    # The most complete rows come first, so that subsampling does not discard scarce audio.
    rows = rng.permutation(rows)
    rows = rows[np.argsort(np.isnan(rows).sum(1), kind="stable")[:_MAX_MIXTURE_ROWS]]
    masked = np.ma.masked_invalid(rows)
    variance = masked.var(0).filled(1.0) + 1e-6
    best = GaussianMixture(np.zeros(1), masked.mean(0).filled(np.nan)[None], variance[None])

    def compute_bic(mixture: GaussianMixture) -> float:
        parameter_count = 2 * np.isfinite(mixture.means).sum() + len(mixture.means) - 1
        return float(
            parameter_count * math.log(len(rows)) - 2 * mixture.compute_log_density(rows).sum()
        )

    while len(best.means) < _MAX_COMPONENTS:
        offset = 0.5 * np.sqrt(best.variances) * rng.standard_normal(best.means.shape)
        candidate = GaussianMixture(
            np.tile(best.log_weights, 2) - math.log(2),
            np.concatenate([best.means + offset, best.means - offset]),
            np.tile(best.variances, (2, 1)),
        )
        for _ in range(_EM_ITERATIONS):
            candidate = _run_em_step(candidate, rows, _VARIANCE_FLOOR * variance)
        if compute_bic(candidate) >= compute_bic(best):
            break
        best = candidate
    return best
