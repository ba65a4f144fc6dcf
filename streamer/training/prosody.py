"""Fits the pitch and energy term by logistic regression. A few minutes of audio suffice."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamer.core.labels import is_question
from streamer.corpora.base import LabeledMeeting
from streamer.decoder.prosody import PAUSE_CAP_S, compute_log_duration
from streamer.decoder.scorers.model import PitchEnergyTerm, Slopes, encode_acoustics

logger = logging.getLogger(__name__)

type Floats = NDArray[np.float64]

_CANDIDATE_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
_RIDGE = 5.0
_MAX_FOLDS = 20
_TARGET_COUNT, _TIMING_FEATURE_COUNT, _ACOUSTIC_FEATURE_COUNT = 2, 3, 4


def fit_logistic(inputs: Floats, targets: Floats, ridge: float) -> Floats:
    """Return the coefficients, by Newton's method. For an intercept, add a column of ones."""
    slopes = np.zeros(inputs.shape[1])
    for _ in range(25):
        predicted = 0.5 + 0.5 * np.tanh(inputs @ slopes / 2)
        hessian = (inputs.T * predicted * (1 - predicted)) @ inputs + ridge * np.eye(len(slopes))
        slopes += np.linalg.solve(hessian, inputs.T @ (targets - predicted) - ridge * slopes)
    return slopes


def _compute_log_loss(logits: Floats, targets: Floats) -> float:
    return float(np.logaddexp(0, np.where(targets, -logits, logits)).sum())


def _extract_rows(meeting: LabeledMeeting) -> Floats:
    """Return (is last, is in a question, *timing features, *acoustic features) for each word."""
    rows = []
    for speaker, (words, act_indices) in meeting.words_by_speaker.items():
        # A speaker's final word is excluded, as it may be last only because the audio ends.
        for word, next_word, act, next_act in zip(
            words, words[1:], act_indices, act_indices[1:], strict=False
        ):
            if (acoustics := meeting.acoustics.get((speaker, word))) is not None:
                log_pause = math.log(min(max(next_word.start - word.end, 0), PAUSE_CAP_S) + 0.05)
                targets = [act != next_act, is_question(meeting.acts[act].label)]
                timing = [1.0, log_pause, compute_log_duration(word.end - word.start)]
                rows.append([*targets, *timing, *encode_acoustics(acoustics)])
    column_count = _TARGET_COUNT + _TIMING_FEATURE_COUNT + _ACOUSTIC_FEATURE_COUNT
    return np.array(rows, float).reshape(-1, column_count)


def _fit_term(rows: Floats, folds: Floats, target_index: int) -> tuple[Slopes, float]:
    """Return the acoustic coefficients, and their cross-validated weight.

    Timing is a covariate that is then dropped, so the term adds only what timing does not explain.
    """
    inputs, targets = rows[:, _TARGET_COUNT:], rows[:, target_index]
    losses = np.zeros(len(_CANDIDATE_WEIGHTS))
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        slopes = fit_logistic(inputs[~is_held_out], targets[~is_held_out], _RIDGE)
        timing, acoustic = np.split(inputs[is_held_out] * slopes, [_TIMING_FEATURE_COUNT], 1)
        losses += [
            _compute_log_loss(timing.sum(1) + weight * acoustic.sum(1), targets[is_held_out])
            for weight in _CANDIDATE_WEIGHTS
        ]
    logger.info(
        "Held-out loss at weights %s on %d words: %s",
        _CANDIDATE_WEIGHTS,
        len(rows),
        losses.round(1),
    )
    slopes = fit_logistic(inputs, targets, _RIDGE)[_TIMING_FEATURE_COUNT:]
    return tuple(slopes.round(3).tolist()), _CANDIDATE_WEIGHTS[int(losses.argmin())]


def fit_pitch_energy(meetings: Sequence[LabeledMeeting]) -> PitchEnergyTerm | None:
    """Cross-validate over `meetings`. Return None if fewer than two have audio."""
    tables = [rows for m in meetings if m.acoustics and len(rows := _extract_rows(m))]
    if len(tables) < 2:
        return None
    rows = np.concatenate(tables)
    folds = np.concatenate([np.full(len(t), index % _MAX_FOLDS) for index, t in enumerate(tables)])
    is_last = rows[:, 0] > 0
    boundary, boundary_weight = _fit_term(rows, folds, target_index=0)
    question, question_weight = _fit_term(rows[is_last], folds[is_last], target_index=1)
    return PitchEnergyTerm(boundary, question, boundary_weight, question_weight, len(rows))
