"""Publishing and subscribing through Mosquitto."""

import json
import signal
import subprocess

import pytest

import streamer
from streamer.sinks.mqtt import sink
from tests import fixtures
from tests.fixtures import (
    MosquittoSubscriber,
    parse_events,
    read_log,
    run_streamer,
    start_streamer,
    wait_until,
)
from tests.sinks.mqtt.helpers import (
    FAST_SCORER,
    collect_acts,
)


def test_subscriber_receives_same_acts_as_stdout_and_log(broker, ctm, tmp_path):
    with MosquittoSubscriber(broker) as subscriber:
        result = run_streamer("replay", ctm, "--mqtt", broker.url, "--log", tmp_path / "log.jsonl")
        wait_until(lambda: subscriber.messages("end"))
    acts = parse_events(result.stdout, "act")
    assert subscriber.messages("act") == acts == read_log(tmp_path / "log.jsonl", "act")
    topics = {topic for _, topic, message in subscriber.received if message.get("type") == "act"}
    assert topics == {f"streamer/standup/acts/{act['label']}" for act in acts}
    assert subscriber.messages("draft")
    assert not parse_events(result.stdout, "draft")
    assert broker.status() | {"state": "ended", "last_seq": len(acts)} == broker.status()


@pytest.mark.slow
def test_reserved_characters_in_topics_are_percent_encoded(broker, tmp_path):
    ctm = fixtures.write_ctm(tmp_path / "x.ctm", 20, speakers=["a/+/#"])
    with MosquittoSubscriber(broker) as subscriber:
        run_streamer(
            "replay", ctm, *FAST_SCORER, "--mqtt", broker.url, "--meeting", "é/#", "--speed", 30
        )
        wait_until(lambda: subscriber.messages("end"))
    topics = {topic for _, topic, _ in subscriber.received[1:]}
    assert "streamer/é%2F%23/drafts/a%2F%2B%2F%23" in topics
    assert all(topic.startswith("streamer/é%2F%23/") for topic in topics)


def test_replay_fails_if_broker_is_down_at_start(ctm, tmp_path):
    url, log = f"mqtt://127.0.0.1:{fixtures.reserve_port()}", tmp_path / "log.jsonl"
    assert (
        "Could not reach"
        in run_streamer("replay", ctm, "--mqtt", url, "--log", log, status=1).stderr
    )
    assert not log.exists()


@pytest.mark.slow
def test_undelivered_acts_are_counted_and_can_be_published_later(
    broker, ctm, tmp_path, monkeypatch
):
    log = tmp_path / "log.jsonl"
    monkeypatch.setattr(sink, "DRAIN_TIMEOUT_S", 0.5)
    options = streamer.Options(scorer="ngram", mqtt=broker.url, log=log)
    with (
        pytest.raises(
            streamer.StreamerError, match=r"[1-9]\d* acts were not delivered; `streamer publish"
        ),
        streamer.replay(ctm, options=options, speed=60) as session,
    ):
        broker.kill()
        list(session)
    with MosquittoSubscriber(broker.start()) as subscriber:
        run_streamer("publish", log, "--mqtt", broker.url)
        wait_until(lambda: subscriber.messages("end"))
    assert subscriber.messages("act") == read_log(log, "act")


@pytest.mark.slow
def test_status_is_offline_after_kill(broker, ctm):
    with start_streamer("replay", ctm, *FAST_SCORER, "--mqtt", broker.url, "--speed", 1) as run:
        run.stdout.readline()
        assert broker.status()["state"] == "live"
        run.kill()
        run.communicate()
    wait_until(lambda: broker.status()["state"] == "offline")


def test_status_is_offline_after_exception(broker, ctm, tmp_path):
    log = tmp_path / "broken.jsonl"
    run_streamer("replay", ctm, *FAST_SCORER, "--log", log)
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:200], "not json\n", *lines[200:]]))
    acts = parse_events(
        run_streamer("replay", log, *FAST_SCORER, "--mqtt", broker.url, status=1).stdout, "act"
    )
    assert (broker.status()["state"], broker.status()["last_seq"]) == ("offline", len(acts))


@pytest.mark.slow
def test_publish_stay_serves_history_and_holes_are_reported_without_it(broker, tmp_path):
    log = tmp_path / "log.jsonl"
    run_streamer(
        "replay",
        fixtures.write_ctm(tmp_path / "x.ctm", 900),
        *FAST_SCORER,
        "--mqtt",
        broker.url,
        "--log",
        log,
    )
    last_seq = len(read_log(log, "act"))
    with pytest.raises(streamer.MissingActsError, match=f"Acts 1 to {last_seq} "):
        collect_acts(broker.url, run=broker.status()["run"], patience_s=1)
    holes = []
    assert collect_acts(broker.url, since=5, patience_s=1, on_hole=holes.append) == []
    assert holes == [(6, last_seq)]
    with start_streamer("publish", log, "--mqtt", broker.url, "--stay") as server:
        server.stderr.readline()
        for malformed in ("{", '{"since": -1, "reply": "x"}', '{"since": 0, "reply": "#"}'):
            request = broker.tool(
                "mosquitto_pub", "-t", "streamer/standup/history/request", "-m", malformed
            )
            subprocess.run(request, check=True)
        seqs = [[act.seq for act in collect_acts(broker.url, since=since)] for since in (0, 300)]
        server.send_signal(signal.SIGINT)
    assert seqs == [list(range(1, last_seq + 1)), list(range(301, last_seq + 1))]
    assert server.returncode == 0


@pytest.mark.slow
def test_skip_ended_waits_for_next_run(broker, ctm):
    first_acts = parse_events(
        run_streamer("replay", ctm, *FAST_SCORER, "--mqtt", broker.url).stdout, "act"
    )
    with start_streamer("replay", ctm, *FAST_SCORER, "--mqtt", broker.url, "--speed", 30) as run:
        acts = collect_acts(broker.url, skip_ended=True)
        second_acts = parse_events(run.communicate()[0], "act")
    assert first_acts[0]["run"] != second_acts[0]["run"]
    assert [(act.run, act.seq) for act in acts] == [(act["run"], act["seq"]) for act in second_acts]


def test_password_in_url_is_rejected_and_not_echoed(ctm):
    url = f"mqtt://me:hunter2@127.0.0.1:{fixtures.reserve_port()}"
    assert "hunter2" not in run_streamer("replay", ctm, "--mqtt", url, status=1).stderr


def test_events_match_published_schema(ctm):
    import jsonschema

    schema = json.loads(run_streamer("schema").stdout)
    assert schema == json.loads((fixtures.ROOT / "docs/events.schema.json").read_text())
    validator, events = (
        jsonschema.Draft202012Validator(schema),
        parse_events(run_streamer("replay", ctm, "--drafts").stdout),
    )
    assert {event["type"] for event in events} == {"start", "draft", "act", "end"}
    for event in events:
        validator.validate(event)
    assert not validator.is_valid({"type": "act", "meeting": "m"})
