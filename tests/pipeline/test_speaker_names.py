import asyncio

import pytest

import streamer
from streamer.core.errors import StreamerError
from streamer.core.events import Start, encode_json
from streamer.pipeline.speaker_names import SpeakerNames
from streamer.session_log.reader import SessionLogReader, SpeakerNameRecord
from tests import fixtures
from tests.terminal import Terminal


def test_a_log_gives_each_speakers_latest_name(tmp_path):
    assignments = [("room-1", "Anna"), ("room-2", "Ben"), ("room-1", "Ana"), ("room-2", "")]
    records = [
        Start(meeting="m", speakers=("room",)),
        *(SpeakerNameRecord(*pair) for pair in assignments),
    ]
    (path := tmp_path / "log.jsonl").write_bytes(b"".join(encode_json(r) + b"\n" for r in records))
    assert SessionLogReader(path).read_names() == {"room-1": "Ana"}


def test_merged_speakers_follow_a_later_name_and_can_be_separated():
    speaker_names = SpeakerNames(["room-1", "room-2", "room-3"], {})
    speaker_names.set_name("room-3", "room-1")
    assert speaker_names.set_name("room-1", " Ana ") == [
        SpeakerNameRecord("room-1", "Ana"),
        SpeakerNameRecord("room-3", "Ana"),
    ]
    speaker_names.set_name("room-2", "room-1")
    speaker_names.set_name("room-3", "")
    assert speaker_names.names == {"room-1": "Ana", "room-2": "Ana"}
    for speaker, name in (("nobody", "Ben"), ("room-1", "x" * 201), ("room-1", None)):
        with pytest.raises(StreamerError):
            speaker_names.set_name(speaker, name)


def test_names_reach_subscribers_late_joiners_and_the_log_but_no_act(broker, tmp_path):
    log, received_names = tmp_path / "log.jsonl", []

    async def collect_acts():
        return [
            act
            async for act in streamer.subscribe(
                broker.url, "standup", on_names=received_names.append
            )
        ]

    async def run_meeting():
        options = streamer.Options(meeting="standup", mqtt=broker.url, log=log)
        async with streamer.stream(["a", "b"], options=options) as session:
            subscriber_task = asyncio.create_task(collect_acts())
            session.name("a", "Ana")
            await session.push_words("a", [streamer.Word("hello", 0.0, 0.5)])
            async with asyncio.timeout(60):
                while not received_names:
                    await asyncio.sleep(0.02)
            await session.end_input()
            return await subscriber_task

    assert [act.speaker for act in asyncio.run(run_meeting())] == ["a"]
    assert (
        received_names
        == [broker.status()["names"]]
        == [SessionLogReader(log).read_names()]
        == [{"a": "Ana"}]
    )

    fixtures.run_streamer(
        "replay", log, "--log", again := tmp_path / "again.jsonl", "--meeting", "again"
    )
    fixtures.run_streamer("publish", again, "--mqtt", broker.url)
    assert broker.status("again")["names"] == {"a": "Ana"}


@pytest.mark.realtime
def test_a_name_typed_in_the_view_holds_any_letters_and_shows_in_watch(broker, ctm, tmp_path):
    log, name = tmp_path / "log.jsonl", "Zoë q pàjk"
    replay = ("replay", ctm, "--speed", 1, "--log", log, "--mqtt", broker.url)
    with Terminal() as terminal, fixtures.start_streamer(*replay, **terminal.popen_options) as run:
        try:
            terminal.wait_for_output("n name")
            terminal.wait_for_cbreak_mode()
            terminal.send_keys("nwrong\x1b")
            terminal.send_keys(f"n{name}x\x7f\r")
            (named,) = fixtures.wait_until(lambda: fixtures.read_log(log, "named"))
            assert named["name"] == name and run.poll() is None
            with (
                Terminal() as other,
                fixtures.start_streamer(
                    "watch", "--mqtt", broker.url, **other.popen_options
                ) as watch,
            ):
                try:
                    other.wait_for_output(name)
                finally:
                    watch.kill()
        finally:
            run.kill()
