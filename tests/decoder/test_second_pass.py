"""Two-pass decoding, with a fake second pass."""

from dataclasses import replace as replace_dataclass
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from streamer.core.events import Act, Draft, Start
from streamer.core.types import (
    RecognitionUpdate,
    SecondPassResult,
    Word,
)
from streamer.transcripts.word_clock import generate_word_updates
from tests.decoder.helpers import (
    FakeDiarizer,
    add_clock_updates,
    create_random_transcriber,
    create_words,
    for_each_model,
    generate_timed_words,
    list_words_by_speaker,
    load_bundled_model,
    run_processor,
    seeds,
    select,
    simulate_first_pass,
)

START = Start(meeting="m", source="audio", recogniser="both", first_pass="quick")


def create_model(tags="mrda", scorer="neural", **tuning_changes):
    model = load_bundled_model(tags, scorer).select_tuning("recognised")
    tunings = {"refined": replace(model.for_second_pass().tuning, **tuning_changes)}
    return replace_dataclass(model, settings=replace(model.settings, tunings=tunings))


def run_two_passes(model, updates, transcribe=None, commit="balanced", start=START, **options):
    return run_processor(start, model, updates, transcribe, commit=commit, **options)


@settings(max_examples=10)
@given(seeds, st.integers(1, 500), st.booleans())
@pytest.mark.slow
def test_output_is_independent_of_submit_lead_and_log_reproduces_acts(
    seed, lead_count, is_diarized
):
    start, updates = replace(START, mixed=("ana",) * is_diarized), simulate_first_pass(seed)
    diarizer = FakeDiarizer(start.mixed, lambda time_s: f"ana-{int(time_s * 0.7) % 3 + 1}", ())
    options = {"start": start, "diarizer": diarizer if is_diarized else None}
    expected, actual = (
        run_two_passes(
            create_model(), updates, create_random_transcriber(seed), lead_count=count, **options
        )
        for count in (0, lead_count)
    )
    assert actual == expected
    assert select(run_two_passes(create_model(), actual.log, start=start).events, Act) == select(
        actual.events, Act
    )


@for_each_model
@settings(max_examples=6)
@given(seeds, st.sampled_from(["fast", "accurate", "offline"]), st.sampled_from([None, -2, 1]))
@pytest.mark.slow
def test_log_reproduces_acts_with_all_second_pass_words(tags, scorer, seed, commit, join_cost):
    model = create_model(tags, scorer, join_cost=join_cost)
    events, log, phrases = run_two_passes(
        model, simulate_first_pass(seed), create_random_transcriber(seed), commit
    )
    assert list_words_by_speaker(phrases) == list_words_by_speaker(select(log, RecognitionUpdate))
    assert list_words_by_speaker(select(events, Act)) == list_words_by_speaker(
        select(log, SecondPassResult)
    )
    replayed, _, _ = run_two_passes(model, log, commit=commit, drafts=seed % 2)
    assert [event for event in replayed if type(event) is not Draft] == [
        event for event in events if type(event) is not Draft
    ]
    assert not any({draft.speaker: draft.text for draft in select(events, Draft)}.values())


@for_each_model
@settings(max_examples=4)
@given(seeds, st.floats(0.2, 1))
@pytest.mark.slow
def test_any_model_decodes_truncated_log(tags, scorer, seed, fraction):
    _, log, _ = run_two_passes(
        create_model(), simulate_first_pass(seed), create_random_transcriber(seed)
    )
    log = log[: int(len(log) * fraction)]
    acts = select(run_two_passes(create_model(tags, scorer), log, commit="fast")[0], Act)
    for speaker in {update.speaker for update in select(log, RecognitionUpdate)}:
        first_pass, results = (
            [record for record in select(log, record_type) if record.speaker == speaker]
            for record_type in (RecognitionUpdate, SecondPassResult)
        )
        expected = (
            list_words_by_speaker(results)
            + list_words_by_speaker(first_pass)[
                sum(record.replaced_word_count for record in results) :
            ]
        )
        assert list_words_by_speaker(act for act in acts if act.speaker == speaker) == expected
    assert {act.recogniser for act in acts} <= {"quick", "slow"}


