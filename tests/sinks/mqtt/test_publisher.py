"""Conflicts between runs of one meeting id, and the publisher's behavior in outages."""

import asyncio
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from streamer.core.events import Start
from streamer.session_log.writer import SessionLogWriter
from streamer.sinks.mqtt.connection import parse_broker
from streamer.sinks.mqtt.outbox import Outbox
from streamer.sinks.mqtt.publisher import ConnectionState, Publisher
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
    find_leaks,
)


@contextmanager
def start_live_run(broker, ctm, *options):
    with start_streamer(
        "replay", ctm, *FAST_SCORER, "--mqtt", broker.url, "--speed", 1, *options
    ) as run:
        try:
            run.id = json.loads(run.stdout.readline())["run"]
            yield run
        finally:
            run.kill()


def run_replay(broker, ctm, *options, **run_options):
    return run_streamer("replay", ctm, *FAST_SCORER, "--mqtt", broker.url, *options, **run_options)


def publish_retained_status(broker, state, last_seq):
    status = json.dumps({"meeting": "standup", "run": "old", "state": state, "last_seq": last_seq})
    options = ("-t", "streamer/standup/status", "-r", "-q", 1, "-m", status)
    subprocess.run(broker.tool("mosquitto_pub", *options), check=True)


@pytest.mark.parametrize(
    ("state", "last_seq"),
    [("ended", 9), ("ended", 0), ("offline", 9), ("offline", None), ("live", 9)],
)
@pytest.mark.slow
def test_subscriber_skips_run_without_publisher(broker, ctm, caplog, state, last_seq):
    publish_retained_status(broker, state, last_seq)
    with ThreadPoolExecutor() as pool:
        consumer = pool.submit(collect_acts, broker.url, patience_s=1)
        wait_until(lambda: consumer.done() or "waiting for the next" in caplog.text)
        stdout_events = parse_events(run_replay(broker, ctm).stdout, "act")
        assert [(act.run, act.seq) for act in consumer.result()] == [
            (act["run"], act["seq"]) for act in stdout_events
        ]
    assert caplog.text.count("No publisher answers") == 1


def test_since_without_run_logs_warning(broker, caplog):
    publish_retained_status(broker, "ended", 9)
    collect_acts(broker.url, since=9, run="old")
    assert not caplog.text
    collect_acts(broker.url, since=9)
    assert "`since` without `run`" in caplog.text


@pytest.mark.slow
def test_subscriber_waits_for_offline_publisher_and_warns_once(broker, ctm, tmp_path, caplog):
    log = tmp_path / "log.jsonl"
    with ThreadPoolExecutor() as pool:
        with (
            MosquittoSubscriber(broker) as subscriber,
            start_live_run(broker, ctm, "--log", log) as run,
        ):
            wait_until(lambda: subscriber.messages("act"))
            consumer = pool.submit(collect_acts, broker.url, patience_s=2, run=run.id)
            wait_until(lambda: any("events" in message for *_, message in subscriber.received))
        try:
            wait_until(lambda: "is offline" in caplog.text)
        finally:
            run_replay(broker, ctm, "--resume", log)
        assert len(consumer.result()) == len(read_log(log, "act"))
    assert caplog.text.count("is offline") == 1


@pytest.mark.slow
def test_second_live_run_is_refused_and_leaves_no_status_or_log(broker, ctm, tmp_path):
    log = tmp_path / "second.jsonl"
    with MosquittoSubscriber(broker) as subscriber, start_live_run(broker, ctm) as first:
        assert "Another run" in run_replay(broker, ctm, "--log", log, status=1).stderr
        run_replay(broker, ctm, "--meeting", "other")
        statuses = [m for _, topic, m in subscriber.received if topic == "streamer/standup/status"]
    assert {(status["run"], status["state"]) for status in statuses} == {(first.id, "live")}
    assert not log.exists()


