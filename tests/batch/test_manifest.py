"""How an archive's fingerprints identify the recognizers."""

import hashlib
import json
import os
import shutil
import time

import msgspec
import pytest

from streamer.asr.registry import AsrConfig, RecognizerSpec
from streamer.batch.manifest import (
    ArchiveConfig,
    ArchivedMeeting,
    ArchiveManifest,
    InputFingerprint,
)
from streamer.core.events import End, Start
from streamer.pipeline.config import Options
from streamer.session_log.reader import ResourcePaths

DEFAULT_OPTIONS = {"tags": "mrda", "scorer": "neural", "commit": "balanced"}


@pytest.fixture
def meeting(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"audio")
    return ArchivedMeeting(path, [path])


@pytest.fixture
def model_directory(tmp_path):
    (directory := tmp_path / "own/model").mkdir(parents=True)
    (directory / "model.bin").write_bytes(b"original")
    return directory


def create_whisper_spec(directory):
    return RecognizerSpec("whisper", "whisper", False, directory, directory)


def create_manifest(meeting, spec, first_pass=None):
    config = ArchiveConfig(Options(**DEFAULT_OPTIONS, first_pass=first_pass), AsrConfig(spec))
    return ArchiveManifest(meeting.path.parent / "logs", config)


def write_log(meeting, spec, fingerprint=None):
    manifest = create_manifest(meeting, spec)
    (manifest.directory / ".streamer/receipts").mkdir(parents=True)
    models = {spec.name: spec.model} if spec.model else {}
    start = Start(
        meeting="a",
        speakers=("a",),
        source="audio",
        recogniser=spec.name,
        models={name: path.name for name, path in models.items()},
        **DEFAULT_OPTIONS,
    )
    paths = ResourcePaths({name: str(path) for name, path in models.items()})
    log = manifest.directory / "a.wav.jsonl"
    log.write_bytes(
        msgspec.json.Encoder().encode_lines([start, paths, End(meeting="a", at=1.0, last_seq=0)])
    )
    if fingerprint:
        manifest.write_fingerprint(meeting, fingerprint)
    return log


def is_done(meeting, spec):
    manifest = create_manifest(meeting, spec)
    fingerprint = manifest.compute_fingerprint(meeting)
    return manifest.is_unmodified(meeting) or manifest.is_done(meeting, fingerprint)


def test_model_is_identified_by_content(meeting, model_directory, tmp_path):
    spec = create_whisper_spec(model_directory)
    write_log(meeting, spec, create_manifest(meeting, spec).compute_fingerprint(meeting))
    assert create_manifest(meeting, spec).is_unmodified(meeting)
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    assert is_done(meeting, create_whisper_spec(copy))
    (copy / "model.bin").write_bytes(b"finetune")
    assert not is_done(meeting, create_whisper_spec(copy))


def test_plugin_is_identified_by_source_and_attribute(meeting, tmp_path):
    (source := tmp_path / "engines.py").write_text("SIZE = 1")
    spec = RecognizerSpec("mine", "engines:small", False, source)
    write_log(meeting, spec, create_manifest(meeting, spec).compute_fingerprint(meeting))
    assert is_done(meeting, spec)
    assert not is_done(meeting, spec._replace(choice="engines:large"))
    source.write_text("SIZE = 2")
    assert not is_done(meeting, spec)


def test_size_fingerprint_of_0_2_0_needs_the_logged_unmodified_model(
    meeting, model_directory, tmp_path
):
    other_directory = shutil.copytree(model_directory, tmp_path / "other/model")
    (other_directory / "model.bin").write_bytes(b"finetune")
    files = {"a.wav": hashlib.sha256(b"audio").hexdigest()}
    digest = hashlib.sha256(json.dumps([files, DEFAULT_OPTIONS, [[8]]], sort_keys=True).encode())
    stored = msgspec.convert({"stamps": "", "contents": digest.hexdigest()}, InputFingerprint)
    log = write_log(meeting, spec := create_whisper_spec(model_directory), stored)
    assert is_done(meeting, spec)
    assert not is_done(meeting, create_whisper_spec(other_directory))
    os.utime(log, (time.time() - 60, time.time() - 60))
    assert not is_done(meeting, spec)


def test_log_without_fingerprint_needs_the_requested_recognizer(meeting, model_directory):
    write_log(meeting, spec := create_whisper_spec(model_directory))
    assert create_manifest(meeting, spec, "whisper").can_adopt_log(meeting)
    vosk = RecognizerSpec("vosk", "vosk", True, model_directory, "small")
    assert not create_manifest(meeting, vosk, "vosk").can_adopt_log(meeting)


def test_plugin_log_without_fingerprint_is_not_adopted(meeting, model_directory):
    write_log(meeting, plugin := RecognizerSpec("mine", "engines:small", False, None))
    assert not create_manifest(meeting, plugin, plugin.choice).can_adopt_log(meeting)
    assert not create_manifest(meeting, create_whisper_spec(model_directory)).can_adopt_log(meeting)
