"""The minutes, as a value and in Markdown."""

import csv
import io
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from streamer.core.events import Start
from streamer.exports import markdown as md
from streamer.exports.document import build_document
from streamer.exports.minutes import build_minutes
from streamer.exports.quotations import QuotationBuilder, remove_disfluencies
from streamer.utils.formatting import is_answer_to
from tests.exports.meetings import create_act, write_log
from tests.fixtures import run_streamer
from tests.standup import VARIANTS, create_standup, strip_punctuation


def make_document(acts, **start):
    return build_document(Start(meeting="m", **start), acts)


def get_quoted_texts(acts):
    return {
        section.kind: [
            [strip_punctuation(q.text) for q in (e.quotation, *e.responses)]
            for e in section.entries
        ]
        for section in build_minutes(make_document(acts)).sections
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_entries_are_assigned_to_sections(variant):
    actual = get_quoted_texts(create_standup(**VARIANTS[variant]))
    assert actual["actions"][0][0].startswith("i'll send the report to the team on thursday")
    assert actual["proposals"][0][0] == "maybe we should move the release and lower the price"
    # With one speaker, a response is indistinguishable from a continuation.
    assert variant == "one voice" or actual["proposals"][0][1] == "that's a good idea"
    assert actual["answered"][0][0] == "where are we with the database migration"
    assert actual["answered"][0][1].startswith("the staging migration finished")
    assert actual["unanswered"] == [["what should we tell the sales team"]]
    assert any("biggest customer" in entry[0] for entry in actual["points"])


def test_one_hour_fits_two_pages():
    acts = create_standup(times=130)
    assert 3300 < acts[-1].end < 3900
    above = md.render_markdown(make_document(acts)).partition("## Transcript")[0]
    assert 60 < sum(1 + len(line) // 95 for line in above.splitlines()) <= 110


@pytest.mark.parametrize(
    ("utterance", "expected"),
    [
        ("um we could we could sh- ship the the page", "we could ship the page"),
        ("Er, I I think, um, it is it is late", "I think, it is late"),
        ("Mm.", ""),
        ("it is fifty fifty", "it is fifty fifty"),
        ("extension 5 5 oh oh, room b b", "extension 5 5 oh oh, room b b"),
        ("make it 5 mm", "make it 5 mm"),
        ("They like it. It sells.", "They like it. It sells."),
        ("pre- and post-launch", "pre- and post-launch"),
    ],
)
def test_remove_disfluencies(utterance, expected):
    assert remove_disfluencies(utterance) == expected


@pytest.mark.parametrize(
    "text",
    [
        "We drive to Walla Walla and then to New York, New York",
        "we drive to walla walla",
        "It was very very slow, no no, so so",
        "They had had it, and that that was all",
        "Please log in in June, I told you you could",
        "It goes on and on and on",
        "Call the ER or the UM office about M&M packs",
        "she works in the er on mondays",
        "Cut a few mm off, then one mm, down to 7 um",
        "uh oh the build broke",
        "Use the AND AND NOT operators",
        "It is 9 - 4, an A- average",
        "So far we have nothing",
        "Well done to the team",
        "Like charges repel each other",
        "ER",
    ],
)
def test_quotation_preserves_intended_words(text):
    source_act = create_act(1, "ana", "statement", text, 0)
    assert (
        QuotationBuilder([source_act]).build_quotation(source_act).text
        == f"{text[0].upper()}{text[1:]}."
    )


def test_quotation_joins_clauses():
    acts = [
        create_act(1, "ana", "statement", "so we need a bigger battery", 0),
        create_act(2, "ana", "statement", "because the screen draws more", 2.2),
        create_act(3, "ana", "statement", "lunch is at noon", 4.2),
    ]
    assert (
        QuotationBuilder(acts).build_quotation(acts[1]).text
        == "We need a bigger battery. Because the screen draws more."
    )


@pytest.mark.parametrize(
    ("label", "text", "replies_to", "is_answer"),
    [
        ("statement", "on friday", 1, True),
        ("statement", "on friday", None, False),
        ("backchannel", "Yeah.", 1, True),
        ("floor_grabber", "well", 1, False),
        ("question", "which one", 1, False),
    ],
)
def test_is_answer_to(label, text, replies_to, is_answer):
    question = create_act(1, "ana", "question", "do we ship", 0)
    assert (
        is_answer_to(create_act(2, "ben", label, text, 2, replies_to=replies_to), question)
        == is_answer
    )


def test_markdown_annotates_unannotated_log(tmp_path):
    log = write_log(tmp_path / "log.jsonl", create_standup())
    above, _, transcript = run_streamer("export", log, "--to", "md").stdout.partition(
        "## Transcript"
    )
    assert re.search(r"March 2026.*Length: \d+ s.*ben \d+%", above)
    assert re.search(
        r"- 00:00 \*\*ana\*\*: Where are we .*\?\n  - 00:02 \*\*ben\*\*: The staging", above
    )
    assert not re.search(r"\d\.\d", above)
    assert "are missing. Um, I'll I'll send" in transcript
    assert not re.search("Mm-hmm|Uh", transcript)
    rows = list(csv.DictReader(io.StringIO(run_streamer("export", log, "--to", "csv").stdout)))
    assert all(row["importance"] for row in rows)
    assert rows[1]["replies_to"] == "1"


def test_answering_backchannel_stays_in_transcript():
    acts = [
        create_act(1, "ana", "question", "do we ship", 0),
        create_act(2, "ben", "backchannel", "yeah", 2),
    ]
    for replies_to in (None, 1):
        text = md.render_markdown(make_document([acts[0], replace(acts[1], replies_to=replies_to)]))
        assert ("Yeah." in text.partition("## Transcript")[2]) == bool(replies_to)


@pytest.mark.parametrize(
    "text", ["<script>alert(1)</script>", "![i](x) *b*", "\x1b[2J", "http://a.b"]
)
def test_markdown_escapes_names_and_words(text):
    acts = create_standup(
        speaker=lambda name: name + text, text=lambda utterance: f"{utterance} {text}"
    )
    page = MarkdownIt().render(md.render_markdown(build_document(Start(meeting=text), acts)))
    assert "<li>" in page
    assert not re.search("<script|<img|<a |<em>b|\x1b", page)


@pytest.mark.parametrize("started", ["", "soon", "0001-01-01T00:00:00+14:00"])
def test_empty_meeting_with_invalid_date(started):
    minutes = build_minutes(make_document([], started=started))
    assert (minutes.date, minutes.sections) == ("", ())
