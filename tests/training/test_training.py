"""End-to-end training and evaluation on a custom corpus with custom labels."""

import json
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest

from streamer.core.labels import TagSet
from streamer.core.types import Acoustics, Word
from streamer.corpora.alignment import count_word_errors
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.corpora.custom import open_corpus
from streamer.corpora.simulated_asr import (
    SECOND_PASS_PROFILE,
    load_bundled_profile,
    simulate_errors,
)
from streamer.decoder.scorers.dbn import DbnEngine
from streamer.decoder.scorers.ngram import NgramEngine
from streamer.evaluation.benchmark import write_wav
from streamer.model_store.loading import load_model
from streamer.training.build import ModelBuilder, load_training_set
from streamer.training.dbn import fit_dbn
from streamer.training.ngram import Sentence, fit_ngram
from tests import fixtures
from tests.browser import evaluate_in
from tests.conftest import require
from tests.fixtures import parse_events, run_streamer

LABELS = {"what do you think": "question", "we ship on friday": "tell", "yeah": "nod"}


@pytest.fixture(scope="module")
def custom_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpora") / "mine"
    for seed, split in enumerate(["train"] * 3 + ["dev", "test", "test"]):
        (directory / split).mkdir(parents=True, exist_ok=True)
        lines, words = [], []
        for speaker, start, length, word in fixtures.generate_words(80, seed, phrases=list(LABELS)):
            words.append({"word": word, "start": start, "end": round(start + length, 2)})
            if label := LABELS.get(" ".join(w["word"] for w in words)):
                lines.append(json.dumps({"speaker": speaker, "label": label, "words": words}))
                words = []
        (directory / split / f"m{seed}.jsonl").write_text("\n".join(lines))
    return directory


def run_evaluation(custom_corpus, tmp_path, *arguments):
    run_streamer("evaluate", custom_corpus, "--json", tmp_path / "rows.json", "--force", *arguments)
    return json.loads((tmp_path / "rows.json").read_text())["rows"]


@pytest.mark.parametrize("scorer", ["ngram", "dbn", "neural"])
@pytest.mark.slow
def test_model_trained_on_custom_labels_predicts_them(custom_corpus, hub_access, tmp_path, scorer):
    require(scorer != "neural" or find_spec("torch"), "The train extra")
    (tmp_path / "more.txt").write_text("What do we ship?\nWe think so.\n")
    options = ("--epochs", 12, "--members", 1, "--text", tmp_path / "more.txt")
    run_streamer("train", scorer, custom_corpus, "--output", tmp_path, *options, timeout=600)
    model = tmp_path / scorer / "mine.json"
    streaming, offline = run_evaluation(custom_corpus, tmp_path, "--model", model, "--jobs", 1)
    assert streaming["errors"]["der"] < 10
    assert offline["errors"]["tagging"] < 5
    ctm = fixtures.write_ctm(tmp_path / "new.ctm", 20, seed=9, phrases=list(LABELS))
    assert {
        act["label"]
        for act in parse_events(run_streamer("replay", ctm, "--model", model).stdout, "act")
    } == set(LABELS.values())


@pytest.mark.slow
def test_report_has_every_condition_and_renders_in_browser(custom_corpus, tmp_path):
    run_streamer("train", "ngram", custom_corpus, "--output", tmp_path)
    ctm = fixtures.write_ctm(tmp_path / "asr.ctm", 80, meeting="m4", seed=4, phrases=list(LABELS))
    conditions = ("--words", "reference", "simulated=0.4", f"ctm={ctm}", "--commit", "balanced")
    rows = run_evaluation(
        custom_corpus,
        tmp_path,
        "--model",
        tmp_path / "ngram/mine.json",
        *conditions,
        "--html",
        tmp_path / "r.html",
    )
    assert [row["meetings"] for row in rows] == [2, 2, 1]
    assert rows[1]["errors"]["der"] > rows[0]["errors"]["der"]
    assert rows[2]["word_error_rate"] == 0
    script = "return [[...document.images].map(i => i.naturalWidth > 0), performance.getEntriesByType('resource').length]"
    assert evaluate_in((tmp_path / "r.html").read_text("utf-8"), script, tmp_path) == [
        [True] * 5,
        0,
    ]


