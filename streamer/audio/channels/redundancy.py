"""Detects redundant channels: empty ones, and copies or mixes of other channels.

A channel is redundant only while a mixing model fits it. Each model is tested to the end of the
recording, so a single unexplained word makes the channel a speaker. Only the windows that refuted a
model are retained, as evidence for refitting. Reading stops once every channel is a speaker.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from streamer.audio.channels.mixing_model import (
    AnalysisWindow,
    MixingModel,
    fit_mixing_model,
    iter_windows,
)
from streamer.core.types import Samples

_MIN_CONCLUSIVE_POWER = 10 ** (-35 / 10)
"""A quieter signal may have contained only rustle, which codecs do not preserve."""
_RETEST_POWER_RATIO = 10
_FAINT_COPY_POWER_RATIO = 1 / 60
_LATE_COPY_SAMPLES = 1600
"""Exceeds any codec's delay."""
_BASE_EVIDENCE_WINDOWS = 12
"""The evidence is limited to this many windows, plus two per channel."""


class ChannelPrior(NamedTuple):
    """What a channel's file name and header indicate, before its audio is analyzed."""

    duration_s: float = math.inf
    is_speaker: bool = False
    is_call_mix: bool = False
    """A conferencing application's mix, processed separately from the speakers' tracks."""
    penalty: int = 0
    """Among copies, the channel with the lowest penalty is retained."""


def find_redundant_channels(
    chunks: Iterable[Samples], priors: Sequence[ChannelPrior]
) -> dict[int, list[int]]:
    """Map each redundant row of `chunks` to its source rows; an empty channel has none."""
    detector = _RedundancyDetector(priors)
    for window in iter_windows(chunks, [prior.duration_s for prior in priors]):
        detector.process_window(window)
        if detector.is_finished:
            break
    return {
        row: [component.row for component in model.components]
        for row, model in detector.redundant.items()
    }


class _RedundancyDetector:
    def __init__(self, priors: Sequence[ChannelPrior]) -> None:
        self._priors, self._rows = priors, range(len(priors))
        self._evidence: list[AnalysisWindow] = []
        self._speaker_powers = {row: math.inf for row in self._rows if priors[row].is_speaker}
        """Rows that no model fits, each with its peak power when that was determined."""
        self.redundant = {
            row: MixingModel() for row in self._rows if row not in self._speaker_powers
        }

    @property
    def is_finished(self) -> bool:
        return (
            not self.redundant
            and min(self._speaker_powers.values(), default=0) >= _MIN_CONCLUSIVE_POWER
        )

    def process_window(self, window: AnalysisWindow) -> None:
        retest_rows = [
            row for row, model in self.redundant.items() if not model.fits_window(row, window)
        ]
        if len(self._evidence) >= _BASE_EVIDENCE_WINDOWS + 2 * len(self._rows):
            for row in retest_rows:
                self._speaker_powers[row] = math.inf
                del self.redundant[row]
            return
        for row, power in list(self._speaker_powers.items()):
            if (
                power < _MIN_CONCLUSIVE_POWER
                and window.get_peak_power(row) > _RETEST_POWER_RATIO * power
            ):
                retest_rows.append(row)
                del self._speaker_powers[row]
        if retest_rows:
            self._evidence.append(window)
            self._refit_models()
            if all(
                self._speaker_powers.get(row, 0) >= _MIN_CONCLUSIVE_POWER for row in retest_rows
            ):
                self._evidence.pop()  # Every row that the window refuted is conclusively a speaker.

    def _refit_models(self) -> None:
        peaks = [max(window.get_peak_power(row) for window in self._evidence) for row in self._rows]
        retained_rows, models = set(self._rows), {}
        for row in sorted(retained_rows - self._speaker_powers.keys()):
            if model := self._fit_model(row, retained_rows):
                models[row] = model
            else:
                self._speaker_powers[row] = peaks[row]

        def get_removal_priority(row: int) -> tuple[int, ...]:
            model = models[row]
            is_faint = any(
                peaks[row] < _FAINT_COPY_POWER_RATIO * peaks[component.row]
                for component in model.components
            )
            is_late = any(component.lag > _LATE_COPY_SAMPLES for component in model.components)
            return model.is_mix, is_faint, is_late, self._priors[row].penalty, row

        # Copies model each other, so they are removed one at a time.
        self.redundant = {}
        while models:
            retained_rows.remove(removed_row := max(models, key=get_removal_priority))
            self.redundant[removed_row] = models.pop(removed_row)
            for row in [row for row in models if not models[row].uses_only(retained_rows)]:
                if model := self._fit_model(row, retained_rows):
                    models[row] = model
                else:
                    del models[row]
        for row in [
            row for row in self.redundant if not self.redundant[row].uses_only(retained_rows)
        ]:
            if model := self._fit_model(row, retained_rows):
                self.redundant[row] = model
            else:
                retained_rows.add(row)
                del self.redundant[row]

    def _fit_model(self, row: int, source_rows: set[int]) -> MixingModel | None:
        is_loose = self._priors[row].is_call_mix
        return fit_mixing_model(row, sorted(source_rows - {row}), self._evidence, is_loose)
