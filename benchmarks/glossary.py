"""The effect of a glossary on the accuracy of its terms, and on other words.

    python -m benchmarks.glossary MANIFEST dev|test

The terms are synthesized with Piper's voices, which need the `voices` extra. The real excerpts
contain none of them, so any change that the glossary makes there is an error.
"""

import re
import sys
import tempfile
from pathlib import Path

import jiwer

import streamer
from benchmarks.sounds import concatenate_with_noise_floor
from benchmarks.splits import read_split
from streamer.core.text import normalize_word
from streamer.corpora.simulated_audio import TTS_VOICES, synthesize_speech
from streamer.evaluation.benchmark import write_wav

NAMES = {
    "dev": "Anjali, Kowalczyk, Thandiwe, Mehmet, Caitlyn, Okonkwo, Marek Novotny, Yusuf, Ingrid, Will, Jon, Priyanka",
    "test": "Oluwaseun, Nakamura, Katharyn, Dmitri, Rajesh, Zainab, Lucia Ferreira, Stefan, Mark, Eriksson, Farouk, Aisling",
}
PRODUCTS = {
    "dev": "Kubernetes, Grafana, PostgreSQL, Terraform, Zendesk, Quillio, DataBricks, Jira, Notion, Flowbase, Redis, Visor Pro",
    "test": "Kafka, Datadog, Ansible, Figma, Kibana, Trellix, SnowPipe, Okta, Slack, Brightloom, Airtable, Nimbus One",
}
NAME_TEMPLATES = (
    "I spoke to {} about the budget this morning.",
    "Could you send the slides to {}?",
    "{} will mark the changes before we meet again.",
)
PRODUCT_TEMPLATES = (
    "We moved the whole team over to {} last month.",
    "Is there any slack in the plan for {}?",
    "{} was down again, and I have no notion why.",
)


def get_terms(split):
    return NAMES[split].split(", "), PRODUCTS[split].split(", ")


def synthesize_sentences(split):
    """Yield each term twice, with its sentence and the samples."""
    for terms, templates in zip(get_terms(split), (NAME_TEMPLATES, PRODUCT_TEMPLATES), strict=True):
        for index, term in enumerate(terms * 2):
            sentence = templates[(index + index // len(terms)) % len(templates)].format(term)
            yield (
                term,
                sentence,
                synthesize_speech(TTS_VOICES[index // 2 % len(TTS_VOICES)], sentence),
            )


def transcribe_files(paths, glossary):
    options = streamer.Options(recogniser="both", voices="off", glossary=glossary)
    with streamer.replay(*paths, options=options) as session:
        acts = [event for event in session if isinstance(event, streamer.Act)]
    return " ".join(act.text for act in sorted(acts, key=lambda act: (act.speaker, act.start)))


def normalize_text(text):
    return " ".join(map(normalize_word, text.split()))


def count_term(term, text):
    return len(re.findall(rf"\b{re.escape(term)}\b", text))


def print_term_accuracy(title, terms, reference, text):
    correct_count = sum(min(count_term(term, text), count_term(term, reference)) for term in terms)
    false_count = sum(
        max(count_term(term, text) - count_term(term, reference), 0) for term in terms
    )
    print(
        f"Synthetic speech, {title}: {correct_count} of {sum(count_term(term, reference) for term in terms)} terms "
        f"correct, {false_count} inserted, {jiwer.wer(normalize_text(reference), normalize_text(text)):.1%} word errors"
    )


def main(manifest, split):
    terms, sentences, clips = zip(*synthesize_sentences(split), strict=True)
    terms = sorted(set(terms))
    with tempfile.TemporaryDirectory() as directory:
        audio, glossary = Path(directory) / "terms.wav", Path(directory) / "glossary.txt"
        write_wav(audio, concatenate_with_noise_floor(clips)[None])
        glossary.write_text("\n".join(terms))
        for title, glossary_path in (("no glossary", None), ("glossary", glossary)):
            print_term_accuracy(
                title, terms, " ".join(sentences), transcribe_files([audio], glossary_path)
            )
        files = [list(excerpt.files.values()) for excerpt in read_split(manifest, split)]
        before, after = (
            " ".join(transcribe_files(f, glossary_path) for f in files)
            for glossary_path in (None, glossary)
        )
    changes = jiwer.process_words(before, after)
    print(
        f"Real speech: {round(changes.wer * len(before.split()))} of {len(before.split())} words changed"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
