"""Decoding of a diarized channel, with a fake diarizer."""

import random

import pytest
from msgspec.structs import replace

from streamer.core.events import Act, Draft, Start
from streamer.core.types import (
    Acoustics,
    RecognitionUpdate,
    SecondPassResult,
    Word,
)
from streamer.decoder.prosody import AcousticsNormalizer
from streamer.transcripts.word_clock import generate_word_updates
from tests.decoder.helpers import (
    FakeDiarizer,
    add_clock_updates,
    create_random_transcriber,
    list_words_by_speaker,
    load_bundled_model,
    run_processor,
    select,
    simulate_first_pass,
)

START = Start(meeting="m", source="audio", recogniser="quick", mixed=("room",))


def run_diarized(start, updates, get_speaker=None, transcribe=None, drafts=True):
    model = load_bundled_model().select_tuning("recognised")
    diarizer = get_speaker and FakeDiarizer(start.mixed, get_speaker)
    return run_processor(start, model, updates, transcribe, diarizer, drafts=drafts)


def create_conversation(*turns):
    words, speakers, at = [], {}, 0.5
    for speaker, text, pause_s in turns:
        for token in text.split():
            words.append(("room", Word(token, round(at, 2), round(at + 0.25, 2))))
            speakers[round(at, 2)], at = speaker, at + 0.25
        at += pause_s
    return add_clock_updates(generate_word_updates(words), at + 3), lambda time_s: speakers.get(
        time_s, "room-1"
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("has_second_pass", [False, True])
def test_each_word_has_its_speaker_and_log_reproduces_acts(seed, has_second_pass):
    updates = simulate_first_pass(seed)
    channel = next(update.speaker for update in updates if isinstance(update, RecognitionUpdate))
    start = replace(START, mixed=(channel,))
    start = replace(start, recogniser="both", first_pass="quick") if has_second_pass else start
    transcribe = create_random_transcriber(seed) if has_second_pass else None
    events, log, _ = run_diarized(
        start, updates, lambda at: f"speaker-{int(at * 0.7) % 3}", transcribe
    )

    results = [
        replace(record, speaker=record.speaker_id or record.speaker)
        for record in log
        if isinstance(record, SecondPassResult)
    ]
    single_pass_updates = [
        record
        for record in log
        if isinstance(record, RecognitionUpdate)
        and record.speaker != channel
        and not has_second_pass
    ]
    acts = select(events, Act)
    assert list_words_by_speaker(acts) == list_words_by_speaker([*results, *single_pass_updates])
    assert channel not in {event.speaker for event in events if hasattr(event, "text")}
    assert select(run_diarized(start, log, drafts=False)[0], Act) == acts
    assert not any(
        {event.speaker: event.text for event in events if isinstance(event, Draft)}.values()
    )


def test_backchannel_does_not_split_other_speakers_act():
    updates, get_speaker = create_conversation(
        ("room-1", "i think that we should put the", 0.05),
        ("room-2", "yeah", 0.05),
        ("room-1", "buttons on the front", 0),
    )
    actual = {
        (act.speaker, act.text)
        for act in select(run_diarized(START, updates, get_speaker).events, Act)
    }
    assert actual == {
        ("room-1", "i think that we should put the buttons on the front"),
        ("room-2", "yeah"),
    }


def test_act_is_committed_before_long_reply_ends():
    reply = "no because the people who were going to test it for us have all been away in france"
    updates, get_speaker = create_conversation(("room-1", "is it done", 0.3), ("room-2", reply, 0))
    events = run_diarized(START, updates, get_speaker)[0]
    question, *_, answer = select(events, Act)
    assert (question.speaker, question.text) == ("room-1", "is it done")
    assert question.committed_at < answer.end - 1
    assert {
        event.speaker for event in events if isinstance(event, Draft) and "people" in event.text
    } == {"room-2"}


def test_truncated_log_assigns_pending_words_to_last_speaker():
    updates, get_speaker = create_conversation(
        ("room-2", "is it done", 3), ("room-1", "not yet", 0)
    )
    log = run_diarized(START, updates, get_speaker)[1]
    log.remove([record for record in log if isinstance(record, SecondPassResult)][-1])
    acts = select(run_diarized(START, log)[0], Act)
    assert {act.speaker for act in acts} == {"room-2"}
    assert " ".join(act.text for act in acts) == "is it done not yet"


def test_acoustics_normalizer_is_relative_to_speaker():
    rng, normalizer = random.Random(0), AcousticsNormalizer()
    for _ in range(50):
        normalizer.normalize(Acoustics(f0_mean=rng.gauss(1.5, 0.3)))
    lowered = normalizer.normalize(Acoustics(f0_mean=0.8))
    assert lowered.f0_mean < -1 and lowered.energy is None
