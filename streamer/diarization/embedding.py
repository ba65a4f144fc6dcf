"""Speaker embeddings (voice prints), and the model that extracts them. They are personal data."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import kaldi_native_fbank
import msgspec
import numpy as np
from numpy.typing import NDArray

from streamer.core.errors import StreamerError
from streamer.core.onnx import create_onnx_session
from streamer.core.types import SAMPLE_RATE, Samples
from streamer.utils.resources import cache_model

_UNIT_SNR_DURATION_S = 1.5
"""At this duration, an embedding depends as much on the words as on the speaker."""
_MAX_DURATION_S = 120.0
_SIMILARITY_THRESHOLD = 0.65
"""Halfway between the same-speaker and the different-speaker similarity."""
_LOGIT_SCALE = 55.0

_MEL_BAND_COUNT = 80
_MIN_SAMPLES = SAMPLE_RATE // 4
_TARGET_RMS = 0.05
"""Without normalization, the weak bands of quiet speech fall below the log floor."""
_TELEPHONE_BANDS, _HIGH_BANDS = slice(12, 54), slice(68, 78)
"""About 400 to 3,300 Hz, and 5,200 to 7,400 Hz."""
_MAX_NARROWBAND_RATIO = 10 ** (-28 / 10)
"""Of the mean power of `_HIGH_BANDS` to that of `_TELEPHONE_BANDS`, after pre-emphasis."""
_NARROWBAND_PATH = Path(__file__).with_name("narrowband.json")

type Embed = Callable[[Samples], SpeakerEmbedding]


class SpeakerEmbedding(NamedTuple):
    mean: NDArray[np.float32]
    """The duration-weighted mean of unit vectors."""
    duration_s: float

    @classmethod
    def from_vector(cls, vector: NDArray[np.float32], duration_s: float) -> Self:
        return cls(vector / (np.linalg.norm(vector) + np.float32(1e-9)), duration_s)

    @property
    def direction(self) -> NDArray[np.float32]:
        return self.from_vector(*self).mean

    @property
    def reliability(self) -> float:
        """The expected cosine between this embedding and the speaker's true one."""
        return math.sqrt(self.duration_s / (self.duration_s + _UNIT_SNR_DURATION_S))

    def merge(self, other: SpeakerEmbedding) -> SpeakerEmbedding:
        """Return the mean. Its duration is capped, to track a speaker who tires or moves."""
        total_s = self.duration_s + other.duration_s
        mean = self.mean + np.float32(other.duration_s / total_s) * (other.mean - self.mean)
        return SpeakerEmbedding(mean, min(total_s, _MAX_DURATION_S))

    def compute_similarity(self, other: SpeakerEmbedding) -> float:
        """Return the cosine similarity, extrapolated to infinite durations."""
        return float(self.direction @ other.direction) / (self.reliability * other.reliability)

    def compute_same_speaker_logit(self, other: SpeakerEmbedding) -> float:
        """Return the log odds of one speaker. They are near zero if either duration is short."""
        weight = (self.reliability * other.reliability) ** 2
        return _LOGIT_SCALE * weight * (self.compute_similarity(other) - _SIMILARITY_THRESHOLD)


class _NarrowbandCompensation(msgspec.Struct):
    """CAM++ embeds all narrowband speech near one direction, so different speakers score as one.

    Subtracting `offset` from the unit embedding restores the similarities of wideband speech.
    """

    signature: list[float]
    """Of the network that `offset` was estimated for."""
    offset: list[float]


class SpeakerModel:
    """An ONNX model from Kaldi filter banks to an embedding. Call it with samples."""

    def __init__(self, path: Path) -> None:
        self._options = kaldi_native_fbank.FbankOptions()
        self._options.frame_opts.dither, self._options.mel_opts.num_bins = 0, _MEL_BAND_COUNT
        self._narrowband_offset: Samples | None = None
        graph = path.read_bytes()
        try:
            self._session = create_onnx_session(graph)
            self._input_name = self._session.get_inputs()[0].name
            chirp = np.sin(np.arange(SAMPLE_RATE) ** 2 / 12_000).astype(np.float32)
            self.signature = self(chirp).mean
            """The embedding of a fixed signal, which is the same for any export of a network."""
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise StreamerError(
                f"{path} is not a speaker model ({str(error)[:120]!r}); expected an ONNX file that "
                f"maps {_MEL_BAND_COUNT} filter banks to an embedding."
            ) from error
        stored = msgspec.json.decode(_NARROWBAND_PATH.read_bytes(), type=_NarrowbandCompensation)
        if self.has_signature(stored.signature):
            self._narrowband_offset = np.array(stored.offset, np.float32)

    def has_signature(self, signature: Sequence[float]) -> bool:
        return len(signature) == len(self.signature) and bool(self.signature @ signature > 0.99)

    def __call__(self, samples: Samples) -> SpeakerEmbedding:
        repeated = np.resize(samples, max(len(samples), _MIN_SAMPLES))
        fbank = kaldi_native_fbank.OnlineFbank(self._options)
        fbank.accept_waveform(SAMPLE_RATE, repeated * (_TARGET_RMS / (repeated.std() + 1e-9)))
        features = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])
        inputs = {self._input_name: (features - features.mean(0))[None]}
        (vector,) = self._session.run(None, inputs)[0]
        if vector.ndim != 1:
            raise ValueError(f"its output has shape {vector.shape}, not one vector")
        duration_s = max(len(samples) / SAMPLE_RATE, 0.01)
        embedding = SpeakerEmbedding.from_vector(vector, duration_s)
        if self._narrowband_offset is None or not _is_narrowband(features):
            return embedding
        return SpeakerEmbedding.from_vector(embedding.mean - self._narrowband_offset, duration_s)


load_speaker_model = cache_model(SpeakerModel)


def _is_narrowband(features: Samples) -> bool:
    """Classify [frame, band] log powers. The sample rate cannot: audio may have been upsampled."""
    power = np.exp(features).mean(0)
    return bool(power[_HIGH_BANDS].mean() < _MAX_NARROWBAND_RATIO * power[_TELEPHONE_BANDS].mean())
