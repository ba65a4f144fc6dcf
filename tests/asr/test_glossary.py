import pytest

from streamer.asr.base import WordHypothesis
from streamer.asr.glossary import MAX_TERMS, Glossary, read_glossary
from streamer.core.errors import StreamerError
from tests.asr.speech import SequentialSecondPass, create_phrase, join_words, select_words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "speaker", "start", "end", "expected"),
    [
        (["SearchPage", "Kubernetes"], "ana", 6.3, 9, "How is the new SearchPage going?"),
        (["Fone"], "ana", 38, 41, None),
        (["Will", "IT", "Paige", "Colin", "Mandy", "C++", "-"], "cleo", 27, 31, None),
    ],
)
def test_terms_are_applied_and_other_words_are_unchanged(
    whisper_model, chunks, first_pass, terms, speaker, start, end, expected
):
    phrase = create_phrase(speaker, select_words(first_pass[speaker], start, end))
    expected = expected or join_words(
        SequentialSecondPass(whisper_model, chunks).transcribe(phrase)
    )
    assert (
        join_words(SequentialSecondPass(whisper_model, chunks, terms).transcribe(phrase))
        == expected
    )


def test_term_takes_times_and_suffix_of_similar_words():
    hypothesis = [
        WordHypothesis("to", 0, 1, 0.9),
        WordHypothesis("send", 1, 2, 0.2),
        WordHypothesis("desk's?", 2, 3, 0.5),
    ]
    glossary = Glossary(["Grafana", "Zendesk"])
    actual = glossary.apply_terms(
        hypothesis, lambda words, term: float(words == ("to", "Zendesk's?"))
    )
    assert [word[:3] for word in actual] == [("to", 0, 1), ("Zendesk's?", 1, 3)]
    assert (
        glossary.apply_terms(hypothesis, lambda words, term: -float("Zendesk" in "".join(words)))
        == hypothesis
    )


def test_read_glossary_returns_unique_lines(tmp_path):
    path = tmp_path / "terms.txt"
    path.write_bytes("\ufeffZoë\r\n\r\n  Visor \t Pro \nZoë".encode())
    assert read_glossary(path) == ("Zoë", "Visor Pro")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\n" + b"x" * 201, "line 2"),
        ("\n".join(map(str, range(MAX_TERMS + 1))).encode(), "terms, the limit"),
        ("Zoë".encode("utf-16"), "UTF-8"),
    ],
    ids=["long", "many", "encoding"],
)
def test_read_glossary_rejects_invalid_file(tmp_path, content, message):
    (tmp_path / "terms.txt").write_bytes(content)
    with pytest.raises(StreamerError, match=message):
        read_glossary(tmp_path / "terms.txt")
