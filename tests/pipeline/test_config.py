"""The precedence of option sources, and the lookup of recognizers."""

import sys

import pytest

from streamer import Options, StreamerError
from streamer.asr.registry import find_recognizer
from streamer.core.events import Start, encode_json
from streamer.pipeline.config import resolve_options
from streamer.session_log.resume import ResumeState
from streamer.session_log.writer import SessionLogWriter

PLUGIN_SOURCE = """
class Fixed:
    name = "fixed"

    def transcribe(self, samples):
        return "Hello."

instance, number = Fixed(), 3
def create(): return Fixed()
def fail(): raise OSError("no weights")
"""


@pytest.fixture
def create_state(tmp_path):
    def create_state(**fields):
        (path := tmp_path / "log.jsonl").write_bytes(
            encode_json(Start(meeting="m", **fields)) + b"\n"
        )
        state = ResumeState(writer := SessionLogWriter(path, "resume"))
        writer.close()
        return state

    return create_state


@pytest.fixture
def plugin_module(tmp_path, monkeypatch):
    """The name of a module in the working directory."""
    (tmp_path / f"{tmp_path.name}.py").write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    return tmp_path.name


def test_options_override_log_which_overrides_environment_and_defaults(create_state, monkeypatch):
    monkeypatch.setenv("STREAMER_VOICES", "2")
    monkeypatch.setenv("STREAMER_SPEAKER_MODEL", "speakers.onnx")
    state = create_state(voices="3", commit="fast", scorer="dbn")
    options = resolve_options(Options(scorer="ngram"), state)
    resolved = (options.scorer, options.voices, options.commit, options.speaker_model, options.tags)
    assert resolved == ("ngram", "3", "fast", "speakers.onnx", "mrda")
    assert resolve_options(options) == options


@pytest.mark.parametrize(
    "options, expected",
    [
        (Options(), ("vosk", "none")),
        (Options(recogniser="both"), ("vosk", "whisper")),
        (Options(second_pass="a:b"), ("vosk", "a:b")),
        (Options(recogniser="both", first_pass="a:b"), ("a:b", "whisper")),
    ],
)
def test_passes_override_the_recogniser_preset(options, expected):
    resolved = resolve_options(options)  # The test environment selects `vosk`.
    assert (resolved.first_pass, resolved.second_pass) == expected


@pytest.mark.parametrize("options", [Options(recogniser="kaldi"), Options(voices=0)])
def test_invalid_value_is_rejected(options):
    with pytest.raises(StreamerError, match=r"'kaldi'|'0'"):
        resolve_options(options)


def test_log_never_selects_a_module_to_import(create_state):
    state = create_state(recogniser="both", first_pass="vosk", second_pass="os:abort")
    with pytest.raises(StreamerError, match="name it again with --second-pass"):
        resolve_options(Options(), state)
    assert resolve_options(Options(second_pass="a:b"), state).second_pass == "a:b"


@pytest.mark.parametrize("attribute", ["Fixed", "instance", "create"])
def test_plugin_may_be_a_class_an_instance_or_a_factory(plugin_module, attribute):
    spec = find_recognizer(f"{plugin_module}:{attribute}")
    assert (spec.name, spec.is_streaming, spec.path.stem) == ("fixed", False, plugin_module)
    assert spec.load().transcribe([]) == "Hello."


@pytest.mark.parametrize(
    "attribute, message",
    [("number", "not a recognizer"), ("fail", "no weights"), ("missing", "AttributeError")],
)
def test_broken_plugin_is_reported_with_its_cause(plugin_module, attribute, message):
    with pytest.raises(StreamerError, match=message):
        find_recognizer(f"{plugin_module}:{attribute}")


def test_entry_point_registers_a_name(plugin_module, tmp_path):
    (metadata := tmp_path / "fixed-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: fixed\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[streamer.recognizers]\nown = {plugin_module}:Fixed\n"
    )
    sys.path.append(str(tmp_path))
    assert find_recognizer("own").name == "fixed"
    with pytest.raises(StreamerError, match="use vosk, whisper, own, or MODULE:ATTRIBUTE"):
        find_recognizer("unknown")