@pytest.mark.slow
def test_run_replaced_during_outage_waits_for_meeting_id(broker, tmp_path):
    async def main():
        first, second = (
            create_publisher(proxy.url, tmp_path, "a"),
            create_publisher(broker.url, tmp_path, "b"),
        )
        first_task = asyncio.create_task(first.run())
        await first.wait_while(ConnectionState.STARTING)
        proxy.cut()
        second_task = asyncio.create_task(second.run())
        await second.wait_while(ConnectionState.STARTING)
        proxy.is_cut = False
        await asyncio.to_thread(wait_until, lambda: "Another run" in str(first.error))
        assert (second.error, broker.status()["run"]) == (None, "b")
        await cancel_and_wait(second_task)
        await asyncio.to_thread(wait_until, lambda: not first.error)
        assert (broker.status()["run"], broker.status()["state"]) == ("a", "live")
        await cancel_and_wait(first_task)

    with fixtures.TcpProxy(broker.port) as proxy:
        assert find_leaks(main) == []


@pytest.mark.slow
def test_run_starts_after_killed_run(broker, ctm):
    with start_live_run(broker, ctm):
        pass
    run_replay(broker, ctm)
    assert broker.status()["state"] == "ended"


@pytest.mark.slow
def test_late_will_does_not_replace_live_status(broker, ctm):
    with start_live_run(broker, ctm) as first:
        first.send_signal(signal.SIGSTOP)
        with (
            MosquittoSubscriber(broker) as subscriber,
            start_silent_run(broker, ctm.parent) as second,
        ):
            first.kill()
            wait_until(lambda: any(m.get("state") == "offline" for *_, m in subscriber.received))
            wait_until(lambda: broker.status()["run"] == second)


@contextmanager
def start_silent_run(broker, directory):
    """Yield the id of a live run without speech, so that no act republishes its status."""
    (directory / "quiet.ctm").write_text("standup ana 9000 1 hello\n")
    with start_live_run(broker, directory / "quiet.ctm") as run:
        yield broker.status()["run"]
        run.kill()


def create_publisher(url, directory, run):
    start = Start(meeting="standup", run=run)
    log_writer = SessionLogWriter(directory / f"{run}.jsonl", "create")
    log_writer.append(start)
    return Publisher(parse_broker(url), start, Outbox(log_writer), print)


async def cancel_and_wait(*tasks):
    for task in tasks:
        task.cancel()
    _, pending = await asyncio.wait(tasks, timeout=20)
    assert not pending
    for task in tasks:
        with suppress(asyncio.CancelledError):
            task.result()


def test_only_one_of_simultaneous_runs_publishes(broker, tmp_path):
    async def main():
        publishers = {run: create_publisher(broker.url, tmp_path, run) for run in "abcd"}
        tasks = [asyncio.create_task(publisher.run()) for publisher in publishers.values()]
        for publisher in publishers.values():
            await publisher.wait_while(ConnectionState.STARTING)
        connected_runs = [run for run, publisher in publishers.items() if not publisher.error]
        status = await asyncio.to_thread(broker.status)
        await cancel_and_wait(*tasks)
        assert (connected_runs, status["state"]) == ([status["run"]], "live")
        assert [start["run"] for start in subscriber.messages("start")] == connected_runs

    with MosquittoSubscriber(broker) as subscriber:
        assert find_leaks(main) == []


@pytest.mark.slow
def test_outages_and_cancellations_leak_no_tasks(broker, tmp_path):
    async def main():
        publisher = create_publisher(proxy.url, tmp_path, "a")
        task = asyncio.create_task(publisher.run())
        await publisher.wait_while(ConnectionState.STARTING)
        for _ in range(2):
            proxy.cut()
            await asyncio.to_thread(wait_until, lambda: publisher.error)
            await asyncio.sleep(0.3)
            proxy.is_cut = False
            await asyncio.to_thread(wait_until, lambda: not publisher.error)
        await cancel_and_wait(task)
        for milliseconds in range(40):  # Cancelled at every stage of connecting.
            task = asyncio.create_task(publisher.run())
            await asyncio.sleep(milliseconds / 4000)
            await cancel_and_wait(task)
        await asyncio.sleep(0.3)

    with fixtures.TcpProxy(broker.port) as proxy:
        assert find_leaks(main) == []
