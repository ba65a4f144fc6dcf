"""The HTML report and the predictions CSV of `evaluate`."""

import csv
import json
from collections import Counter

import msgspec
import pytest

from streamer.core.types import RecognitionUpdate
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.evaluation.html_report import assign_system_colors, plot_errors
from streamer.evaluation.results import ResultRow
from streamer.evaluation.trials import create_recognized_trial, list_predictions
from tests.browser import PHONE, launch_chromium
from tests.exports.meetings import create_act, repeat_acts, write_log
from tests.fixtures import run_streamer, start_streamer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """Evaluate the bundled models against a corrected export."""
    directory = tmp_path_factory.mktemp("evaluated")
    log = write_log(directory / "m.jsonl", repeat_acts(5))
    run_streamer("export", log, "--to", "eaf", "--output", directory / "m.eaf")
    options = "--scorer ngram dbn --words reference simulated=0.4 --json r.json --html r.html"
    run_streamer(
        "evaluate", directory / "m.eaf", *options.split(), "--predictions", "p.csv", cwd=directory
    )
    return directory, msgspec.convert(
        json.loads((directory / "r.json").read_bytes())["rows"], list[ResultRow]
    )


def test_json_is_written_when_stdout_is_closed(evaluated, tmp_path):
    options = ("--scorer", "ngram", "--json", tmp_path / "r.json")
    with start_streamer("evaluate", evaluated[0] / "m.eaf", *options) as run:
        run.stdout.close()
        assert "Traceback" not in run.stderr.read()
    assert json.loads((tmp_path / "r.json").read_bytes())["rows"]


def test_prediction_outcomes_match_error_rates(evaluated):
    directory, rows = evaluated
    lines = list(csv.DictReader((directory / "p.csv").read_text("utf-8-sig").splitlines()))
    assert "'=1+1" in {line["text"] for line in lines}
    for row in rows:
        run = {"system": row.system, "commit": row.commit, "words": row.words}
        outcomes = Counter(line["outcome"] for line in lines if run.items() <= line.items())
        assert outcomes.pop("invented", 0) == row.inserted_acts
        assert outcomes.total() == 35
        assert 100 - outcomes["right"] / 0.35 == pytest.approx(row.errors["der"], abs=0.01)


def test_list_predictions_classifies_each_outcome():
    expected = [create_act(1, "ana", "statement", "we ship today", 5 * n) for n in range(4)]
    predicted = [
        expected[0],
        create_act(2, "ana", "question", "we ship today", 5),
        create_act(3, "ana", "statement", "we ship", 10),
        create_act(4, "ana", "disruption", "today", 10.7),
        create_act(5, "ana", "statement", "the", 30),
    ]
    reference = LabeledMeeting("m", tuple(LabeledAct("ana", a.label, a.words) for a in expected))
    trial = create_recognized_trial(
        reference, [RecognitionUpdate("ana", a.end, a.words) for a in predicted], "audio"
    )
    assert [prediction[-3:] for prediction in list_predictions(trial, predicted)] == [
        ("statement", "we ship today", "right"),
        ("question", "we ship today", "labelled wrongly"),
        ("statement | disruption", "we ship | today", "cut wrongly"),
        ("", "", "not heard"),
        ("statement", "the", "invented"),
    ]


def test_plot_has_published_results_and_one_color_per_system(evaluated):
    _, rows = evaluated
    colors = assign_system_colors(rows)
    figure = plot_errors(
        "mrda", rows, colors, "", lambda r: r.word_error_rate or 0, lambda r: r.commit
    )
    main_panel, paper_panel = figure.axes
    assert {62.3, 71.4} <= {line.get_ydata()[0] for line in paper_panel.lines}
    assert Counter(curve[0].get_color() for curve in main_panel.containers) == {
        colors["ngram"]: 2,
        colors["dbn"]: 2,
    }


def test_report_fits_phone_viewport_and_defines_its_terms(evaluated, tmp_path):
    with launch_chromium(tmp_path) as browser:
        tab = browser.open((evaluated[0] / "r.html").as_uri(), PHONE)
        assert tab.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
        tables = tab.evaluate(
            "[...document.querySelectorAll('table')].map(t => [...t.rows].map(r => [...r.cells].map(c => c.textContent)))"
        )
        defined = tab.evaluate(
            "[...document.querySelectorAll('dt')].map(t => t.textContent.slice(0, -1))"
        )
    columns = [column for table in tables for column in zip(*table, strict=True)]
    assert all(any(cells) for _, *cells in columns)
    undefined = {heading.partition(",")[0] for heading, *_ in columns} - set(defined)
    assert undefined == {
        "Label",
        "Acts",
        "Reference acts",
        "Meetings or excerpts",
        "Meetings with acts",
    }
