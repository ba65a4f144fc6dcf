"""Word and dialogue act error rates of Streamer's first pass, and of unmodified Vosk.

    python -m benchmarks.recognition AMI_DIRECTORY MANIFEST [FORMAT]...

The test set's tracks are encoded in each format. Any small change to the audio moves both figures,
so their sum over the formats is more reliable than any one row.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from streamer.asr.first_pass import FirstPassRecognizer, run_first_pass
from streamer.asr.vosk import VoskRecognizer
from streamer.audio.recording import Recording
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import RecognitionUpdate
from streamer.corpora.ami import open_ami
from streamer.corpora.excerpts import read_manifest
from streamer.decoder.scorers.model import FIRST_PASS_TUNING
from streamer.evaluation.benchmark_worker import load_stock_vosk, recognize_with_stock_vosk
from streamer.evaluation.runner import run_trial, sum_error_counts
from streamer.evaluation.trials import create_recognized_trial
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.transcripts.word_clock import generate_speaker_updates
from tests import fixtures
from tests.media import encode_audio

FORMATS = {
    "flac": ("flac", 16_000),
    "wav": ("pcm_f32le", 96_000),
    "m4a": ("aac", 44_100),
    "mp3": ("libmp3lame", 44_100),
    "webm": ("libopus", 48_000),
}


def transcode_to_frames(excerpt, suffix):
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            encode_audio(Path(directory) / f"{name}.{suffix}", track[None], *FORMATS[suffix])
            for name, track in zip(excerpt.files, excerpt.read_samples(), strict=True)
        ]
        return list(Recording(paths, list(excerpt.files)).read_frames())


def generate_trials(meeting, speakers, frames, vosk):
    hypothesis = recognize_with_stock_vosk(
        load_stock_vosk(vosk), len(speakers), (f.samples for f in frames)
    )
    by_speaker = {
        name: [w for w, _ in words] for name, words in zip(speakers, hypothesis, strict=True)
    }
    yield (
        "plain Vosk",
        create_recognized_trial(meeting, list(generate_speaker_updates(by_speaker)), "transcript"),
    )
    updates = run_first_pass(speakers, FirstPassRecognizer(VoskRecognizer(vosk)), frames)
    yield (
        "Streamer",
        create_recognized_trial(
            meeting, [u for u in updates if type(u) is RecognitionUpdate], "audio"
        ),
    )


def print_error_rates(title, runs):
    errors = sum_error_counts(run.error_counts for run in runs)
    print(
        f"{title}: {errors.compute_rate('word_errors'):.1f}% errors in {errors.counts['reference_words']} words, "
        f"DER {errors.compute_rate('der'):.1f} on {errors.counts['acts']} acts"
    )


def main(directory, manifest, *suffixes):
    ami, vosk, runs = open_ami(Path(directory)), fixtures.fetch_test_model(), defaultdict(list)
    model = load_model(get_bundled_model_path("ami", "neural")).select_tuning(FIRST_PASS_TUNING)
    for excerpt in read_manifest(Path(manifest)):
        if excerpt.meeting not in ami.splits["test"] or ROOM_CHANNEL in excerpt.files:
            continue
        meeting, speakers = (
            excerpt.crop_meeting(ami.read_meeting(excerpt.meeting)),
            list(excerpt.files),
        )
        for suffix in suffixes or FORMATS:
            for system, trial in generate_trials(
                meeting, speakers, transcode_to_frames(excerpt, suffix), vosk
            ):
                run = run_trial(trial, model, model.get_commit_rule("balanced"))
                runs[f"{system}, all formats"].append(run)
                runs[f"{system}, {suffix}"].append(run)
    for title in sorted(runs):
        print_error_rates(title, runs[title])


if __name__ == "__main__":
    main(*sys.argv[1:])
