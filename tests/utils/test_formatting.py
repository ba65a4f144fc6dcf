"""Sentence formatting and the terminal view, including names and words that contain markup."""

import io
import re

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console

from streamer.core.events import Act, Draft, Gap, Start
from streamer.core.labels import AMI
from streamer.core.types import Word
from streamer.sinks.terminal.render import Indicators, draw_screen
from streamer.sinks.terminal.state import ViewState
from streamer.utils.formatting import format_sentence

MARKUP_TEXTS = [
    "[red]x",
    "<script>alert(1)</script>",
    "=1+1",
    "\x1b[2Jgone",
    "a-->b&c",
    "![i](x) *b*",
]


def create_act(seq, speaker, label, text, start):
    words = tuple(
        Word(token, start + 0.3 * index, start + 0.3 * (index + 1))
        for index, token in enumerate(text.split())
    )
    times = {"start": start, "end": words[-1].end, "committed_at": words[-1].end + 1}
    return Act(
        meeting="m",
        seq=seq,
        speaker=speaker,
        label=label,
        confidence=0.5,
        text=text,
        words=words,
        **times,
    )


ACTS = [
    create_act(1, "ana", "elicit_inform", "did i miss anything", 0),
    create_act(2, "ana", "backchannel", "yeah", 3),
    create_act(3, "ben", "suggest", "we could ship on friday", 2),
    *(create_act(seq, text, "inform", text, 2 * seq) for seq, text in enumerate(MARKUP_TEXTS, 4)),
    create_act(10, "ben", "elicit_inform", "who tells sales", 30),
]
EVENTS = [
    Start(meeting="<b>m</b>", speakers=("ana", "ben", *MARKUP_TEXTS), labels=AMI.labels),
    *ACTS,
    Gap(meeting="m", speaker="ben", start=40, end=50, reason="device", ongoing=True),
]


def render_screen(events, width=80, height=24, label=None, scroll_offset=0):
    state = ViewState()
    for event in events:
        state.process_event(event)
    console = Console(width=width, height=height, file=io.StringIO())
    lines, _ = draw_screen(
        console, state, Indicators(["broker up"], [0.3] * 12), label, scroll_offset
    )
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


@pytest.mark.parametrize(
    ("label", "text", "expected"),
    [
        ("question", "did i win", "Did I win?"),
        ("disruption", "but th-", "But th —"),
        ("statement", "Fine,", "Fine."),
    ],
)
def test_format_sentence_capitalizes_and_punctuates(label, text, expected):
    assert format_sentence(create_act(1, "ana", label, text, 0)) == expected


@pytest.mark.parametrize(
    ("label", "text", "expected"),
    [
        ("statement", "the T_V_s and an L_C_D_, o_k", "The TVs and an LCD, OK."),
        ("statement", "call my_function on a_b_testing", "Call my_function on a_b_testing."),
        ("statement", "iPhones cost $1,500,", "iPhones cost $1,500."),
        ("statement", "Is it?", "Is it?"),
        ("statement", "Great!", "Great!"),
        ("question", "It is ready.", "It is ready?"),
        ("statement", 'She said "no."', 'She said "no."'),
    ],
)
def test_format_sentence_handles_existing_punctuation_and_spelled_letters(label, text, expected):
    assert format_sentence(create_act(1, "ana", label, text, 0)) == expected


def test_view_inlines_backchannels_and_lists_open_questions():
    text = "\n".join(
        render_screen([*EVENTS, Draft(meeting="m", speaker="ana", label=None, text="so we", at=31)])
    )
    assert "We could ship on friday. (ana: yeah)" in text
    assert re.search(r"Open questions: 1 ─+\n00:30 ben: Who tells sales\?", text)
    assert re.search(r"ben +LOST", text)
    assert re.search(r"\(draft\) +so we", text)
    assert "[red]x." in text
    assert "\x1b" not in text


def test_question_is_closed_only_by_its_reply():
    question = create_act(1, "ana", "question", "who tells sales", 0)
    unrelated = replace(create_act(2, "ben", "statement", "the door is open", 2), importance=0.1)
    reply = replace(create_act(3, "cleo", "statement", "i will", 4), importance=0.5, replies_to=1)
    assert "Open questions" in "".join(render_screen([question, unrelated]))
    assert "Open questions" not in "".join(render_screen([question, unrelated, reply]))


def test_filter_shows_one_label():
    text = "\n".join(render_screen(EVENTS, label="backchannel"))
    assert "Yeah." in text
    assert "friday" not in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (50, 12)])
def test_twelve_speakers_fit_terminal(width, height):
    names = tuple(f"参加者 {index}" for index in range(12))
    acts = [
        create_act(index + 1, names[index % 12], "inform", "so " * 30, index) for index in range(40)
    ]
    lines = render_screen(
        [Start(meeting="m" * 200, speakers=names), *acts], width, height, scroll_offset=5
    )
    assert len(lines) == height
    assert max(map(cell_len, lines)) <= width
    assert width < 80 or all(name in "\n".join(lines[:5]) for name in names)


def test_view_indicates_undiarized_room_channel():
    assert "diarization is off" in "\n".join(
        render_screen([Start(meeting="m", speakers=("room",))], 80)
    )
