"""Detects room microphones among close microphones from their power envelopes.

A room microphone picks up every speaker more strongly than the other signals do, and has no speech
that is louder than theirs. Reverberation changes the waveform, so `redundancy` does not detect it.
"""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from streamer.audio.channels.envelopes import (
    Mask,
    detect_speech,
    dilate_mask,
    estimate_noise,
    find_runs,
    find_shared_sound,
    iter_envelope_prefixes,
)
from streamer.audio.frames import Frame
from streamer.core.types import Samples

_MIN_SPEAKER_CHUNKS, _MIN_TOTAL_CHUNKS = 10, 50
_MIN_CHUNKS_TO_RULE_OUT = 150
_MAX_CHUNKS_TO_RULE_OUT = 4800
_MIN_AUDIBLE_SNR = 3
_MIN_AUDIBLE_SHARE = 0.8
_MIN_CROSSTALK_RATIO, _MIN_FAINT_CROSSTALK_RATIO = 10 ** (8 / 10), 10 ** (30 / 10)
"""A room microphone's coupling to a speaker, over the lowest coupling of any other signal."""
_MAX_SNR_RATIO = 2
"""A signal with a higher SNR than the speakers' is itself the close microphone."""
_MAX_CROSSTALK = 10 ** (-4 / 10)
_DEFAULT_CROSSTALK = 10 ** (-18 / 10)
"""Assumed where no third signal shows the crosstalk."""
_MIN_EXCESS = 10
"""Of a chunk's power, over the power that the other signals predict."""
_MIN_CLOSE_SPEECH_GAIN = 3
_MAX_ROOM_GAIN = 3
_MARGIN_CHUNKS = 3
_MIN_SOUND_CHUNKS, _MIN_UTTERANCE_CHUNKS = 2, 6
_MAX_DROPOUT_CHUNKS, _MAX_DROPOUT_SHARE = 20, 0.05
"""What speech separation may drop from its tracks: in one interval, and of all speech."""


class RoomMicrophone(NamedTuple):
    unique_chunks: list[range]
    """The intervals in which it has sound that the other signals lack."""
    has_unique_speech: bool
    """`unique_chunks` probably contain speech, so the signal is unmuted within them."""


def find_room_microphones(
    frames: Iterable[Frame], named_rows: Set[int]
) -> dict[int, RoomMicrophone]:
    """Reading stops early unless a row is a candidate. `named_rows` are never candidates."""
    microphones: dict[int, RoomMicrophone] = {}
    for envelopes in iter_envelope_prefixes(frames):
        microphones, has_candidate = _classify_rows(envelopes, named_rows)
        speech_chunk_count = np.any([detect_speech(envelope) for envelope in envelopes], 0).sum()
        if not has_candidate and (
            speech_chunk_count >= _MIN_CHUNKS_TO_RULE_OUT
            or envelopes.shape[1] >= _MAX_CHUNKS_TO_RULE_OUT
        ):
            break
    return microphones


def _classify_rows(
    envelopes: Samples, named_rows: Set[int]
) -> tuple[dict[int, RoomMicrophone], bool]:
    """Return the room microphones, and whether any row picks up every speaker."""
    rows, microphones = set(range(len(envelopes))), dict[int, RoomMicrophone]()
    is_shared = find_shared_sound(envelopes)
    # A headset also follows a room microphone, so the lowest dynamic range is tried first.
    low, high = np.percentile(envelopes, [10, 99], axis=1)
    for row in sorted(rows - named_rows, key=lambda row: high[row] / low[row]):
        others = sorted(rows - microphones.keys() - {row})
        if not is_shared[row, others].any():
            continue
        signals = envelopes[row], envelopes[others], _find_turns(envelopes[others])
        if not _picks_up_every_speaker(*signals):
            continue
        if not (microphone := _find_unique_sound(*signals)):
            return microphones, True
        microphones[row] = microphone
    return microphones, bool(microphones)


def _find_turns(envelopes: Samples) -> list[Mask]:
    """Flag, for each row, the chunks in which it has speech and is the loudest."""
    loudest = envelopes.argmax(0)
    return [detect_speech(envelope) & (loudest == row) for row, envelope in enumerate(envelopes)]


def _estimate_coupling(envelope: Samples, others: Samples, turns: Sequence[Mask]) -> float:
    """Return the median power of `envelope` relative to that of the row whose turn it is."""
    ratios = [envelope[turn] / other[turn] for other, turn in zip(others, turns, strict=True)]
    return float(np.median(np.hstack(ratios)))


