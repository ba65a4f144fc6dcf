"""The lags that an evaluation reports for text input."""

import json

import pytest

from streamer.cli.main import run_command
from tests.exports.meetings import ACTS, write_log


@pytest.mark.slow
def test_recognition_lag_is_not_measured_without_recognizer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "m.jsonl")
    assert run_command("export m.jsonl --to eaf --output m.eaf".split()) == 0
    lines = [f"m ana {word.start} 0.3 {word.word}\n" for word in ACTS[0].words]
    (tmp_path / "m.ctm").write_text("".join(lines))
    options = "--scorer ngram --commit balanced --jobs 1 --json r.json --html r.html"
    conditions = ["reference", "simulated=0.2", "ctm=m.ctm"]
    assert run_command(["evaluate", "m.eaf", *options.split(), "--words", *conditions]) == 0
    rows = json.loads((tmp_path / "r.json").read_bytes())["rows"]
    assert [row["lag"]["recognition"] for row in rows] == [None] * 3
    assert all(row["lag"]["commit"]["max"] > 0 for row in rows[:2])
    assert capsys.readouterr().out.count("not measured") == 3
    assert (tmp_path / "r.html").read_text("utf-8").count(">not measured<") == 3