@pytest.mark.slow
def test_pitch_term_is_fitted_from_audio(custom_corpus, tmp_path):
    for meeting in open_corpus(custom_corpus).read_meetings("train"):
        (tmp_path / meeting.name).mkdir()
        for speaker, speaker_words in meeting.words_by_speaker.items():
            hz = np.zeros(120 * 16_000)
            for word in speaker_words.words:
                span = hz[int(word.start * 16_000) : int(word.end * 16_000)]
                span[:] = np.linspace(140, 200 if word.word == "think" else 130, len(span))
            write_wav(
                tmp_path / meeting.name / f"{speaker}.wav",
                0.2 * np.sin(np.cumsum(hz)[None] * np.pi / 8000),
            )
    run_streamer("train", "dbn", custom_corpus, "--output", tmp_path, "--audio", tmp_path)
    model = load_model(tmp_path / "dbn/mine.json")
    assert np.isfinite(model.engine.mixtures[0].means).all()
    assert model.settings.pitch_energy.question[Acoustics.__struct_fields__.index("f0_slope")] > 0


def test_every_meetings_prefix_must_match(custom_corpus):
    result = run_streamer(
        "evaluate", custom_corpus, "--scorer", "ngram", "--meetings", "m4", "m0", "m9", status=1
    )
    assert "starts with m0 or m9" in result.stderr


