"""Vosk as a `StreamingRecognizer`: model loading, word times, and hypothesis stabilization."""

import os
import shutil
import sys
import tempfile
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import vosk

from streamer.asr.base import StreamResult
from streamer.audio.prosody import LevelTracker
from streamer.core.errors import StreamerError
from streamer.core.types import SAMPLE_RATE, Samples, Word

VoskModel = Any

LIVE_OPTIONS: dict[str, dict[str, float]] = {
    "model.conf": {
        # Compute word times for every 0.24 s chunk as it is decoded, instead of 1.8 s later.
        "frames-per-chunk": 24,
        "determinize-max-delay": 7,
        "determinize-min-chunk-size": 6,
        "determinize-max-active": 5000,
        # That is cheap only on a small lattice.
        "lattice-beam": 0.5,
        # Most of Vosk's CPU time is spent expanding graph states as the search reaches them.
        "beam": 9,
        "beam-delta": 0.1,
        "max-active": 700,
        "min-active": 50,
    },
    # Kaldi's dither uses a generator that all threads share, which is not reproducible.
    "mfcc.conf": {"dither": 0},
    "fbank.conf": {"dither": 0},
}
FIRST_PASS_OPTIONS = LIVE_OPTIONS | {
    # This narrower search adds two points to Vosk's word error rate, and none to the second pass's.
    "model.conf": LIVE_OPTIONS["model.conf"] | {"beam": 8, "max-active": 150, "min-active": 20}
}
_DITHER = (np.random.default_rng(0).standard_normal(SAMPLE_RATE) / 32768).astype(np.float32)
_FLUSH_SAMPLES = 4800
_RESTART_AFTER_SAMPLES = 300 * SAMPLE_RATE
_RIGHT_CONTEXT_S = 0.15
"""The audio that must follow a stable word, as the next word's onset often revises it."""
_MAX_DISAGREEMENT_WORDS = 3
"""The two hypotheses may never agree, so a word is stable once this many timed words follow it."""
_HYPOTHESIS_DELAY_S = 0.8
"""A word appears in the untimed hypothesis within this time of its start."""
_MIN_CALLS_PER_DECODE, _MAX_CALLS_PER_DECODE = 2, 3
"""Vosk's results change only when it decodes 0.24 s, which takes this many calls of 0.1 s."""


def load_vosk(
    directory: Path, options: Mapping[str, Mapping[str, float]] = LIVE_OPTIONS
) -> VoskModel:
    """Load a model through a temporary overlay, as Vosk reads options only from its files."""
    vosk.SetLogLevel(-2)
    with tempfile.TemporaryDirectory(dir=_get_overlay_parent()) as overlay_name:
        overlay = Path(overlay_name)
        shutil.copytree(directory / "conf", overlay / "conf", copy_function=shutil.copyfile)
        for child in directory.resolve().iterdir():
            if child.is_dir() and child.name != "conf":
                _link_directory(child, overlay / child.name)
        for file_name, values in options.items():
            # Vosk infers the feature type from which of these files exist.
            if (path := overlay / "conf" / file_name).exists():
                with path.open("a") as file:
                    file.writelines(f"\n--{option}={value}\n" for option, value in values.items())
        try:
            model = vosk.Model(overlay_name)
            vosk.KaldiRecognizer(model, SAMPLE_RATE)  # Only this detects mismatched model files.
        except Exception as error:  # Vosk raises nothing more specific.
            raise StreamerError(
                f"Vosk could not load the model in {directory}; unpack it again, or if it is in "
                "the cache, repair it with `streamer model fetch NAME`."
            ) from error
        return model


def _get_overlay_parent() -> str | None:
    """On Windows, Vosk opens only ASCII paths, and the temporary directory has the user name."""
    return None if tempfile.gettempdir().isascii() else os.environ.get("PROGRAMDATA")


def _link_directory(target: Path, link: Path) -> None:
    try:
        # On Windows a symbolic link needs a privilege; a junction to a local directory does not.
        if sys.platform == "win32" and not target.drive.startswith("\\"):
            import _winapi

            _winapi.CreateJunction(str(target), str(link))
        else:
            link.symlink_to(target, target_is_directory=True)
    except OSError:  # Some file systems have no links.
        shutil.copytree(target, link)


