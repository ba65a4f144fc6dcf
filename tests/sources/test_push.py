"""Pushing audio and words to `streamer.stream`. The audio is the synthetic demo."""

import asyncio
import json
import wave

import numpy as np
import pytest
import soxr

import streamer
from streamer import Act, End, Gap, Options, StreamerError, Word
from tests import fixtures
from tests.fixtures import read_log

NGRAM_OPTIONS = Options(scorer="ngram")
SPEAKERS = ["ana", "ben", "cleo"]


def summarize_acts(events):
    fields = ("speaker", "label", "words", "confidence", "committed_at")
    return [[getattr(event, name) for name in fields] for event in events if type(event) is Act]


def generate_speaker_words(turns):
    rows = sorted(fixtures.generate_words(turns), key=lambda row: (row[1], row[0]))
    return [
        (speaker, Word(word, start, round(start + length, 2)))
        for speaker, start, length, word in rows
    ]


async def collect_events(stream, push):
    async def push_all():
        await push(session)
        await session.end_input()

    async with asyncio.timeout(120), stream as session, asyncio.TaskGroup() as tasks:
        tasks.create_task(push_all())
        return [event async for event in session]


async def push_words(session, words):
    for speaker, word in words:
        await session.push_words(speaker, [word])


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.slow
def test_blocks_of_any_size_and_dtype_give_same_acts_as_files(vosk, demo_tracks, tmp_path, rate):
    pcm = (soxr.resample(demo_tracks[:, : 17 * 16_000].T, 16_000, rate) * 32767).astype("<i2")
    for name, track in zip(SPEAKERS, pcm.T, strict=True):
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(track.tobytes())
    converters = [
        np.copy,
        np.ndarray.tobytes,
        lambda b: b / 32768,
        lambda b: b.astype(np.int32) << 16,
    ]

    async def push(session, seed):
        rng, offset = np.random.default_rng(seed), 0
        while offset < len(pcm):
            length = int(10 ** rng.uniform(-0.1, 5))
            await session.push_audio(
                block := converters[rng.integers(4)](pcm[offset : offset + length])
            )
            if isinstance(block, np.ndarray):
                block[:] = 0  # The caller may reuse it.
            offset += length

    async def run_session():
        return await asyncio.gather(
            collect_events(streamer.stream(SPEAKERS, rate), lambda session: push(session, 0)),
            collect_events(streamer.stream(SPEAKERS, rate), lambda session: push(session, 1)),
        )

    with streamer.replay(*sorted(tmp_path.glob("*.wav"))) as session:
        expected = summarize_acts(session)
    assert [summarize_acts(events) for events in asyncio.run(run_session())] == [expected, expected]
    assert len(expected) > 4


def test_sessions_share_models(vosk):
    async def run_session():
        async with (
            streamer.stream(["a"], 8000) as first_session,
            streamer.stream(["b"], 8000) as second_session,
        ):
            return first_session._runner._components, second_session._runner._components

    first, second = asyncio.run(run_session())
    assert first.first_pass._recognizer is second.first_pass._recognizer
    assert first.model.engine is second.model.engine


def test_pushed_words_give_same_acts_as_transcript(ctm):
    stream = streamer.stream(SPEAKERS)
    events = asyncio.run(
        collect_events(stream, lambda session: push_words(session, generate_speaker_words(60)))
    )
    with streamer.replay(ctm) as session:
        assert summarize_acts(events) == summarize_acts(session)
    assert json.loads(json.dumps(events[1].to_dict())) == events[1].to_dict()
    assert [events[0].to_dict()["type"], events[-1].to_dict()["type"]] == ["start", "end"]


def test_until_commits_last_act():
    async def run_session():
        async with asyncio.timeout(60), streamer.stream(["ana"], options=NGRAM_OPTIONS) as session:
            await session.push_words("ana", [Word("any", 1, 1.2), Word("news", 1.2, 1.6)], until=5)
            return [await anext(session), await anext(session)]

    assert asyncio.run(run_session())[1].text == "any news"


