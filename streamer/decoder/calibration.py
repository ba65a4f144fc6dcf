"""Confidence calibration: the probability that an act has exactly the right words and label."""

import math
from typing import NamedTuple

from msgspec import Struct


class ConfidenceFeatures(NamedTuple):
    """The decoder's scores for an act at commit time, in nats."""

    act_logit: float
    """The log odds of the act, with its total cost as a negative log probability."""
    label_logit: float
    boundary_logit: float
    cost_margin: float
    previous_boundary_logit: float
    previous_cost_margin: float
    log_length: float
    is_one_word: float


class Calibration(Struct, frozen=True):
    """A logistic regression on `ConfidenceFeatures`, fitted on development meetings."""

    slopes: tuple[float, ...]
    label_offsets: tuple[float, ...]

    def predict_probability(self, label: int, features: ConfidenceFeatures) -> float:
        logit = sum(slope * value for slope, value in zip(self.slopes, features, strict=True))
        return 0.5 + 0.5 * math.tanh((logit + self.label_offsets[label]) / 2)


def create_default_calibration(label_count: int) -> Calibration:
    return Calibration((0.0,) * len(ConfidenceFeatures._fields), (0.0,) * label_count)


def compute_logit(log_probability: float) -> float:
    """Return the log odds, clipped so that near-certain values do not dominate a regression."""
    log_probability = min(max(log_probability, -8.0), -0.005)
    return log_probability - math.log(-math.expm1(log_probability))
