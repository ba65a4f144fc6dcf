"""Whisper on CTranslate2, as a `ScoringRecognizer` and as a `LanguageModel`."""

import math
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from weakref import WeakValueDictionary

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from streamer.asr.base import ATTENTION_LEAD_S, EncodedWindow, WordHypothesis
from streamer.asr.hallucination_filters import normalize_peak
from streamer.audio.spectrum import FRAME_S, HOP_SAMPLES, compute_log_mel
from streamer.core.errors import StreamerError
from streamer.core.types import Samples, Word
from streamer.utils.resources import cache_model, count_cores

_INITIAL_PROMPT = "Mm-hmm. Yeah. So, um, I I think that, uh, you know, it is it is fine."
"""Without a disfluent prompt, Whisper omits fillers and restarts."""
_FULL_WINDOW_FRAMES = 3000
_PADDING_FRAMES, _MIN_WINDOW_FRAMES = 150, 400
_MAX_SHORT_WINDOW_WIDTH = 768
"""The encoder width of `small`. Wider models loop in a short window, or are untested."""
_MAX_NOISE_DETECTION_WIDTH = 512
"""The encoder width of `base`. Wider models give noise a low noise probability."""
_SILENCE_STRIDE, _SILENCE_LEVEL = 6, -0.6
_BEAM_SIZE = 5
_BASE_TOKEN_LIMIT, _TOKENS_PER_S, _MAX_TOKENS = 10, 9, 448
_MAX_CONCURRENCY = 4
_SPACE = "Ġ"
"""A space in the byte-level vocabulary, in which a musical note starts with `âĻ`."""
_ANNOTATION_START = re.compile(rf"{_SPACE}?([(\[*]|âĻ)")
_ENGLISH_TOKENS = ("<|en|>", "<|nn|>")
"""Whisper labels noise and laughter as Nynorsk, so that label is no evidence against English."""
_MIN_PROBABILITY = 1e-6

_models: WeakValueDictionary[tuple[Path, int], WhisperModel] = WeakValueDictionary()
_models_lock = threading.Lock()


def load_whisper(directory: Path) -> WhisperModel:
    """Return the model in `directory`. Concurrent sessions share one instance."""
    try:
        key = (directory.resolve(), (directory / "model.bin").stat().st_mtime_ns)
        with _models_lock:
            return _models.get(key) or _models.setdefault(key, _load_on_best_device(directory))
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise StreamerError(
            f"Could not load the Whisper model in {directory} ({error}); `streamer model fetch` "
            "repairs a fetched one."
        ) from error


def _load_on_best_device(directory: Path) -> WhisperModel:
    if ctranslate2.get_cuda_device_count():
        # A GPU may lack its libraries, int8 support or free memory.
        with suppress(RuntimeError, ValueError):
            return WhisperModel(directory, "cuda")
    return WhisperModel(directory, "cpu")


