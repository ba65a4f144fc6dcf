"""The example programs, on the demo meeting."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import fixtures
from tests.exports.meetings import create_act

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def log(vosk_directory, whisper_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "log.jsonl"
    models = ("--vosk-model", vosk_directory, "--whisper-model", whisper_directory)
    fixtures.run_streamer("demo", "--recogniser", "both", *models, "--log", path)
    return path


def run_example(name, *arguments, **options):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", check=True, timeout=90, **options
    ).stdout


@pytest.fixture
def served_meeting(broker, log):
    with fixtures.start_streamer("publish", log, "--mqtt", broker.url, "--stay") as server:
        server.stderr.readline()
        yield broker.url, "synthetic-demo"
        server.send_signal(signal.SIGINT)


@pytest.mark.slow
def test_summarizer_prints_five_most_important_acts(served_meeting, log):
    last_summary = run_example("summariser.py", *served_meeting).split("Summary up to")[-1]
    summary_lines = [line for line in last_summary.splitlines()[1:] if " replies: " not in line]
    top_act = max(fixtures.read_log(log, "act"), key=lambda act: act["importance"])
    assert len(summary_lines) == 5
    assert repr(top_act["text"]) in last_summary
    assert "release" in last_summary
    assert "backchannel" not in last_summary


def test_summarizer_groups_answer_with_question():
    add_act = runpy.run_path(str(EXAMPLES / "summariser.py"))["add_act"]
    acts = [
        create_act(1, "ana", "question", "when do we ship", 0, importance=0.6),
        create_act(2, "cleo", "backchannel", "hm", 2, importance=0.0, replies_to=1),
        create_act(3, "ben", "statement", "friday", 3, importance=0.01, replies_to=1),
        *(
            create_act(n, "ben", "statement", "and so on", n, importance=n / 100)
            for n in range(4, 20)
        ),
    ]
    threads = {}
    for event in acts:
        add_act(threads, event)
    assert [[a.seq for a in thread] for thread in threads.values()] == [
        [1, 3],
        [16],
        [17],
        [18],
        [19],
    ]


@pytest.mark.slow
def test_language_model_receives_all_substantive_acts(served_meeting, log, tmp_path):
    (tmp_path / "fake_model.py").write_text(
        "def complete(prompt):\n    return f'{prompt.count(chr(123))} acts'\n"
    )
    replies = run_example(
        "language_model.py",
        *served_meeting,
        "fake_model:complete",
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    counts = [int(reply.split()[0]) for reply in replies.strip().split("\n\n")]
    expected_acts = [
        act
        for act in fixtures.read_log(log, "act")
        if act["label"] not in ("backchannel", "floor_grabber")
    ]
    assert len(counts) == 2
    assert sum(counts) == len(expected_acts)


@pytest.mark.slow
def test_assistant_yields_to_interruption_but_not_backchannel(vosk):
    reactions = run_example("assistant.py", fixtures.DEMO).splitlines()
    assert "continues through 'cleo': 'right'" in reactions
    assert any(reaction.startswith("yields to 'cleo': 'sorry") for reaction in reactions)


@pytest.mark.slow
def test_in_process_example_prints_questions(log):
    assert "'cleo' asked 'did you test" in run_example("in_process.py", log).lower()