@pytest.mark.parametrize("option", ["--json", "--html"])
def test_evaluate_rejects_existing_output_before_decoding(custom_corpus, tmp_path, option):
    run_streamer("train", "ngram", custom_corpus, "--output", tmp_path, "--tuning-words", 50)
    (report := tmp_path / "report").write_text("mine")
    command = ("evaluate", custom_corpus, "--model", tmp_path / "ngram/mine.json", option, report)
    result = run_streamer(*command, status=1)
    assert ("--force" in result.stderr, result.stdout, report.read_text()) == (True, "", "mine")
    run_streamer(*command, "--force", "--jobs", 1)
    assert "mine" in report.read_text() != "mine"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("ngram", "ngram/mine.json"),
        ("neural", "neural/network.npz"),
        ("errors", "first-pass-errors.json"),
    ],
)
def test_train_rejects_existing_output_before_training(custom_corpus, tmp_path, target, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    excerpts = ("--excerpts", tmp_path / "not-read-yet.tsv")
    assert (
        "--force"
        in run_streamer(
            "train", target, custom_corpus, "--output", tmp_path, *excerpts, status=1
        ).stderr
    )
    assert (tmp_path / name).read_text() == "mine"


def test_nothing_is_written_until_a_model_is_tuned(custom_corpus, tmp_path, monkeypatch):
    corpus = open_corpus(custom_corpus)
    builder = ModelBuilder("ngram", [load_training_set(corpus, None)], tmp_path, None, 50)
    monkeypatch.setattr(ModelBuilder, "_tune_model", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        builder.build_ngram_models()
    assert not list(tmp_path.rglob("*.npz"))


def test_language_models_sum_to_one(custom_corpus):
    corpus = open_corpus(custom_corpus)
    ngram = NgramEngine(arrays := fit_ngram(corpus.read_meetings("train"), corpus.tags))
    words = range(len(arrays["vocabulary"]) + 2)
    for context in [(1,), (1, 2), (2, 3), (0, 0)]:
        assert sum(ngram._get_probabilities(*context, word) for word in words) == pytest.approx(
            1, abs=0.01
        )
    dbn = DbnEngine(
        fit_dbn(corpus.read_meetings("train"), corpus.tags, {"text": [Sentence(["we", "ship"])]})
    )
    for model in dbn.language_models.values():
        assert sum(model.compute_probabilities(3, word, False) for word in words) == pytest.approx(
            1, abs=0.01
        )


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_simulated_errors_have_requested_rate(rate):
    words = [
        Word("x" * (n % 3) + chr(97 + n % 23) + chr(97 + n % 5), 0.3 * n, 0.3 * n + 0.3)
        for n in range(4000)
    ]
    meeting = LabeledMeeting("m", (LabeledAct("ana", "tell", tuple(words)),))
    recognized = (
        simulate_errors(meeting, load_bundled_profile(), rate).words_by_speaker["ana"].words
    )
    assert np.divide(*count_word_errors(words, recognized)) == pytest.approx(rate, abs=0.04)


@pytest.mark.slow
def test_stepwise_onnx_equals_training_network(custom_corpus):
    require(find_spec("torch"), "The train extra")
    import torch

    from streamer.decoder.scorers.neural import NeuralEngine
    from streamer.decoder.timeline import WordObservation, generate_steps
    from streamer.training.neural_dataset import extract_examples
    from streamer.training.neural_network import (
        HIDDEN_SIZE,
        LAYER_COUNT,
        NetworkShape,
        ScorerNetwork,
        export_graphs,
    )

    torch.manual_seed(0)
    meeting, tags = (
        open_corpus(custom_corpus).read_meeting("m0"),
        TagSet("mine", tuple(LABELS.values())),
    )
    meeting = simulate_errors(meeting, load_bundled_profile(SECOND_PASS_PROFILE), 0.1)
    pieces = torch.randn(3, 8)
    members = [ScorerNetwork(NetworkShape(2, [2, 3], 0), pieces).eval() for _ in range(2)]
    names = {"tag_sets": ["other", "mine"], "words": ["we", "yeah"], "pieces": ["fri", "##day"]}
    engine = NeuralEngine(
        {**export_graphs(members), **{k: np.array(v) for k, v in names.items()}}, "mine"
    )
    examples = next(
        extract_examples(meeting, engine.input_encoder, 1, dict.fromkeys(tags.labels, 0), {})
    )
    inputs = [
        torch.from_numpy(x)[:, None]
        for x in (
            examples.tokens,
            examples.timing_features,
            examples.punctuation.astype(int),
            examples.corpus_index.astype(int),
        )
    ]
    with torch.no_grad():
        encodings = [
            member.encode_words(*inputs, torch.zeros(2 * LAYER_COUNT, 1, HIDDEN_SIZE))
            for member in members
        ]

    @torch.no_grad()
    def compute_expected_costs(word, newest, checkpoint):
        logits = []
        for member, (encoded, lookahead, _) in zip(members, encodings, strict=True):
            head_input = (
                member.word_projection(encoded[word, 0]) + lookahead[newest, 0, newest - word]
            )
            if checkpoint >= 0:
                silence = torch.from_numpy(examples.silence_features[newest, checkpoint]).float()
                head_input += member.encode_silence(silence)[newest - word]
            hidden = member.apply_head(head_input + member.act_length.weight)
            logits.append(
                torch.cat([member.boundary(hidden)[:, 1:], member.label(hidden)[:, 2:]], 1)
            )
        mean = torch.stack(logits).mean(0)
        return -(mean[:, :1].sigmoid().log() + mean[:, 1:].log_softmax(1)).numpy()

    steps = list(generate_steps(meeting.generate_updates()))
    scorer, newest, checkpoint = engine.create_scorer_factory({})(), -1, -1
    for step in (step for step in steps if step.speaker == steps[0].speaker):
        newest, checkpoint = (
            (newest + 1, -1)
            if isinstance(step.observation, WordObservation)
            else (newest, checkpoint + 1)
        )
        first, costs = scorer.step(step.observation)
        for word, word_costs in enumerate(costs, first):
            assert word_costs[:, 1] == pytest.approx(
                compute_expected_costs(word, newest, checkpoint), abs=2e-4
            )
    assert newest > 30
    assert examples.punctuation.any()