class WhisperModel:
    """Every method is thread-safe."""

    name = "whisper"

    def __init__(self, directory: Path, device: str) -> None:
        self.max_concurrency = min(count_cores(), _MAX_CONCURRENCY)
        # One thread per call: OpenMP's pool spins between calls, and gains little on a phrase.
        self._model = ctranslate2.models.Whisper(
            str(directory),
            device,
            compute_type="int8_float32",
            intra_threads=1,
            inter_threads=self.max_concurrency,
        )
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
        ids = self._tokenizer.get_vocab()
        task = ["<|en|>", "<|transcribe|>"] if self._model.is_multilingual else []
        self._start_sequence = [ids[name] for name in ("<|startoftranscript|>", *task)]
        self._no_timestamps_id, self._previous_id = ids["<|notimestamps|>"], ids["<|startofprev|>"]
        self._annotation_ids = sorted(ids[piece] for piece in ids if _ANNOTATION_START.match(piece))
        silence = np.full((self._model.n_mels, _FULL_WINDOW_FRAMES), _SILENCE_LEVEL, np.float32)
        width = self._run_encoder(silence[:, :2].copy()).shape[1]
        self.has_short_window = width <= _MAX_SHORT_WINDOW_WIDTH
        self.detects_noise = width <= _MAX_NOISE_DETECTION_WIDTH
        self._encoded_silence = (
            self._run_encoder(silence)
            if self.has_short_window
            else np.empty((0, width), np.float32)
        )

    def transcribe(self, samples: Samples) -> list[Word]:
        words = self.decode_window(self.encode_window(samples, 0.0))
        return [Word(word.text, word.start, word.end) for word in words]

    def encode_window(
        self, samples: Samples, start: float, *, is_full_window: bool = False
    ) -> EncodedWindow:
        """Encode 0.1 to 28 s of audio.

        Whisper was trained on 30 s windows, which are expensive, and in a short one it misses the
        end and loops. So the output is padded with the cached encoding of silence, unless
        `is_full_window` is set or the model has no short window.
        """
        frame_count = max(_count_frames(samples) + _PADDING_FRAMES, _MIN_WINDOW_FRAMES) // 2 * 2
        if is_full_window or not self.has_short_window:
            frame_count = _FULL_WINDOW_FRAMES
        output = self._run_encoder(self._compute_features(samples, frame_count))
        padded = np.concatenate([output, self._encoded_silence[len(output) :: _SILENCE_STRIDE]])
        return EncodedWindow(ctranslate2.StorageView.from_array(padded[None]), start, samples)

    def decode_window(
        self, window: EncodedWindow, prefix: Sequence[str] = ()
    ) -> list[WordHypothesis]:
        prefix_ids = self._tokenize(" ".join(prefix))
        prompt = [*self._build_prompt(_INITIAL_PROMPT), self._no_timestamps_id, *prefix_ids]
        limit = _BASE_TOKEN_LIMIT + round(_TOKENS_PER_S * _count_frames(window.samples) * FRAME_S)
        (result,) = self._model.generate(
            window.encoder_output,
            [prompt],
            beam_size=_BEAM_SIZE,
            # CTranslate2 generates at most half of this, and counts the prompt too.
            max_length=min(max(2 * limit, limit + len(prompt)), _MAX_TOKENS),
            suppress_tokens=[-1, *self._annotation_ids],
        )
        return self._align_tokens(window, result.sequences_ids[0], len(prefix_ids))

    def compute_noise_probability(self, window: EncodedWindow) -> float:
        """Return the probability that the text starts with an annotation such as `(coughs)`.

        This separates noise from short speech much better than the no-speech token does.
        """
        (result,) = self._model.generate(
            window.encoder_output,
            [[*self._start_sequence, self._no_timestamps_id]],
            beam_size=1,
            max_length=len(self._start_sequence) + 2,
            suppress_tokens=[],
            return_logits_vocab=True,
        )
        logits = np.array(result.logits[0][0].to_device(ctranslate2.Device.cpu)).ravel()
        text_logits = logits[: self._start_sequence[0]]
        weights = np.exp(text_logits - text_logits.max())
        return float(weights[self._annotation_ids].sum() / weights.sum())

    def compute_log_likelihood(
        self, window: EncodedWindow, words: Sequence[str], prompt: str = ""
    ) -> float:
        ids, prompt_ids = self._tokenize(" ".join(words)), self._build_prompt(prompt)
        if len(prompt_ids) + len(ids) + 2 > _MAX_TOKENS:
            return -np.inf
        frame_count = _count_frames(window.samples)
        (result,) = self._model.align(window.encoder_output, prompt_ids, [ids], frame_count)
        return float(np.log(np.maximum(result.text_token_probs, 1e-30)).sum())

    def _compute_features(self, samples: Samples, frame_count: int) -> Samples:
        return compute_log_mel(normalize_peak(samples), self._model.n_mels, frame_count)

    def _run_encoder(self, features: Samples) -> Samples:
        batch = ctranslate2.StorageView.from_array(features[None])
        return np.array(self._model.encode(batch, to_cpu=True))[0]

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(f" {text}", add_special_tokens=False).ids if text else []

    def _build_prompt(self, previous_text: str) -> list[int]:
        previous_ids = [self._previous_id, *self._tokenize(previous_text)] if previous_text else []
        return [*previous_ids, *self._start_sequence]

    def _align_tokens(
        self, window: EncodedWindow, ids: list[int], prefix_length: int
    ) -> list[WordHypothesis]:
        """The probabilities exclude the initial prompt, so words that it induced score low."""
        pieces = [self._tokenizer.id_to_token(token_id) or "" for token_id in ids]
        starts = [
            i for i in range(prefix_length, len(ids)) if not i or pieces[i].startswith(_SPACE)
        ]
        if not starts:
            return []
        (result,) = self._model.align(
            window.encoder_output, self._start_sequence, [ids], _count_frames(window.samples)
        )
        token_indices, steps = np.array(result.alignments).T
        first_steps = steps[np.searchsorted(token_indices[:-1], range(len(ids) + 1))]
        times = (window.start + ATTENTION_LEAD_S + 2 * FRAME_S * first_steps).tolist()
        words = []
        for start, end in pairwise([*starts, len(ids)]):
            text = self._tokenizer.decode(ids[start:end]).strip()
            while end > start + 1 and not pieces[end - 1].strip(".,?!"):
                end -= 1
            probability = float(np.prod(result.text_token_probs[start:end]))
            words.append(WordHypothesis(text, times[start], times[end], probability))
        return words


def _count_frames(samples: Samples) -> int:
    return len(samples) // HOP_SAMPLES


class WhisperLanguageModel(WhisperModel):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "cpu")
        if not self._model.is_multilingual:
            raise ValueError("it is not multilingual")

    def score_non_english(self, samples: Samples, *, accurate: bool = False) -> float:
        if accurate:  # The 30 s window that Whisper was trained on costs ten times as much.
            features = self._compute_features(samples, _FULL_WINDOW_FRAMES)
            batch = ctranslate2.StorageView.from_array(features[None])
        else:
            batch = self.encode_window(samples, 0.0).encoder_output
        (ranking,) = self._model.detect_language(batch)
        english = sum(probability for token, probability in ranking if token in _ENGLISH_TOKENS)
        return math.log(max(1 - english, _MIN_PROBABILITY) / max(english, _MIN_PROBABILITY))


@cache_model
def load_language_model(directory: Path) -> WhisperLanguageModel:
    try:
        return WhisperLanguageModel(directory)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise StreamerError(
            f"Could not load the language identification model in {directory} ({error}); "
            "`streamer model fetch` repairs a fetched one."
        ) from error
