"""History and live delivery under Mosquitto's two limits on message size."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, closing

import pytest
from msgspec.structs import replace

import streamer
from streamer.core.events import Draft, End, Gap, Start, encode_json
from streamer.session_log.writer import SessionLogWriter
from streamer.sinks.mqtt import publisher
from streamer.sinks.mqtt.connection import parse_broker
from streamer.sinks.mqtt.reorder_buffer import ReorderBuffer
from streamer.sinks.mqtt.sink import MqttSink
from streamer.sinks.mqtt.subscriber import Subscriber, describe_hole
from tests import fixtures
from tests.conftest import require_programs
from tests.sinks.mqtt.helpers import (
    create_act,
    write_log,
)

SETTINGS = ["message_size_limit", "max_packet_size"]
for_each_setting = pytest.mark.parametrize("setting", SETTINGS)


@pytest.fixture(autouse=True)
def configure_test(monkeypatch):
    require_programs("mosquitto", "mosquitto_sub")
    monkeypatch.setattr(publisher, "_ECHO_TIMEOUT_S", 0.5)


def create_broker(directory, setting, limit):
    return fixtures.Mosquitto(directory, f"allow_anonymous true\n{setting} {limit}")


@asynccontextmanager
async def serve_events(broker, directory, events, warnings):
    log, start = write_log(directory, events)
    sink = MqttSink(broker.url, warnings.append, may_be_down=False)
    with closing(SessionLogWriter(log, "read")) as log_writer:
        async with asyncio.timeout(30):
            await sink.open(start, log_writer)
            try:
                await sink.drain()
                yield
            finally:
                try:
                    await sink.close()
                except streamer.StreamerError as error:
                    warnings.append(str(error))


def fetch_history(broker, directory, events):
    """Return a late subscriber's acts and holes, and the publisher's warnings."""
    holes, warnings = [], []

    async def main():
        async with serve_events(broker, directory, events, warnings):
            options = {"run": "r", "patience_s": 5, "on_hole": holes.append}
            async with aclosing(streamer.subscribe(broker.url, "standup", **options)) as acts:
                return [received async for received in acts]

    return asyncio.run(main()), holes, warnings


def get_states(subscriber):
    return [message["state"] for _, _, message in subscriber.received if "state" in message]


@for_each_setting
@pytest.mark.parametrize("limit", [1200, 4096, 65536])
def test_history_arrives_without_disconnecting_publisher(tmp_path, setting, limit):
    acts = [create_act(seq, word_count=1 + seq % 20) for seq in range(1, 301)]
    with (
        create_broker(tmp_path, setting, limit) as broker,
        fixtures.MosquittoSubscriber(broker) as subscriber,
    ):
        assert fetch_history(broker, tmp_path, acts) == (acts, [], [])
    assert "offline" not in get_states(subscriber)
    assert len([topic for _, topic, _ in subscriber.received if topic.endswith("request")]) < 10


@for_each_setting
def test_act_exactly_at_limit_is_delivered(tmp_path, setting):
    acts = [create_act(1), create_act(2, word_count=60), create_act(3)]
    # Mosquitto counts 5 bytes of a packet's header.
    overhead = len("streamer/standup/acts/statement") + 5 if setting == "max_packet_size" else 0
    with create_broker(tmp_path, setting, len(encode_json(acts[1])) + overhead) as broker:
        assert fetch_history(broker, tmp_path, acts) == (acts, [], [])


@pytest.mark.parametrize("word_count", [5, 18, 25, 41, 44, 300])
def test_events_after_last_act_are_delivered(tmp_path, word_count):
    async def main():
        subscriber = Subscriber(
            parse_broker(broker.url), "standup", ReorderBuffer(0, "r", False), 5, False
        )
        async with serve_events(
            broker, tmp_path, [create_act(1), create_act(2, word_count=word_count), gap], []
        ):
            return [item async for item in subscriber.receive_events()]

    gap = Gap(meeting="standup", run="r", speaker="ana", start=2.0, end=3.0, reason="device")
    with create_broker(tmp_path, "max_packet_size", 2100) as broker:
        items = asyncio.run(main())
    assert len(items) == 5 and gap in items
    assert isinstance(items[-1], End)


@for_each_setting
def test_only_oversized_acts_are_skipped_and_reported(tmp_path, setting):
    word_counts = {1: 90, 5: 80, 6: 300, 20: 50}
    acts = [create_act(seq, word_count=word_counts.get(seq, 10)) for seq in range(1, 21)]
    expected = [act for act in acts if act.seq not in word_counts]
    with (
        create_broker(tmp_path, setting, 2000) as broker,
        fixtures.MosquittoSubscriber(broker) as subscriber,
    ):
        received, holes, warnings = fetch_history(broker, tmp_path, acts)
        fixtures.wait_until(lambda: subscriber.messages("end"))
    assert received == expected
    assert [act["seq"] for act in subscriber.messages("act")] == [act.seq for act in expected]
    assert holes == [(seq, seq) for seq in word_counts]
    assert all("limit on message size" in describe_hole(hole) for hole in holes)
    *skip_warnings, error = warnings
    for seq, warning in zip(word_counts, skip_warnings, strict=True):
        assert f"rejects act {seq}," in warning and "access rules" not in warning
    assert "rejected 4 acts for size" in error
    assert get_states(subscriber).count("offline") <= 1


def test_old_client_receives_acts_after_oversized_one_without_run_id(tmp_path):
    async def main(broker):
        async with (
            serve_events(
                broker, tmp_path, [create_act(1), create_act(2, word_count=300), *later_acts], []
            ),
            parse_broker(broker.url).connect("released") as client,
        ):
            await client.subscribe("streamer/standup/history/reply/old")
            await client.publish("streamer/standup/history/request", '{"since":1,"reply":"old"}')
            seqs = set()
            while len(seqs) < len(later_acts):
                reply = json.loads((await anext(client.messages)).payload)
                assert reply["run"] == ""
                seqs |= {event["seq"] for event in reply["events"] if event["type"] == "act"}
            return seqs

    later_acts = [create_act(seq) for seq in range(3, 200)]
    with create_broker(tmp_path, "max_packet_size", 4096) as broker:
        assert asyncio.run(main(broker)) == set(range(3, 200))


@asynccontextmanager
async def publish_live(broker, directory, warnings):
    """Yield a function that logs and publishes events of an unfinished meeting with audio."""
    start = Start(meeting="standup", run="r", speakers=("ana", "ben"), source="audio")
    sink, batches = MqttSink(broker.url, warnings.append, may_be_down=False), asyncio.Queue()

    async def iterate_batches():
        while events := await batches.get():
            yield events

    def send_event(event):
        if not isinstance(event, Draft):
            log_writer.append(event)
        batches.put_nowait([event])

    with closing(SessionLogWriter(directory / "live.jsonl", "create")) as log_writer:
        await sink.open(start, log_writer)
        sink_task = asyncio.create_task(sink.run(iterate_batches()))
        try:
            send_event(start)
            yield send_event
        finally:
            batches.put_nowait([])
            await sink_task
            await sink.close()


def test_oversized_act_after_outage_is_skipped(tmp_path):
    async def main():
        async with publish_live(broker, tmp_path, warnings) as send_event:
            send_event(create_act(1))
            await asyncio.to_thread(
                fixtures.wait_until, lambda: broker.status().get("last_seq") == 1
            )
            broker.kill()
            await asyncio.to_thread(fixtures.wait_until, lambda: warnings)
            send_event(create_act(2, word_count=300))
            send_event(create_act(3))
            broker.start()

    warnings = []
    with create_broker(tmp_path, "max_packet_size", 2000) as broker:
        with pytest.raises(streamer.StreamerError, match="rejected 1 act for size"):
            asyncio.run(main())
        assert broker.status()["last_seq"] == 3


def test_oversized_drafts_disconnect_publisher_at_most_once(tmp_path):
    async def main():
        async with publish_live(broker, tmp_path, warnings) as send_event:
            for seq in range(1, 5):
                fields = {"speaker": "ana", "label": None, "text": "word " * 500, "at": 1.0}
                send_event(Draft(meeting="standup", run="r", **fields))
                send_event(create_act(seq))
                await wait_for_seq(seq)
            return get_states(subscriber).count("offline")

    def wait_for_seq(seq):
        return asyncio.to_thread(
            fixtures.wait_until,
            lambda: any(m.get("last_seq") == seq for *_, m in subscriber.received),
        )

    warnings = []
    with (
        create_broker(tmp_path, "max_packet_size", 2000) as broker,
        fixtures.MosquittoSubscriber(broker) as subscriber,
    ):
        assert asyncio.run(main()) <= 1
    assert warnings == []


def test_status_shows_lost_input_until_recovery_or_resume(broker, tmp_path):
    fields = {"meeting": "standup", "run": "r"}
    lost = Gap(speaker="ben", start=1.0, end=1.1, reason="device", ongoing=True, **fields)
    steps = [
        (replace(lost, reason="paused"), "ok"),
        (lost, "lost"),
        (replace(lost, ongoing=False), "ok"),
        (lost, "lost"),
        (Start(speakers=("ana", "ben"), source="audio", at=2.0, **fields), "ok"),
    ]

    def wait_for_status(expected):
        fixtures.wait_until(lambda: expected.items() <= broker.status().items(), 10)

    async def main():
        async with publish_live(broker, tmp_path, []) as send_event:
            for seq, (event, state) in enumerate(steps, 1):
                send_event(event)
                send_event(create_act(seq))
                expected = {"state": "live", "last_seq": seq, "inputs": {"ana": "ok", "ben": state}}
                await asyncio.to_thread(wait_for_status, expected)

    asyncio.run(main())
