"""Escaping of control characters on standard output."""

import json
import unicodedata

import pytest

from streamer.cli.main import run_command
from streamer.exports import EXPORT_FORMATS
from streamer.sinks.jsonl import write_events
from tests.exports.meetings import create_act, write_log

CONTROL_CHARACTERS = "".join(c for c in map(chr, range(0xA0)) if unicodedata.category(c) == "Cc")
BIDI_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def test_write_events_escapes_controls_and_preserves_value(capfd):
    unsafe = f"{CONTROL_CHARACTERS}{BIDI_OVERRIDES}\u061c\u200e\u200f\u2028\u2029"
    event = create_act(1, "Zoë", "statement", f"a\\\x9b{unsafe}b", 0)
    write_events([event])
    line = capfd.readouterr().out.removesuffix("\n")
    assert not set(line) & set(unsafe)
    assert "Zoë" in line
    assert json.loads(line) == event.to_dict()


@pytest.mark.parametrize("export_format", EXPORT_FORMATS)
def test_export_to_stdout_has_no_control_characters(tmp_path, capfd, export_format):
    unsafe = f"\x1b\x07\x7f\x9b{BIDI_OVERRIDES}"
    event = create_act(1, f"a{unsafe}", f"b{unsafe}", f"c{unsafe}", 0, importance=0.9)
    assert (
        run_command(
            ["export", str(write_log(tmp_path / "m.jsonl", [event])), "--to", export_format]
        )
        == 0
    )
    assert not set("".join(capfd.readouterr())) & set(unsafe)
