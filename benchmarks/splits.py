"""Which excerpts of real audio are for tuning, and which for reporting."""

from pathlib import Path

from streamer.corpora.ami import TEST_PREFIXES
from streamer.corpora.excerpts import read_manifest

SPLITS = ("dev", "test")


def read_split(manifest, split):
    is_test = SPLITS.index(split) == 1
    excerpts = read_manifest(Path(manifest))
    return [e for e in excerpts if e.meeting.startswith(tuple(TEST_PREFIXES.split())) == is_test]
