"""Reading AMI's summaries, training the annotator on them, and measuring it."""

import re
import tarfile
from importlib.util import find_spec

import numpy as np
import pytest

from streamer.corpora.ami import read_summarized_split
from streamer.decoder.annotator import OUTPUT_NAMES, AnnotatorNetwork
from streamer.evaluation.minutes import assess_acts, compute_average_precision
from streamer.evaluation.minutes_dataset import build_examples, build_vocabulary, simulate_decoding
from streamer.model_store.loading import ANNOTATOR_NETWORK_PATH
from tests.conftest import require
from tests.fixtures import run_streamer

DIALOGUE = [
    ("A", 5, "what colour is the case"),
    ("B", 4, "the case is yellow"),
    ("A", 1, "yeah"),
    ("B", 7, "i will order the paint"),
]


def write_meeting(directory, name, rounds=40):
    """Each round has an answered question, and ends with an act that is summarized as an action."""

    def write_xml(path, elements):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        body = "".join(elements)
        (directory / path).write_text(
            f'<nite:root xmlns:nite="http://nite.sourceforge.net/">{body}</nite:root>'
        )

    def format_pointer(role, key):
        return f'<nite:pointer role="{role}" href="x#id({key})"/>'

    for speaker in "AB":
        words, acts = [], []
        for n, (act_speaker, label, text) in enumerate(DIALOGUE * rounds):
            if act_speaker == speaker:
                first = len(words)
                for k, word in enumerate(text.split()):
                    start = 3 * n + 0.3 * k
                    words.append(
                        f'<w nite:id="w{len(words)}" starttime="{start}" endtime="{start + 0.3}">{word}</w>'
                    )
                span = f'<nite:child href="x#id(w{first})..id(w{len(words) - 1})"/>'
                acts.append(
                    f'<dact nite:id="d{n}">{format_pointer("da-aspect", f"ami_da_{label}")}{span}</dact>'
                )
        write_xml(f"words/{name}.{speaker}.words.xml", words)
        write_xml(f"dialogueActs/{name}.{speaker}.dialog-act.xml", acts)
    round_starts = range(0, 4 * rounds, 4)
    write_xml(
        f"extractive/{name}.extsumm.xml",
        (f'<nite:child href="x#id(d{n + 1})..id(d{n + 3})"/>' for n in round_starts),
    )
    write_xml(f"abstractive/{name}.abssumm.xml", ['<actions><sentence nite:id="s1"/></actions>'])
    write_xml(
        f"extractive/{name}.summlink.xml",
        (
            f"<l>{format_pointer('extractive', f'd{n + 3}')}{format_pointer('abstractive', 's1')}</l>"
            for n in round_starts
        ),
    )
    write_xml(
        f"dialogueActs/{name}.adjacency-pairs.xml",
        (
            f"<p>{format_pointer('source', f'd{n}')}{format_pointer('target', f'd{n + 1}')}</p>"
            for n in round_starts
        ),
    )


@pytest.fixture
def ami(tmp_path):
    for name in ("ES2005a", "ES2006a", "ES2004a"):
        write_meeting(tmp_path / "ami", name)
    return tmp_path / "ami"


def measure_minutes(*arguments):
    row = run_streamer("evaluate-minutes", *arguments, "--tags", "ami").stdout.partition(
        "reference"
    )[2]
    names = ("importance", "length", "top", "actions", "decisions", "replies", "baseline")
    return dict(zip(names, map(float, re.findall(r"\d\.\d+", row)), strict=False))


def test_act_range_covers_single_speaker(ami):
    (meeting,) = read_summarized_split(ami, "test")
    assert (sorted(meeting.summary_acts)[:4], sorted(meeting.actions)[:2]) == ([1, 3, 5, 7], [3, 7])
    assert (meeting.pairs[1], meeting.decisions) == ((4, 5), frozenset())


def test_average_precision_ignores_order_of_ties():
    assert compute_average_precision([3, 2, 1], [1, 0, 1]) == pytest.approx((1 + 2 / 3) / 2)
    assert compute_average_precision([1, 1, 1, 1], [1, 0, 0, 0]) == 0.25


def test_corpus_without_summaries_is_rejected(tmp_path):
    assert "extractive/" in run_streamer("evaluate-minutes", tmp_path, status=1).stderr


@pytest.mark.slow
def test_trained_annotator_fits_synthetic_corpus(ami, hub_access, tmp_path):
    require(find_spec("torch"), "The train extra")
    run_streamer("train", "minutes", ami, "--output", tmp_path, "--epochs", 150, "--members", 1)
    actual = measure_minutes(ami, "--model", tmp_path / ANNOTATOR_NETWORK_PATH)
    assert min(actual[name] for name in ("importance", "actions", "replies")) > 0.9


@pytest.mark.slow
def test_incremental_inference_matches_training_network(ami):
    require(find_spec("torch"), "The train extra")
    import torch

    from streamer.training.annotator import AnnotatorRecipe, export_arrays, fit_member

    meetings = read_summarized_split(ami, "train")
    vocabulary = build_vocabulary(meetings, [])
    aligned = simulate_decoding(meetings[0], meetings[0].meeting, "ami", 0)
    examples = build_examples(aligned, vocabulary)
    embeddings = torch.randn(len(vocabulary) + 1, 4, generator=torch.Generator().manual_seed(0))
    members = [
        fit_member([[examples]], embeddings, AnnotatorRecipe(epochs=2), seed) for seed in (0, 1)
    ]
    with torch.no_grad():
        logits, sources = map(torch.stack, zip(*(m([examples]) for m in members), strict=True))
    actual = assess_acts(aligned, AnnotatorNetwork(export_arrays(members, vocabulary)))
    expected = logits.mean(0).sigmoid().numpy()
    assert np.array([assessment[: len(OUTPUT_NAMES)] for assessment in actual]) == pytest.approx(
        expected, abs=2e-3
    )
    probabilities = sources.exp().mean(0).amax(1).numpy()
    assert [assessment.target_probability for assessment in actual][3:] == pytest.approx(
        probabilities[3:], abs=2e-3
    )


@pytest.mark.real_data
def test_bundled_annotator_outperforms_baselines(test_data, corpora):
    with tarfile.open(test_data / "corpora/ami-summaries.tar.xz") as archive:
        archive.extractall(corpora, filter="data")
    actual = measure_minutes(
        corpora / "ami", "--split", "dev", "--meetings", "IS1008a", "ES2011a", "ES2003a"
    )
    assert actual["importance"] > actual["length"] + 0.05
    assert actual["replies"] > actual["baseline"] + 0.05
