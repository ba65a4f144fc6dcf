"""Merges each channel's consecutive non-English phrases into `gap` events."""

from collections.abc import Iterable

from streamer.core.events import NOT_ENGLISH
from streamer.core.types import AudioGap, RecognitionUpdate, SecondPassResult

_TIMEOUT_S = 15.0
"""A gap is closed this long after its last phrase. It exceeds the duration of most phrases."""


class LanguageGaps:
    """Reads only logged updates, so that replaying a log produces the same gaps."""

    def __init__(self) -> None:
        self._open_gaps: dict[str, AudioGap] = {}
        self.non_english_channels: set[str] = set()
        """The channels whose latest speech was not English."""

    def apply_update(self, update: RecognitionUpdate | SecondPassResult) -> list[AudioGap]:
        """Return the gaps that `update` opens or closes. Its words must be final."""
        channel = update.speaker
        if update.not_english is None:
            if not update.words:
                return []
            self.non_english_channels.discard(channel)
            return self.close_gaps([channel])
        self.non_english_channels.add(channel)
        start, end = update.not_english
        if gap := self._open_gaps.get(channel):
            self._open_gaps[channel] = gap._replace(end=end)
            return []
        # Released clients reject a new `reason`, so `cause` qualifies an existing one.
        self._open_gaps[channel] = AudioGap(channel, start, end, "damaged", True, NOT_ENGLISH)
        return [self._open_gaps[channel]]

    def close_expired_gaps(self, now: float) -> list[AudioGap]:
        gaps = self._open_gaps.items()
        return self.close_gaps([channel for channel, gap in gaps if now - gap.end > _TIMEOUT_S])

    def close_gaps(self, channels: Iterable[str] | None = None) -> list[AudioGap]:
        """Close the open gaps of `channels`, or all of them."""
        selected = [*self._open_gaps] if channels is None else channels
        gaps = [self._open_gaps.pop(channel, None) for channel in selected]
        return [gap._replace(ongoing=False) for gap in gaps if gap]
