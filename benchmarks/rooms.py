"""Loads real one-microphone excerpts, and scores their recognition."""

from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.splits import SPLITS, read_split
from streamer.core.text import ROOM_CHANNEL, normalize_word
from streamer.core.types import SAMPLE_RATE, SecondPassResult, Word
from streamer.corpora.alignment import MAX_ALIGNMENT_GAP_S, align_words, count_word_errors
from streamer.corpora.ami import open_ami
from streamer.evaluation.runner import score_acts
from streamer.evaluation.trials import create_recognized_trial

DER = "DER, %"
LOOSE_TOLERANCE_S = 30
"""`evaluate` pairs words within `REACH_S`, which would count a peer's poor times as errors."""


def add_arguments(parser, peer_metavars):
    """Add the arguments that the comparisons with a peer share."""
    parser.add_argument("ami")
    parser.add_argument("manifest")
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--excerpts", type=int, help="use only this many")
    parser.add_argument("--peer", nargs=len(peer_metavars), metavar=peer_metavars)
    parser.add_argument("--peer-only", action="store_true", help="do not run Streamer")
    parser.add_argument("--keep", metavar="FILE", help="save the peer's result, or reuse it")


def read_room_excerpts(manifest, split="test", duration_s=None):
    """Return the one-microphone excerpts, each limited to `duration_s` if it is given."""
    return [
        item._replace(duration_s=min(item.duration_s, duration_s or item.duration_s))
        for item in read_split(manifest, split)
        if ROOM_CHANNEL in item.files
    ]


def concatenate_excerpts(excerpts):
    """Each is padded or truncated to its duration in the manifest."""
    lengths = [round(item.duration_s * SAMPLE_RATE) for item in excerpts]
    pairs = zip(excerpts, lengths, strict=True)
    return np.hstack([np.pad(item.read_samples(), ((0, 0), (0, n)))[:, :n] for item, n in pairs])


def read_references(ami, excerpts):
    read = cache(open_ami(Path(ami)).read_meeting)
    return [item.drop_silent_acts(item.crop_meeting(read(item.meeting))) for item in excerpts]


def get_reference_words(reference):
    return reference.merge_speakers().words_by_speaker[ROOM_CHANNEL].words if reference.acts else []


def join_tokens(tokens):
    """Yield words from a peer's (text, start, end, ...). A token with no space continues one."""
    word = None
    for text, start, end, *rest in tokens:
        if word and not text[:1].isspace():
            # Late punctuation does not count towards the word's lag.
            tail = (max(end, word[2]), *rest) if any(map(str.isalnum, text)) else word[2:]
            word = (word[0] + text, word[1], *tail)
        else:
            yield from filter(None, [word])
            word = (text.strip(), start, end, *rest)
    yield from filter(None, [word])


def _compress_times(words):
    scale = MAX_ALIGNMENT_GAP_S / LOOSE_TOLERANCE_S
    return [Word(word.word, word.start * scale, word.end * scale) for word in words]


def compute_error_rates(pairs):
    """Score (reference, hypothesis) pairs as `evaluate` does, and with a loose time tolerance."""

    def compute_rate(retime):
        counts = [
            count_word_errors(retime(reference_words), retime(hypothesis))
            for reference_words, hypothesis in pairs
        ]
        return 100 * sum(edits for edits, _ in counts) / max(sum(n for _, n in counts), 1)

    return dict(
        zip(ERROR_FORMATS, (compute_rate(list), compute_rate(_compress_times)), strict=True)
    )


ERROR_FORMATS = {
    "Word errors, %": ".1f",
    f"The same, with a time tolerance of {LOOSE_TOLERANCE_S} s": ".1f",
}


def compute_word_lags(reference_words, hypothesis, arrivals):
    """Yield the time from the true end of each correctly recognized word to its arrival."""
    matches = align_words(_compress_times(reference_words), _compress_times(hypothesis))
    for word, index, arrival in zip(hypothesis, matches, arrivals, strict=True):
        if index is not None and normalize_word(reference_words[index].word) == normalize_word(
            word.word
        ):
            yield arrival - reference_words[index].end


def count_errors(reference, acts):
    results = [
        SecondPassResult(ROOM_CHANNEL, a.committed_at, 0, a.words, "", speaker_id=a.speaker)
        for a in acts
    ]
    trial = create_recognized_trial(reference, results, "audio")
    return score_acts(trial, [(act.speaker, act.label, len(act.words)) for act in acts])[0]
