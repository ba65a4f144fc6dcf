"""Seeded fuzzing of the readers of room files, session logs, corpora and MQTT messages."""

import json

import pytest

from streamer.audio.capture.devices import Device
from streamer.audio.capture.room_config import RoomEntry, find_candidate_inputs, read_room
from streamer.core.errors import StreamerError
from streamer.core.types import Word
from streamer.corpora.custom import open_corpus
from streamer.session_log.reader import SessionLogReader
from streamer.sinks.mqtt.connection import parse_broker
from streamer.sinks.mqtt.reorder_buffer import ReorderBuffer
from streamer.sinks.mqtt.subscriber import Subscriber
from streamer.sinks.terminal.state import ViewState
from tests import fixtures
from tests.transcripts.helpers import (
    fuzz_reader,
    generate_mutations,
    write_file,
)

ROOM = '[[speaker]]\nname = "Zoë"\ndevice = "USB Headset"\nchannel = 1\nport = "1-1"\n'
NITE = 'xmlns:nite="http://nite.sourceforge.net/"'
CORPORA = {
    "mrda": {
        "X1.dadb": "1,2,X1-c0_1,A,1+1.2+o_k|1.3+1.5+why|XXXX+XXXX+{not}|1.6+2+th-,fg|qw.%--,X1-c0,me1,,,\n3,4,X1-c0_3,A,3+4+test,z,X1-c0,me1,,,\n",
        "X1.trans": "X1-c0_1,okay | why not th- ==,o_k | why {not} th- ==\nX1-c0_3,test .,test .\n",
    },
    "ami": {
        "words/ES1a.A.words.xml": f'<nite:root {NITE}><w nite:id="w0" starttime="1" endtime="3">Go</w><vocalsound nite:id="w1"/><w nite:id="w2" starttime="3" endtime="3" punc="true">.</w></nite:root>',
        "dialogueActs/ES1a.A.dialog-act.xml": f'<nite:root {NITE}><dact><nite:pointer href="t#id(ami_da_6)"/><nite:child href="w#id(w0)..id(w2)"/></dact></nite:root>',
    },
    "own": {
        "train/a.jsonl": "".join(
            f'{{"speaker":"a","label":"{n}","words":[{{"word":"x","start":{n},"end":9}}]}}\n'
            for n in (1, 2)
        )
    },
}


def test_identical_headsets_are_matched_by_port_or_else_ambiguous():
    def create_headsets(*ports):
        return [
            Device(n, f"USB Headset (hw:{n},0)", "ALSA", 1, 48_000, p) for n, p in enumerate(ports)
        ]

    room = [
        RoomEntry("ana", "USB Headset", port="1-1"),
        RoomEntry("ben", "USB Headset", port="1-2"),
    ]
    assert [
        candidate.device.number
        for candidate in find_candidate_inputs(room[0], room, create_headsets("1-2", "1-1"))
    ] == [1]
    assert len(find_candidate_inputs(room[0], room, create_headsets("2-1", "2-2"))) == 2
    with pytest.raises(StreamerError, match="another speaker's"):
        find_candidate_inputs(room[0], room, create_headsets("1-2"))


def read_corpus(directory):
    return open_corpus(directory).read_meetings("train")[0].acts


def test_corpus_readers_parse_valid_files(tmp_path):
    for corpus, files in CORPORA.items():
        for name, text in files.items():
            write_file(tmp_path / corpus / name, text)
    acts = [(act.label, [w.word for w in act.words]) for act in read_corpus(tmp_path / "mrda")]
    assert acts == [("floor_grabber", ["o_k"]), ("disruption", ["why", "th-"])]
    assert read_corpus(tmp_path / "ami")[0][:3] == ("A", "suggest", (Word("Go", 1, 1.37),))
    assert open_corpus(tmp_path / "own").tags.labels == ("1", "2")


LOG = (fixtures.ROOT / "tests/session_log/log-v1.jsonl").read_text() + (
    '{"type":"refined","speaker":"ana","at":9,"replaces":1,"recogniser":"whisper",'
    '"words":[{"word":"No.","start":8,"end":8.5}]}\n'
)
READERS = {
    "room.toml": (ROOM, read_room),
    "a.jsonl": (LOG, lambda path: list(SessionLogReader(path).read_updates())),
}


@pytest.mark.parametrize("name", READERS)
def test_fuzzed_file_raises_only_streamer_error(tmp_path, name):
    text, read = READERS[name]
    fuzz_reader(read, tmp_path / name, text)


@pytest.mark.parametrize(
    ("corpus", "name"), [(c, n) for c, files in CORPORA.items() for n in files]
)
def test_fuzzed_corpus_raises_only_streamer_error(tmp_path, corpus, name):
    for other, text in CORPORA[corpus].items():
        write_file(tmp_path / other, text)
    fuzz_reader(lambda _: read_corpus(tmp_path), tmp_path / name, CORPORA[corpus][name])


def test_subscriber_ignores_fuzzed_messages():
    act = next(line for line in LOG.splitlines() if '"type":"act"' in line)
    run = json.loads(act)["run"]
    subscriber, state = (
        Subscriber(parse_broker("mqtt://127.0.0.1"), "m", ReorderBuffer(0, run, False), 1, True),
        ViewState(),
    )
    messages = {
        "streamer/m/status": json.dumps(
            {"meeting": "m", "run": run, "state": "live", "last_seq": 1}
        ),
        "streamer/m/acts/x": act,
        subscriber._reply_topic: f'{{"run":"{run}","since":0,"events":[{act}],"more":false}}',
    }
    for topic, text in messages.items():
        for data in [*generate_mutations(text), text.encode()]:
            for event in subscriber.process_message(topic, data, False):
                state.process_event(event)
    assert state.label_counts.total() == 1