def _picks_up_every_speaker(envelope: Samples, others: Samples, turns: Sequence[Mask]) -> bool:
    noise = estimate_noise(envelope)
    is_audible, is_any_turn = envelope > _MIN_AUDIBLE_SNR * noise, np.any(turns, 0)
    if is_any_turn.sum() < _MIN_TOTAL_CHUNKS or is_audible[is_any_turn].mean() < _MIN_AUDIBLE_SHARE:
        return False
    crosstalk_ratios, snr_ratios = [], []
    for row, turn in enumerate(turns):
        if turn.sum() < _MIN_SPEAKER_CHUNKS:
            continue
        if is_audible[turn].mean() < 0.5:
            return False
        crosstalks = np.median(np.delete(others, row, 0)[:, turn] / others[row, turn], 1)
        coupling = np.median(envelope[turn] / others[row, turn])
        crosstalk_ratios.append(coupling / min(crosstalks, default=_DEFAULT_CROSSTALK))
        snr_ratios.append(coupling * estimate_noise(others[row]) / noise)
    if not snr_ratios or np.median(snr_ratios) > _MAX_SNR_RATIO:
        return False
    is_faint = _estimate_coupling(envelope, others, turns) < _DEFAULT_CROSSTALK
    min_ratio = _MIN_FAINT_CROSSTALK_RATIO if is_faint else _MIN_CROSSTALK_RATIO
    return bool(np.median(np.log(crosstalk_ratios)) > np.log(min_ratio))


def _find_unique_sound(
    envelope: Samples, others: Samples, turns: Sequence[Mask]
) -> RoomMicrophone | None:
    """Return None if the sound that `others` lack shows `envelope` to be a close microphone."""
    predicted = np.zeros_like(envelope)
    for other, turn in zip(others, turns, strict=True):
        if turn.any():
            coupling = np.median(envelope[turn] / other[turn])
            predicted += coupling * np.maximum(other - 2 * estimate_noise(other), 0)
    # A headset's own speech reaches the others as crosstalk, which must not predict it.
    other_snrs = others / np.percentile(others, 5, axis=1, keepdims=True)
    predicted = np.minimum(predicted, _MAX_ROOM_GAIN * others.max(0))
    predicted = np.minimum(predicted, estimate_noise(envelope) * other_snrs.max(0))
    sliding_window = np.lib.stride_tricks.sliding_window_view
    predicted = sliding_window(np.pad(predicted, _MARGIN_CHUNKS), 2 * _MARGIN_CHUNKS + 1).max(1)
    is_unique = detect_speech(envelope) & (envelope > _MIN_EXCESS * predicted)
    intervals = [
        run
        for run in find_runs(dilate_mask(is_unique, _MARGIN_CHUNKS))
        if is_unique[run].sum() >= _MIN_SOUND_CHUNKS
    ]
    if not intervals:
        return RoomMicrophone([], False)
    unique_powers = np.hstack([envelope[run][is_unique[run]] for run in intervals])
    is_picked_up = np.any(turns, 0) & ~dilate_mask(is_unique, _MARGIN_CHUNKS)
    if not is_picked_up.any():
        return None
    picked_up_power = np.percentile(envelope[is_picked_up], 75)
    is_close = np.percentile(unique_powers, 75) > _MIN_CLOSE_SPEECH_GAIN * picked_up_power
    is_other_audible = np.any([other > _MIN_EXCESS * estimate_noise(other) for other in others], 0)
    max_dropout_count = max(_MAX_DROPOUT_CHUNKS, _MAX_DROPOUT_SHARE * np.any(turns, 0).sum())
    has_utterance = len(unique_powers) > max_dropout_count or any(
        is_unique[run].sum()
        >= (_MAX_DROPOUT_CHUNKS if is_other_audible[run].any() else _MIN_UTTERANCE_CHUNKS)
        for run in intervals
    )
    # At a coupling that crosstalk can reach, a short sound may be a headset wearer's only word.
    if not has_utterance and _estimate_coupling(envelope, others, turns) >= _MAX_CROSSTALK:
        return RoomMicrophone(intervals, False)
    # Beside one signal, it may be a microphone with loudspeaker echo, which is cancelled later.
    return None if is_close or len(others) == 1 else RoomMicrophone(intervals, True)