def encode_pcm(samples: Samples) -> bytes:
    return (samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()


class _Result(msgspec.Struct):
    result: list[Word] = []
    partial_result: list[Word] = []
    partial: str = ""


read_result = msgspec.json.Decoder(_Result).decode


class KaldiDecoder:
    """A `KaldiRecognizer` that reports the caller's times, without its own padding and restarts."""

    def __init__(self, model: VoskModel) -> None:
        self._model = model
        self._recognizer: Any = None
        self._accepted_samples = 0
        self._segment_starts: list[tuple[float, float]] = []
        """The start of each contiguous segment, on Vosk's clock and on the caller's."""
        self._next_sample = -1

    def feed(self, first_sample: int, samples: Samples) -> list[Word] | None:
        """Decode `samples`. Return the utterance's final words if Vosk detects an endpoint."""
        if self._recognizer is None:
            self._recognizer = vosk.KaldiRecognizer(self._model, SAMPLE_RATE)
            self._recognizer.SetWords(True)
            self._accepted_samples = 0
        if first_sample != self._next_sample:
            starts = (self._accepted_samples / SAMPLE_RATE, first_sample / SAMPLE_RATE)
            self._segment_starts.append(starts)
        self._accepted_samples += len(samples)
        self._next_sample = first_sample + len(samples)
        dither = _DITHER[first_sample % (SAMPLE_RATE // 2) :][: len(samples)]
        if self._recognizer.AcceptWaveform(encode_pcm(samples + dither)):
            return self._get_final_words()
        return None

    def get_partial_hypothesis(self) -> list[str]:
        """Return the best path so far, without times, which is cheaper than with them."""
        self._recognizer.SetPartialWords(False)
        return read_result(self._recognizer.PartialResult()).partial.split()

    def get_partial_words(self) -> list[Word]:
        self._recognizer.SetPartialWords(True)
        return self._map_times(read_result(self._recognizer.PartialResult()).partial_result)

    def finish(self) -> list[Word]:
        """End the utterance, and return its final words.

        `FinalResult` would discard the speaker adaptation, so silence flushes the network instead.
        """
        if not self._segment_starts:
            return []
        audio_end = self._next_sample / SAMPLE_RATE
        words = self.feed(self._next_sample, np.zeros(_FLUSH_SAMPLES, np.float32))
        if words is None:
            words = self._get_final_words()
        self._segment_starts, self._next_sample = [], -1
        if self._accepted_samples > _RESTART_AFTER_SAMPLES:
            self._recognizer = None  # Its cache of the decoding graph grows without limit.
        return [Word(w.word, w.start, min(w.end, audio_end)) for w in words if w.start < audio_end]

    def _get_final_words(self) -> list[Word]:
        return self._map_times(read_result(self._recognizer.Result()).result)

    def _map_times(self, words: list[Word]) -> list[Word]:
        mapped = []
        for word in words:
            index = bisect_right(self._segment_starts, ((word.start + word.end) / 2, 0))
            vosk_start, caller_start = self._segment_starts[max(index - 1, 0)]
            offset_s = caller_start - vosk_start
            start, end = round(word.start + offset_s, 2), round(word.end + offset_s, 2)
            mapped.append(Word(word.word, start, max(start, end)))
        return [word for word in mapped if word.word != "[unk]"]


class HypothesisStabilizer:
    """Selects the stable words of a changing hypothesis. Revisions are reconciled by time."""

    def __init__(self) -> None:
        self.stable_end = 0.0
        self.lookahead_word: Word | None = None
        """The first timed word that is not stable."""
        self._last_text = ""
        self._stable_count = 0

    def get_unstable_words(self, hypothesis: Sequence[str]) -> Sequence[str]:
        return hypothesis[self._stable_count :]

    def accept_partial(
        self, words: Sequence[Word], hypothesis: Sequence[str], is_last_complete: bool
    ) -> list[Word]:
        """Return the new `words` that also occur in `hypothesis`, which Vosk computes separately.

        Unless `is_last_complete`, the end of the decoded audio may have truncated the last word.
        """
        new_words = self._drop_stable_words(words)
        # A revision of the stable words shifts `hypothesis` and `words` by the same count.
        offset = len(words) - len(new_words)
        agreed: list[Word] = []
        for index, word in enumerate(new_words, offset):
            if not is_last_complete and words[-1].end - word.end < _RIGHT_CONTEXT_S:
                break
            is_in_hypothesis = word.word in hypothesis[max(index - 1, 0) : index + 2]
            if not is_in_hypothesis and len(words) - 1 - index < _MAX_DISAGREEMENT_WORDS:
                break
            agreed.append(word)
        self._stable_count = offset + len(agreed)
        self.lookahead_word = new_words[len(agreed)] if len(agreed) < len(new_words) else None
        return self._commit_words(agreed)

    def accept_final(self, words: Sequence[Word]) -> list[Word]:
        self._stable_count, self.lookahead_word = 0, None
        return self._commit_words(self._drop_stable_words(words))

    def _drop_stable_words(self, words: Sequence[Word]) -> Sequence[Word]:
        for index, word in enumerate(words):
            is_duplicate = word.word == self._last_text and word.start < self.stable_end - 0.05
            if (word.start + word.end) / 2 > self.stable_end and not is_duplicate:
                return words[index:]
        return ()

    def _commit_words(self, words: Sequence[Word]) -> list[Word]:
        committed = []
        for word in words:
            start = max(word.start, self.stable_end)
            self.stable_end, self._last_text = max(word.end, start), word.word
            committed.append(Word(word.word, start, self.stable_end))
        return committed


class VoskStream:
    """A `PositionedStream`, because its pause detection must include the audio between segments."""

    def __init__(self, model: VoskModel) -> None:
        self._decoder, self._stabilizer = KaldiDecoder(model), HypothesisStabilizer()
        self._levels = LevelTracker()
        self._next_sample, self._is_last = 0, False
        self._hypothesis: list[str] = []
        self._partial_words: list[Word] = []
        self._unchanged_calls = 0

    def set_position(self, first_sample: int, is_last: bool) -> None:
        self._next_sample, self._is_last = first_sample, is_last

    def accept_audio(self, samples: Samples) -> StreamResult:
        self._levels.accept_audio(self._next_sample, samples)
        final_words = self._decoder.feed(self._next_sample, samples * self._levels.gain)
        self._next_sample += len(samples)
        if final_words is not None:
            words = self._accept_final(final_words)
        else:  # The final result that `flush` is about to compute is better than a partial one.
            words = [] if self._is_last else self._accept_partial()
        return StreamResult(
            words,
            " ".join(self._stabilizer.get_unstable_words(self._hypothesis)),
            self._stabilizer.lookahead_word,
            self._estimate_next_start(),
        )

    def flush(self) -> list[Word]:
        return self._accept_final(self._decoder.finish())

    def _accept_final(self, words: list[Word]) -> list[Word]:
        self._hypothesis, self._partial_words = [], []
        return self._stabilizer.accept_final(words)

    def _accept_partial(self) -> list[Word]:
        stabilizer = self._stabilizer
        self._unchanged_calls += 1
        if self._unchanged_calls >= _MIN_CALLS_PER_DECODE:
            self._hypothesis = self._decoder.get_partial_hypothesis()
            if stabilizer.lookahead_word or stabilizer.get_unstable_words(self._hypothesis):
                previous, self._partial_words = (
                    self._partial_words,
                    self._decoder.get_partial_words(),
                )
                if self._partial_words[-1:] != previous[-1:]:
                    self._unchanged_calls = 0
        if not self._partial_words:
            return []
        end = self._partial_words[-1].end
        is_complete = (
            self._unchanged_calls >= _MAX_CALLS_PER_DECODE or self._levels.get_pause_end(end) > end
        )
        return stabilizer.accept_partial(self._partial_words, self._hypothesis, is_complete)

    def _estimate_next_start(self) -> float:
        """Return the earliest time at which a word that is not yet stable can start."""
        stabilizer = self._stabilizer
        if stabilizer.lookahead_word:
            return max(stabilizer.lookahead_word.start, stabilizer.stable_end)
        pause_end = self._levels.get_pause_end(stabilizer.stable_end)
        if stabilizer.get_unstable_words(self._hypothesis):
            return pause_end
        # The bound must advance even while noise keeps the VAD active.
        return max(pause_end, round(self._next_sample / SAMPLE_RATE - _HYPOTHESIS_DELAY_S, 2))


class VoskRecognizer:
    """`is_first_pass` selects a cheaper search, for use before a second pass."""

    name = "vosk"

    def __init__(self, directory: Path, *, is_first_pass: bool = False) -> None:
        self._model = load_vosk(directory, FIRST_PASS_OPTIONS if is_first_pass else LIVE_OPTIONS)

    def create_stream(self) -> VoskStream:
        return VoskStream(self._model)
