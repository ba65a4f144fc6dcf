"""Single-pass decoding with the bundled models."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import streamer
from streamer.core.events import Act, Draft, Start
from streamer.core.types import Acoustics, ClockUpdate, RecognitionUpdate, Word
from streamer.decoder.timeline import Timeline
from streamer.transcripts.transcript import Transcript
from streamer.transcripts.word_clock import generate_word_updates
from tests.decoder.helpers import (
    create_words,
    for_each_model,
    generate_timed_words,
    load_bundled_model,
    run_processor,
    seeds,
    select,
)


def decode_updates(model, updates, commit="balanced", event_type=Act):
    return select(
        run_processor(Start(meeting="m"), model, updates, commit=commit).events, event_type
    )


@for_each_model
@settings(max_examples=8)
@given(seeds, st.sampled_from(["fast", "balanced", "accurate", "offline"]))
def test_each_word_is_in_exactly_one_act(tags, scorer, seed, commit):
    words = generate_timed_words(seed)
    acts = decode_updates(load_bundled_model(tags, scorer), generate_word_updates(words), commit)
    actual = [(act.speaker, word) for act in acts for word in act.words]
    assert sorted(actual, key=lambda pair: pair[0]) == sorted(words, key=lambda pair: pair[0])
    assert [act.seq for act in acts] == list(range(1, len(acts) + 1))
    assert all(act.committed_at >= act.end and 0 <= act.confidence <= 1 for act in acts)


@for_each_model
@settings(max_examples=8)
# Whole milliseconds, as rounding could move `committed_at` to before a finer cutoff.
@given(seeds, st.integers(2000, 25_000).map(lambda cutoff_ms: cutoff_ms / 1000))
def test_committed_acts_do_not_depend_on_later_input(tags, scorer, seed, cutoff_s):
    words, model = generate_timed_words(seed), load_bundled_model(tags, scorer)
    # For a word that spans the cutoff, only its start is known.
    truncated = [
        (speaker, word if word.end < cutoff_s else Word("x", word.start, cutoff_s))
        for speaker, word in words
        if word.start < cutoff_s
    ]
    expected, partial = (
        [
            act
            for act in decode_updates(model, generate_word_updates(variant))
            if act.committed_at < cutoff_s
        ]
        for variant in (words, truncated)
    )
    assert expected == partial


@for_each_model
def test_clock_updates_do_not_change_acts(tags, scorer):
    updates = list(generate_word_updates(generate_timed_words(1)))
    clock_updates = [ClockUpdate(index * 0.07) for index in range(int(updates[-1].at / 0.07))]
    interleaved = sorted([*updates, *clock_updates], key=lambda update: update.at)
    assert decode_updates(load_bundled_model(tags, scorer), interleaved) == decode_updates(
        load_bundled_model(tags, scorer), updates
    )


def add_false_lookahead(updates, offset_s):
    return [
        replace(update, lookahead_word=Word("so", update.at + offset_s, update.at + offset_s + 0.1))
        for update in updates
    ]


@for_each_model
@settings(max_examples=4)
@given(seeds, st.sampled_from([0, 0.3, 5]))
def test_false_lookahead_word_neither_adds_nor_removes_words(tags, scorer, seed, offset_s):
    words, model = generate_timed_words(seed), load_bundled_model(tags, scorer)
    updates = add_false_lookahead(generate_word_updates(words), offset_s)
    actual = [
        (act.speaker, word) for act in decode_updates(model, updates, "fast") for word in act.words
    ]
    assert sorted(actual, key=lambda pair: pair[0]) == sorted(words, key=lambda pair: pair[0])
    assert decode_updates(model, updates, "offline") == decode_updates(
        model, generate_word_updates(words), "offline"
    )


def test_lookahead_word_commits_same_act_earlier():
    words = [word for _, word in create_words("that is a good idea what do you think")]
    without_lookahead = [
        RecognitionUpdate("ana", word.end + 0.5, (word,), pending_speech_start=word.end)
        for word in words
    ]
    with_lookahead = [
        replace(update, lookahead_word=word)
        for update, word in zip(without_lookahead, [*words[1:], None], strict=True)
    ]
    model = load_bundled_model("mrda", "neural").select_tuning("recognised")
    late, early = (
        decode_updates(model, updates)[0] for updates in (without_lookahead, with_lookahead)
    )
    assert early.text == late.text == "that is a good idea"
    assert early.committed_at < late.committed_at


@pytest.mark.parametrize("tuning", ["reference", "recognised"])
def test_session_uses_commit_rule_of_its_tuning(ctm, tuning):
    with streamer.replay(ctm, options=streamer.Options(tuning=tuning)) as session:
        acts = [event for event in session if isinstance(event, Act)]
    model = load_bundled_model("mrda", "neural").select_tuning(tuning)
    expected = decode_updates(model, Transcript([ctm], None).read_updates())
    assert [
        replace(act, meeting="m", run="", importance=None, replies_to=None) for act in acts
    ] == expected


@pytest.mark.parametrize("scorer", ["ngram", "dbn", "neural"])
def test_unambiguous_acts_get_expected_labels(scorer):
    words = (
        create_words("did you test it")
        + create_words("we need more time for the test", "ben", 2)
        + create_words("mm-hmm", start=2.9)
    )
    acts = decode_updates(
        load_bundled_model("mrda", scorer),
        generate_word_updates(sorted(words, key=lambda pair: pair[1].start)),
    )
    assert {act.text: act.label for act in acts} == {
        "did you test it": "question",
        "we need more time for the test": "statement",
        "mm-hmm": "backchannel",
    }


def test_drafts_grow_include_unstable_words_and_are_cleared():
    updates = [
        RecognitionUpdate("ana", 0.1, pending_speech_start=0, unstable_words=("did",)),
        *generate_word_updates(create_words("did you test it")),
    ]
    texts = [
        draft.text
        for draft in decode_updates(load_bundled_model("mrda", "neural"), updates, event_type=Draft)
    ]
    assert texts[0] == "did"
    assert "did you test" in texts
    assert texts[-1] == ""


@pytest.mark.parametrize(("tags", "question"), [("mrda", "question"), ("ami", "elicit_inform")])
@pytest.mark.parametrize("scorer", ["dbn", "neural"])
def test_rising_pitch_changes_costs(tags, question, scorer):
    def compute_costs(model, *acoustics):
        timeline, speaker_scorer = Timeline(), model.create_scorer_factory()()
        steps = [
            *timeline.process_update(
                RecognitionUpdate("ana", 1, (Word("friday", 0, 0.5),), acoustics)
            ),
            *timeline.advance(9),
        ]
        return [
            scores for step in steps if (scores := speaker_scorer.step(step.observation)).costs
        ][-1].costs[-1]

    model = load_bundled_model(tags, scorer)
    rising, falling = Acoustics(f0_slope=2.0), Acoustics(f0_slope=-2.0)
    label = model.tags.labels.index(question)
    assert compute_costs(model, rising)[0, 1, label] != pytest.approx(
        compute_costs(model, falling)[0, 1, label], abs=0.01
    )
    assert (compute_costs(model, Acoustics()) == compute_costs(model)).all()
    assert (compute_costs(model.without_pitch_and_energy(), rising) == compute_costs(model)).all()


@pytest.mark.parametrize(("punctuation", "label"), [(".", "statement"), ("?", "question")])
def test_punctuation_disambiguates_label(punctuation, label):
    acts = decode_updates(
        load_bundled_model("mrda", "neural"),
        generate_word_updates(create_words(f"the report is ready{punctuation}")),
    )
    assert [act.label for act in acts] == [label]
