"""Speech in another language yields gaps, and no acts or drafts."""

import pytest

from streamer.core.events import Act, Draft, Gap, Start
from streamer.core.types import AudioGap, ClockUpdate, NotEnglish, RecognitionUpdate, Word
from streamer.decoder.meeting_decoder import MeetingDecoder
from streamer.exports.document import build_document
from streamer.exports.eaf import render_eaf
from streamer.exports.html import render_html
from streamer.exports.markdown import render_markdown
from streamer.exports.vtt import render_vtt
from streamer.sinks.terminal.render import format_summary
from streamer.sinks.terminal.state import ViewState
from tests.decoder.helpers import (
    load_bundled_model,
    run_processor,
    select,
)

START = Start(meeting="m", speakers=("ana",), recogniser="both", first_pass="vosk")
TEXTS = ["we can start now", "zap zap zap", "zip zip zip", "that is all then"]


def create_decoder(start=START):
    model = load_bundled_model("mrda", "ngram")
    return MeetingDecoder(start, model, model.get_commit_rule("balanced"))


def transcribe(phrase):
    return NotEnglish() if phrase.words[0].word.startswith("z") else phrase.words


def run_two_passes():
    updates = []
    for index, text in enumerate(TEXTS):
        start = 6.0 * index
        words = tuple(
            Word(word, start + position / 2, start + (position + 1) / 2)
            for position, word in enumerate(text.split())
        )
        updates += [RecognitionUpdate("ana", words[-1].end, words), ClockUpdate(start + 5.9)]
    return run_processor(START, load_bundled_model("mrda", "ngram"), updates, transcribe)


def test_consecutive_non_english_phrases_form_one_gap():
    events = run_two_passes().events
    assert " ".join(act.text for act in select(events, Act)) == f"{TEXTS[0]} {TEXTS[3]}"
    assert [
        (gap.start, gap.end, gap.ongoing, gap.reason, gap.cause) for gap in select(events, Gap)
    ] == [
        (6.0, 7.5, True, "damaged", "not_english"),
        (6.0, 13.5, False, "damaged", "not_english"),
    ]


def test_drafts_are_cleared_and_then_suppressed():
    texts = [draft.text for draft in select(run_two_passes().events, Draft)]
    assert texts[texts.index(TEXTS[1]) + 1] == ""
    assert not any("zip" in text for text in texts)


def test_logged_updates_decode_to_the_same_acts_and_gaps():
    expected, log, _ = run_two_passes()
    events = run_processor(START, load_bundled_model("mrda", "ngram"), log).events
    assert select(events, Act | Gap) == select(expected, Act | Gap)


def test_a_single_pass_gap_closes_after_its_timeout():
    decoder = create_decoder(Start(meeting="m", recogniser="whisper"))
    (opened,) = decoder.process_update(RecognitionUpdate("ana", 3.0, not_english=(1.0, 3.0)))
    (closed,) = decoder.process_update(RecognitionUpdate("ben", 60.0))
    assert (opened.ongoing, closed.ongoing, closed.speaker, closed.end) == (True, False, "ana", 3.0)


def test_other_gaps_have_no_cause_field():
    (gap,) = create_decoder().process_update(AudioGap(None, 0.0, 1.0, "device"))
    assert "cause" not in gap.to_dict()


@pytest.mark.parametrize("render", [render_markdown, render_html, render_vtt, render_eaf])
def test_exports_describe_language_gap(render):
    document = render(build_document(START, run_two_passes().events))
    assert "Not transcribed from 00:06 to 00:13: ana, the speech is not English" in document


def test_terminal_view_describes_language_gap():
    state = ViewState()
    for event in [START, *run_two_passes().events]:
        state.process_event(event)
    assert any("is not English" in str(row.content) for row in state.rows)
    assert "Non-English segments: 1." in format_summary(state).plain
