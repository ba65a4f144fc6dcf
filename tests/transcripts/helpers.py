"""Helpers that write, read and fuzz transcript files."""

import random

from streamer.core.errors import StreamerError
from streamer.evaluation.trials import collect_words
from streamer.transcripts.transcript import Transcript

MUTATION_COUNT = 300
_INSERTIONS = [
    b"", b"\0", b"\xff", b"\n", b",", b"|", b"+", b'"', b"-", b"nan", b"1e999", b"null",
    b"[" * 3000, b"{", b"<", b"9" * 30, b" ",
]  # fmt: skip


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_words(*paths):
    return collect_words(Transcript(paths).read_updates())


def read_texts(*paths):
    return {speaker: join_words(words) for speaker, words in read_words(*paths).items()}


def join_words(words):
    return " ".join(word.word for word in words)


def generate_mutations(text):
    rng = random.Random(0)
    for _ in range(MUTATION_COUNT):
        data = bytearray(text.encode())
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(data) + 1)
            data[offset : offset + rng.choice([0, 1, 1, 4, 30])] = rng.choice(_INSERTIONS)
        yield bytes(data)


def fuzz_reader(read, path, text):
    """Check that `read` accepts some mutations of `text`, and raises `StreamerError` for others."""
    error_count = 0
    for data in generate_mutations(text):
        try:
            read(write_file(path, data))
        except StreamerError:
            error_count += 1
    assert 0 < error_count < MUTATION_COUNT
