"""Synthetic first-pass input, fake stages, and a driver for `UpdateProcessor`."""

import random
from functools import cache
from itertools import groupby
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import strategies as st
from msgspec.structs import replace

from streamer.core.events import End, Event, Gap
from streamer.core.types import (
    Acoustics,
    AudioGap,
    ClockUpdate,
    RecognitionUpdate,
    SecondPassResult,
    Word,
)
from streamer.diarization.diarizer import _split_into_turns
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.pipeline.processor import UpdateProcessor
from tests.fixtures import generate_words

for_each_model = pytest.mark.parametrize(
    ("tags", "scorer"),
    [(tags, scorer) for tags in ("mrda", "ami") for scorer in ("ngram", "dbn", "neural")],
)
seeds = st.integers(0, 10**6)


@cache
def load_bundled_model(tags="mrda", scorer="neural"):
    return load_model(get_bundled_model_path(tags, scorer))


def create_words(text, speaker="ana", start=0.0):
    """Return (speaker, word) pairs, with 0.25 s per word."""
    return [
        (speaker, Word(token, start + index / 4, start + (index + 1) / 4))
        for index, token in enumerate(text.split())
    ]


def generate_timed_words(seed):
    rows = sorted(generate_words(25, seed), key=lambda row: row[1])
    return [
        (speaker, Word(token, start, round(start + duration, 2)))
        for speaker, start, duration, token in rows
    ]


def add_clock_updates(updates, until_s):
    clock_updates = [ClockUpdate(index / 10) for index in range(1, round(until_s * 10) + 1)]
    return sorted(
        [*updates, *clock_updates],
        key=lambda update: update.start + 0.01 if type(update) is AudioGap else update.at,
    )


def simulate_first_pass(seed):
    """Return delayed words with lookahead, wordless VAD segments, and two audio gaps."""
    rng, speaker_words, updates = random.Random(seed), {}, []
    for speaker, word in generate_timed_words(seed):
        speaker_words.setdefault(speaker, []).append(word)
    for speaker, words in speaker_words.items():
        for word, next_word in zip(words, [*words[1:], None], strict=True):
            at, acoustics = round(word.end + 0.2, 1), (Acoustics(f0_slope=rng.gauss()),)
            started = next_word if next_word and next_word.start < at else None
            lookahead = started if rng.random() < 0.7 else None
            updates.append(
                RecognitionUpdate(
                    speaker, at, (word,), acoustics, started and started.start, (), lookahead
                )
            )
            if next_word and not started:
                if next_word.start > at + 0.7 and rng.random() < 0.5:
                    updates.append(RecognitionUpdate(speaker, round(at + 0.2, 1), (), (), at + 0.1))
                    updates.append(RecognitionUpdate(speaker, round(at + 0.5, 1)))
                at = round(next_word.start + 0.05, 1)
                updates.append(RecognitionUpdate(speaker, at, (), (), next_word.start))
    for start in (rng.randrange(250) / 10 for _ in range(2)):
        updates.append(AudioGap(rng.choice([None, *speaker_words]), start, start + 0.1, "device"))
    end = max(word.end for words in speaker_words.values() for word in words)
    return add_clock_updates(updates, end + 0.3)


def create_random_transcriber(seed):
    """Return a second pass that falls back, rejects, deletes and punctuates at random."""
    rng = random.Random(seed)

    def transcribe(phrase):
        if (draw := rng.random()) < 0.3:
            return None if draw < 0.15 else []
        words = phrase.words or [Word("Mm-hmm", phrase.start, phrase.end)]
        suffixes = ["", "", "", ",", ".", "?"]
        words = [word for word in words if rng.random() < 0.85]
        return [replace(word, word=word.word.title() + rng.choice(suffixes)) for word in words]

    return transcribe


class FakeSecondPass:
    name = "slow"

    def __init__(self, transcribe):
        self._transcribe, self.phrases = transcribe, []

    def submit(self, phrase):
        self.phrases.append(phrase)
        return lambda: self._transcribe(phrase)


class FakeDiarizer:
    """`get_speaker(time_s)` diarizes `channels`. Only the `reserved_ids` are not renumbered."""

    def __init__(self, channels, get_speaker, reserved_ids=("room-1", "room-2")):
        self._channels, self._get_speaker, self.reserved_ids = channels, get_speaker, reserved_ids

    def split_phrase(self, phrase):
        if phrase.speaker not in self._channels:
            return [phrase]
        assert len(phrase.boundary_scores) == len(phrase.words)
        if not phrase.words:
            return [phrase._replace(speaker_id=self._get_speaker(phrase.start))]
        speakers = [self._get_speaker(word.start) for word in phrase.words]
        turns = [(speaker, len(list(group))) for speaker, group in groupby(speakers)]
        change_follows = self._get_speaker(phrase.next_start) != speakers[-1]
        return list(_split_into_turns(phrase, turns, change_follows))

    def predict_speaker(self, channel, start, end):
        return self._get_speaker(start)

    def copy_clusters(self):
        return {}


class ProcessorOutput(NamedTuple):
    events: list
    log: list
    """The updates that a session log would store, after a JSON round trip."""
    phrases: list


def run_processor(
    start,
    model,
    updates,
    transcribe=None,
    diarizer=None,
    commit="balanced",
    drafts=True,
    lead_count=0,
):
    """Process `updates`, with `submit` running `lead_count` updates ahead of `collect`."""
    second_pass = transcribe and FakeSecondPass(transcribe)
    rule = model.get_commit_rule(commit)
    processor = UpdateProcessor(
        start, model, rule, drafts=drafts, second_pass=second_pass, diarizer=diarizer
    )
    pending, items, log = [], [], []
    for update in updates:
        pending += processor.submit([update])
        if len(pending) > lead_count:
            items += processor.collect([pending.pop(0)])
    items += processor.collect(pending + processor.submit_end())
    items += [*processor.finish(), processor.decoder.create_end_event()]
    for item in items:
        if isinstance(item, RecognitionUpdate | SecondPassResult):
            log.append(msgspec.json.decode(msgspec.json.encode(item), type=type(item)))
        elif isinstance(item, Gap) and not item.cause:
            log.append(AudioGap(item.speaker, item.start, item.end, item.reason))
        elif isinstance(item, End):
            log.append(ClockUpdate(item.at))
    return ProcessorOutput(select(items, Event), log, second_pass.phrases if second_pass else [])


def select(items, item_type):
    return [item for item in items if isinstance(item, item_type)]


def list_words_by_speaker(records):
    pairs = [(record.speaker, word) for record in records for word in record.words]
    return sorted(pairs, key=lambda pair: pair[0])
