"""Sessions, with `async with` and with `with`."""

import asyncio
import subprocess
import sys
import threading

import pytest

import streamer
from streamer import Act, End, Options, StreamerError
from streamer.pipeline import event_queue
from streamer.sinks.mqtt import sink
from tests import fixtures
from tests.fixtures import read_log, wait_until

NGRAM_OPTIONS = Options(scorer="ngram")


def collect_texts(events):
    return [event.text for event in events if isinstance(event, Act)]


def test_sync_and_async_sessions_agree_inside_a_running_loop(ctm):
    async def main():
        async with streamer.replay(ctm, options=NGRAM_OPTIONS) as session:
            async_events = [event async for event in session]
        with streamer.replay(ctm, options=NGRAM_OPTIONS) as session:
            return async_events, list(session), asyncio.all_tasks()

    threads = threading.active_count()
    async_events, sync_events, tasks = asyncio.run(main())
    assert collect_texts(async_events) == collect_texts(sync_events) != []
    assert len(tasks) == 1
    wait_until(lambda: threading.active_count() <= threads)


def test_idle_consumer_applies_backpressure_to_a_replay(tmp_path):
    ctm, log = fixtures.write_ctm(tmp_path / "x.ctm", 3000), tmp_path / "log.jsonl"
    with streamer.replay(ctm, options=Options(scorer="ngram", log=log)) as session:
        wait_until(lambda: log.read_bytes().count(b'"type":"act"') >= event_queue.QUEUED_EVENTS - 1)
        wait_until(lambda: session._runner.caller_queue._queue.is_full)
        assert len(read_log(log, "act")) < event_queue.QUEUED_EVENTS + 200
        assert collect_texts(session) == [act["text"] for act in read_log(log, "act")]


def test_idle_consumer_does_not_block_microphones(vosk, microphones, speech, tmp_path):
    program = (
        "import sys, streamer, streamer.pipeline.event_queue as event_queue; event_queue.QUEUED_EVENTS = 1\n"
        "options = streamer.Options(log=sys.argv[1], drafts=True)\n"
        "with streamer.live({'ana': 'mic_ana'}, options=options) as session:\n"
        "    print(flush=True), input(), session.pause(), print(flush=True), input()\n"
        "    session.unpause(), session.stop()\n"
        "    print(*(e.seq for e in session if isinstance(e, streamer.Act)))"
    )
    log = tmp_path / "log.jsonl"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", program, log], env=microphones.env, **pipes
    ) as run:
        run.stdout.readline()
        microphones.play("ana", speech["ana"]).wait()
        wait_until(lambda: len(read_log(log, "act")) > 1)
        print(file=run.stdin, flush=True)
        run.stdout.readline()
        microphones.play("ana", speech["ana"]).wait()
        seqs = run.communicate("\n")[0].split()
    acts = read_log(log, "act")
    assert seqs == [str(act["seq"]) for act in acts]
    assert sum("decide" in act["text"] for act in acts) == 1
    assert {gap["reason"] for gap in read_log(log, "gap")} == {"paused"}


def test_stopping_a_file_leaves_it_unfinished(ctm):
    with streamer.replay(ctm, options=NGRAM_OPTIONS, speed=1) as session:
        with pytest.raises(StreamerError, match="Only live input"):
            session.pause()
        session.stop()
        assert End not in map(type, session)


def test_caller_exception_takes_precedence_over_delivery_error(broker, ctm, monkeypatch, caplog):
    monkeypatch.setattr(sink, "DRAIN_TIMEOUT_S", 0.2)
    options = Options(scorer="ngram", mqtt=broker.url)
    with pytest.raises(KeyError), streamer.replay(ctm, options=options, speed=60) as session:
        broker.kill()
        list(session)
        raise KeyError
    assert "were not delivered" in caplog.text


def test_cancelling_leaves_the_meeting_unfinished_and_nothing_running(broker, ctm, tmp_path):
    options = Options(scorer="ngram", mqtt=broker.url, log=tmp_path / "log.jsonl")

    async def main():
        with pytest.raises(TimeoutError):
            async with (
                asyncio.timeout(None) as limit,
                streamer.replay(ctm, options=options, speed=2) as session,
            ):
                async for event in session:
                    if isinstance(event, Act):
                        limit.reschedule(0)
        return asyncio.all_tasks()

    assert len(asyncio.run(main())) == 1
    assert not read_log(options.log, "end")
    assert broker.status()["state"] == "offline"


def test_stage_error_is_raised_without_an_end_event(vosk, monkeypatch):
    monkeypatch.setattr("streamer.asr.vosk.VoskRecognizer.create_stream", lambda *_: 1 / 0)
    with (
        pytest.raises(ZeroDivisionError),
        streamer.replay(fixtures.DEMO, options=NGRAM_OPTIONS) as session,
    ):
        events = list(session)
    assert End not in map(type, events)


@pytest.mark.parametrize("speed", [0, -1, float("nan"), "max", None])
def test_invalid_speed_is_rejected(ctm, speed):
    with pytest.raises(StreamerError, match="speed"), streamer.replay(ctm, speed=speed):
        pass


def test_a_session_runs_once(ctm):
    with (session := streamer.replay(ctm, options=NGRAM_OPTIONS)):
        pass
    with pytest.raises(StreamerError, match="runs once"), session:
        pass
