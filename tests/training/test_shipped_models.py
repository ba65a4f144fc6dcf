"""Accuracy of each bundled model, on the reference words of a short development meeting."""

import json

import pytest

from tests.fixtures import run_streamer

pytestmark = [pytest.mark.real_data, pytest.mark.slow]


# Each bound is two or three points above the model's DER. One meeting cannot rank the models.
@pytest.mark.parametrize(
    ("tags", "meeting", "bounds"),
    [
        ("mrda", "Bmr030", {"ngram": 58, "dbn": 54, "neural": 39}),
        ("ami", "IS1008a", {"ngram": 75, "dbn": 69, "neural": 63}),
    ],
)
def test_der_is_within_its_bound(corpora, tmp_path, tags, meeting, bounds):
    results_path = tmp_path / "results.json"
    options = ("--split", "dev", "--meetings", meeting, "--scorer", *bounds, "--commit", "balanced")
    run_streamer("evaluate", corpora / tags, *options, "--jobs", 1, "--json", results_path)
    ders = {
        row["system"]: row["errors"]["der"] for row in json.loads(results_path.read_text())["rows"]
    }
    for scorer, bound in bounds.items():
        assert ders[scorer] < bound, ders