@pytest.mark.slow
def test_push_applies_backpressure_and_loses_no_word():
    words, pushed = generate_speaker_words(4000), []

    async def run_session():
        async with streamer.stream(SPEAKERS, options=NGRAM_OPTIONS) as session:
            with pytest.raises(TimeoutError):
                for speaker, word in words:
                    await asyncio.wait_for(session.push_words(speaker, [word]), 3)
                    pushed.append(word)
            await session.end_input()
            return [word async for e in session if type(e) is Act for word in e.words]

    assert sorted(asyncio.run(run_session()), key=repr) == sorted(pushed, key=repr)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (np.zeros((2, 160)), "shape"),
        (np.zeros(160), "shape"),
        (np.full((160, 2), np.nan), "NaN"),
        (np.full((160, 2), np.inf), "NaN"),
        (np.full((160, 2), 9000.0), "scale"),
        (np.zeros((160, 2), complex), "complex"),
        ([[1, 2], [3]], "not a block"),
        (b"abc", "not a block"),
        (None, "shape"),
    ],
)
def test_invalid_audio_is_refused_and_session_continues(vosk, block, message):
    async def push(session):
        await session.push_audio(np.zeros((8000, 2), np.int16))
        with pytest.raises(StreamerError, match=message):
            await session.push_audio(block)
        with pytest.raises(StreamerError, match="takes audio"):
            await session.push_words("a", [])
        await session.push_audio(np.full((8000, 2), 128, np.uint8))

    assert (
        asyncio.run(collect_events(streamer.stream(["a", "b"], 8000, options=NGRAM_OPTIONS), push))[
            -1
        ].at
        == 2
    )


@pytest.mark.parametrize(
    ("speaker", "word", "message"),
    [
        ("zed", Word("no", 3, 4), "not a speaker"),
        ("ana", Word("no", float("nan"), 4), "give times"),
        ("ana", Word("no", 4, 3), "negative duration"),
        ("ana", Word("no", 0, 1), "out of order"),
        ("ana", Word("x" * 999, 3, 4), "shorten"),
        ("ana", "no", "Invalid `words`"),
    ],
)
def test_invalid_words_are_refused_and_session_continues(speaker, word, message):
    async def push(session):
        await session.push_words("ana", [Word("okay", 1, 2)])
        with pytest.raises(StreamerError, match=message):
            await session.push_words(speaker, [Word("lost", 2, 3), word])
        with pytest.raises(StreamerError, match="takes words"):
            await session.push_audio(np.zeros(9))
        await session.end_input()
        with pytest.raises(StreamerError, match="has ended"):
            await session.push_words("ana", [Word("late", 5, 6)])

    events = asyncio.run(collect_events(streamer.stream(["ana"], options=NGRAM_OPTIONS), push))
    assert [event.text for event in events if type(event) is Act] == ["okay"]


@pytest.mark.parametrize(
    "arguments", [("ana",), ([],), (["a", "a"],), ([1],), (["a"], 100), (["a"], "fast")]
)
def test_invalid_stream_arguments_are_refused(arguments):
    with pytest.raises(StreamerError):
        streamer.stream(*arguments)


@pytest.mark.slow
def test_audio_pushed_during_pause_is_muted(vosk, demo_tracks):
    samples = demo_tracks[0, : 6 * 16_000]

    async def push(session):
        await session.push_audio(samples)
        session.pause()
        await session.push_audio(samples)
        session.unpause()
        await session.push_audio(samples)

    events = asyncio.run(collect_events(streamer.stream(["ana"], 16_000), push))
    gaps = [(e.reason, e.start, e.end, e.ongoing) for e in events if type(e) is Gap]
    assert gaps == [("paused", 6, 6.1, True), ("paused", 6, 12, False)]
    assert {e.start // 6 for e in events if type(e) is Act} == {0, 2}


def test_resume_restores_pause_when_no_gap_was_logged(tmp_path):
    log = tmp_path / "log.jsonl"

    async def run_failing_session():
        async with streamer.stream(["ana"], options=Options(scorer="ngram", log=log)) as session:
            await session.push_words("ana", [Word("before", 1, 2)])
            session.pause()
            raise KeyError

    async def push(session):
        assert session.is_paused
        await session.push_words("ana", [Word("secret", 10, 11)])
        session.unpause()
        await session.push_words("ana", [Word("after", 20, 21)])

    with pytest.raises(KeyError):
        asyncio.run(run_failing_session())
    events = asyncio.run(
        collect_events(streamer.stream(["ana"], options=Options(resume=log)), push)
    )
    assert [act["text"] for act in read_log(log, "act")] == ["before", "after"]
    assert "secret" not in log.read_text()
    assert type(events[-1]) is End