@settings(max_examples=10)
@given(seeds)
@pytest.mark.slow
def test_phrases_are_ordered_and_bounded_by_adjacent_phrases(seed):
    _, _, phrases = run_two_passes(
        create_model(), simulate_first_pass(seed), create_random_transcriber(seed)
    )
    assert all(
        phrase.previous_end <= phrase.start < phrase.end <= phrase.next_start for phrase in phrases
    )
    for before, after in pairwise(sorted(phrases, key=lambda phrase: phrase.speaker)):
        assert before.speaker != after.speaker or before.end == pytest.approx(after.previous_end)


@settings(max_examples=10)
@given(seeds)
@pytest.mark.slow
def test_without_join_cost_each_phrase_is_committed_immediately(seed):
    events, log, _ = run_two_passes(
        create_model(join_cost=None), simulate_first_pass(seed), create_random_transcriber(seed)
    )
    result_times = {
        (record.speaker, word): record.at
        for record in select(log, SecondPassResult)
        for word in record.words
    }
    assert all(
        act.committed_at < result_times[act.speaker, act.words[0]] + 0.1
        for act in select(events, Act)
    )


def test_single_pass_decoding_ignores_second_pass_results():
    _, log, _ = run_two_passes(create_model(), simulate_first_pass(0), create_random_transcriber(0))
    acts = select(
        run_two_passes(
            create_model(), log, start=replace(START, recogniser="quick", first_pass=None)
        )[0],
        Act,
    )
    assert list_words_by_speaker(acts) == list_words_by_speaker(select(log, RecognitionUpdate))
    assert {act.recogniser for act in acts} == {"quick"}
    (act, *_) = select(run_two_passes(create_model(), log, start=Start(meeting="m"))[0], Act)
    assert "recogniser" not in msgspec.to_builtins(act)


def test_wordless_vad_segment_can_become_act():
    updates = add_clock_updates(
        [RecognitionUpdate("ana", 1.1, pending_speech_start=1.0), RecognitionUpdate("ana", 1.7)], 5
    )
    events, _, (phrase,) = run_two_passes(
        create_model(), updates, lambda _: [Word("Mm-hmm.", 1.0, 1.4)]
    )
    assert phrase[:6] == ("ana", 1.0, 1.7, (), 0.0, 1.7)
    (act,) = select(events, Act)
    assert (act.text, act.recogniser, act.committed_at) == ("Mm-hmm.", "slow", 1.7)


def create_scripted_input(first_pass_text, second_pass_text):
    """Return first-pass updates, and a second pass that replaces the text word by word."""
    replacements = dict(
        zip(create_words(first_pass_text), create_words(second_pass_text), strict=True)
    )
    updates = add_clock_updates(generate_word_updates(create_words(first_pass_text)), 8)
    return updates, lambda phrase: [replacements["ana", word][1] for word in phrase.words]


def test_second_pass_words_split_phrase():
    updates, transcribe = create_scripted_input(
        "we need to see the end of the test", "That is a good idea. What do you think?"
    )
    events, _, phrases = run_two_passes(create_model(), updates, transcribe)
    assert len(phrases) == 1
    assert [(act.text, act.label) for act in select(events, Act)] == [
        ("That is a good idea.", "statement"),
        ("What do you think?", "question"),
    ]


def test_second_pass_words_join_two_phrases_and_draft_shows_both():
    updates, transcribe = create_scripted_input(
        "that is a good idea what do you think", "I would like to know what the tests say."
    )
    events, _, phrases = run_two_passes(create_model(join_cost=0.0), updates, transcribe)
    assert len(phrases) == 2
    assert [act.text for act in select(events, Act)] == ["I would like to know what the tests say."]
    assert "I would like to know what do you think" in [
        draft.text for draft in select(events, Draft)
    ]


def test_single_speaker_channel_has_lower_phrase_lag_than_diarized_channel():
    def compute_mean_lag_s(start):
        lags_s = []
        for seed in range(5):
            _, log, _ = run_two_passes(
                create_model(), simulate_first_pass(seed), lambda phrase: None, start=start
            )
            lags_s += [
                record.at - record.words[-1].end
                for record in log
                if isinstance(record, SecondPassResult) and record.words
            ]
        return sum(lags_s) / len(lags_s)

    channels = tuple({speaker for seed in range(5) for speaker, _ in generate_timed_words(seed)})
    assert compute_mean_lag_s(START) < compute_mean_lag_s(replace(START, mixed=channels))
