"""The HTML export in Chromium, driven by mouse and keyboard."""

import base64
import io
import re
from contextlib import ExitStack, closing

import av
import numpy as np
import pympi
import pytest

from streamer.audio.frames import Frame
from streamer.audio.writer import AudioRecorder
from streamer.cli.main import run_command
from streamer.core.events import Gap, encode_json
from tests.browser import DESKTOP, PHONE, launch_chromium
from tests.exports.meetings import ACTS, create_act, repeat_acts
from tests.exports.meetings import write_log as write_log_without_run
from tests.utils.test_formatting import EVENTS, MARKUP_TEXTS

SHOWN = "[...document.querySelectorAll('.act:not([hidden])')].map(row => +row.id.slice(4))"
MARKED = "[...document.querySelectorAll('mark')].map(mark => mark.textContent)"
CURRENT = "+document.querySelector('.act.current')?.id.slice(4)"
IS_IN_VIEW = """(row => {
    const {left, top, bottom} = row.getBoundingClientRect();
    return [top + 2, bottom - 2].every(y => row.contains(document.elementFromPoint(left + 9, y)));
})(document.querySelector('.act.current'))"""
PLAYING = "[...document.querySelectorAll('audio')].filter(a => !a.paused).map(a => +a.dataset.start + a.currentTime)"
RUN = "0123456789ab"


def write_log(path, *arguments, **options):
    write_log_without_run(path, *arguments, **options)
    path.write_bytes(path.read_bytes().replace(b'"run":""', f'"run":"{RUN}"'.encode()))
    return path


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch_chromium(tmp_path_factory.mktemp("browser"), "--mute-audio") as running:
        yield running


def export(log, *options, kind="html", status=0):
    output = log.parent / f"sent #1/m.{kind}"
    arguments = ["export", log, "--to", kind, "--force", "--output", output, *options]
    assert run_command(list(map(str, arguments))) == status
    return output


@pytest.fixture(params=[PHONE, DESKTOP], ids=["phone", "desktop"])
def open_page(request, browser):
    with ExitStack() as tabs:
        yield lambda page, position="": tabs.enter_context(
            closing(browser.open(page.as_uri() + position, request.param))
        )


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "standup.jsonl")


@pytest.fixture(scope="module")
def long_page(tmp_path_factory):
    return export(write_log(tmp_path_factory.mktemp("long") / "m.jsonl", repeat_acts(60)))


def search(tab, query):
    tab.evaluate("document.getElementById('search').select()")
    tab.type(query)


def write_recording(log, start_s, seconds):
    """Record a different tone for each speaker."""
    directory = log.with_name(f"{log.stem}-audio-from-{start_s:.1f}s")
    tones = 0.1 * np.sin(2 * np.pi * np.outer([300, 500], np.arange(1600) / 16_000))
    with closing(AudioRecorder(directory, ["ana", "Zoë"], pytest.fail, RUN)) as recorder:
        recorder.write_frames(
            Frame(chunk_index, tones.astype(np.float32)) for chunk_index in range(10 * seconds)
        )
    return sorted(directory.iterdir())


@pytest.mark.slow
def test_search_normalizes_query(open_page, log):
    tab = open_page(export(log))
    for query, actual, marked in [
        ("tv", [2], ["TV"]),
        ("T.V.", [2], ["TV"]),
        ("doesn\u2019t  WORK", [2], ["doesn't work"]),
        ("\u201ccould, ship-on\u201d", [2], ["could ship on"]),
        ("cafe", [5], ["café"]),
        ("1+1", [7], ["1+1"]),
        ("(", [], []),
    ]:
        search(tab, query)
        assert (tab.evaluate(SHOWN), tab.evaluate(MARKED)) == (actual, marked)


@pytest.mark.slow
def test_match_opens_in_context_and_back_restores(open_page, long_page):
    tab = open_page(long_page)
    search(tab, "friday")
    tab.click("#act-282 p")
    assert len(tab.evaluate(SHOWN)) == 420
    assert tab.evaluate(
        f"[{CURRENT}, {IS_IN_VIEW}, !!document.querySelector('#act-282 mark')]"
    ) == [282, True, True]
    tab.click("#next")
    assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}]") == [289, True]
    tab.back()
    tab.back()
    assert len(tab.evaluate(SHOWN)) == 60
    assert 0 < tab.evaluate("document.getElementById('act-282').getBoundingClientRect().top") < 640


@pytest.mark.slow
def test_back_restores_controls_and_list(open_page, log):
    tab = open_page(export(log))
    state = f"[{SHOWN}, search.value, document.querySelectorAll('#filters :checked').length]"
    states = [tab.evaluate(state)]
    tab.click("#questions")
    states.append(tab.evaluate(state))
    search(tab, "wh")
    tab.type("o")
    states.append(tab.evaluate(state))
    tab.click("#more")
    tab.click("[name=speaker]")
    states.append(tab.evaluate(state))
    tab.click("#clear")
    assert [shown for shown, *_ in states] == [[1, 2, 3, 4, 5, 6, 7], [1, 5], [5], []]
    assert tab.evaluate(state) == states[0]
    for earlier in reversed(states):
        tab.back()
        assert tab.evaluate(state) == earlier


@pytest.mark.slow
def test_timeline_click_reveals_filtered_act(open_page, log):
    tab = open_page(export(log))
    tab.click("#questions")
    tab.click(".speaker-track[data-speaker='1']", across=0.3)
    assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}]") == [2, True]
    tab.back()
    assert tab.evaluate(SHOWN) == [1, 5]


@pytest.mark.slow
def test_timeline_keyboard_navigation(open_page, long_page):
    tab = open_page(long_page)
    tab.evaluate("[...document.querySelectorAll('header a, #minutes a')].at(-1).focus()")
    for key in ("Tab", "End", "ArrowLeft", "Enter"):
        tab.press(key)
    assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}, document.activeElement.hash]") == [
        417,
        True,
        "#act-417",
    ]


@pytest.mark.slow
def test_quotation_links_and_fragments_select_acts(open_page, tmp_path):
    task = (
        "the industrial designer will work on the design of the remote control for the next meeting"
    )
    acts = [*repeat_acts(20), create_act(141, "ana", "statement", task, 300)]
    page = export(write_log(tmp_path / "m.jsonl", acts))
    tab = open_page(page)
    tab.click("#minutes a[href='#act-141']")
    assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}]") == [141, True]
    (tab := open_page(page, "#act-77")).wait_for_render()
    assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}]") == [77, True]


@pytest.mark.slow
def test_text_is_escaped_and_no_resource_loads(open_page, tmp_path):
    (log := tmp_path / "m.jsonl").write_bytes(
        b"".join(encode_json(event) + b"\n" for event in EVENTS)
    )
    tab = open_page(export(log))
    search(tab, "<script>")
    assert tab.evaluate(MARKED) == ["<script>"]
    assert tab.evaluate("document.querySelector('#act-5 b').textContent") == MARKUP_TEXTS[1]
    facts = (
        "[document.scripts.length, document.title, performance.getEntriesByType('resource').length]"
    )
    assert tab.evaluate(facts) == [1, "<b>m</b>", 0]
    assert tab.evaluate("document.documentElement.scrollWidth <= visualViewport.width")
    assert tab.evaluate("document.getElementById('player').hidden")


@pytest.mark.slow
def test_search_covers_ten_thousand_acts(browser, tmp_path):
    page = export(write_log(tmp_path / "m.jsonl", repeat_acts(1429)))
    with closing(browser.open(page.as_uri(), PHONE)) as tab:
        search(tab, "friday")
        assert len(tab.evaluate(SHOWN)) == 1429
        tab.click("#previous")
        assert tab.evaluate(f"[{CURRENT}, {IS_IN_VIEW}]") == [9998, True]
        tab.wait_until("!!document.querySelector('#act-9998 mark')")


@pytest.mark.parametrize("options", [[], ["--audio"]], ids=["linked", "included"])
@pytest.mark.slow
def test_playback_follows_across_resume(open_page, log, options):
    files = [*write_recording(log, 0, 7), *write_recording(log, 7.2, 30)]
    page = export(log, *options)
    assert ('id="sound"' in page.read_text("utf-8")) == bool(options)
    for file in files if options else ():
        file.unlink()
    tab = open_page(page)
    tab.evaluate("addEventListener('playing', e => window.began ??= e.target.currentTime, true)")
    tab.click("#act-4 p")
    assert tab.wait_until("window.began") == pytest.approx(ACTS[3].start, abs=0.5)
    tab.wait_until(f"{CURRENT} >= 5 && {IS_IN_VIEW}")
    assert len(tab.evaluate(PLAYING)) == (1 if options else 2)
    tab.click("#play")
    assert tab.evaluate(PLAYING) == []


@pytest.mark.parametrize("options", [[], ["--audio"]], ids=["linked", "included"])
@pytest.mark.slow
def test_truncated_recording_plays(browser, log, options):
    for file in write_recording(log, 0, 30):
        flac = bytearray(file.read_bytes()[:-99])
        flac[22:42] = bytes(20)  # The length and the checksum are written last.
        file.write_bytes(flac)
    with closing(browser.open(export(log, *options).as_uri())) as tab:
        tab.evaluate(
            "addEventListener('playing', e => window.began ??= e.target.currentTime, true)"
        )
        tab.click("#act-6 p")
        assert tab.wait_until("window.began") == pytest.approx(ACTS[5].start, abs=0.5)
        tab.wait_until(f"{CURRENT} == 7")


@pytest.mark.slow
def test_missing_recording_shows_error(browser, log):
    files = write_recording(log, 0, 1)
    page = export(log)
    for file in files:
        file.unlink()
    with closing(browser.open(page.as_uri())) as tab:
        tab.click("#act-1 p")
        tab.wait_until("document.getElementById('player').textContent.includes('not found')")


def test_mix_is_small_complete_and_muted_during_pauses(tmp_path):
    paused = Gap(meeting="standup", speaker=None, start=5, end=6, reason="paused")
    log = write_log(tmp_path / "standup.jsonl", others=[paused])
    page = export(log, "--audio", *write_recording(tmp_path / "other", 0, 20)).read_text("utf-8")
    sound = base64.b64decode(re.search('type="text/plain">(.*?)<', page)[1])
    assert len(sound) / 20 * 3600 < 10e6
    with av.open(io.BytesIO(sound)) as media:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in media.decode()])
    spectrum = abs(np.fft.rfft(samples[48_000:96_000]))
    assert sorted(spectrum.argsort()[-2:]) == [300, 500]
    loudness = abs(samples[: 20 * 48_000]).reshape(200, -1).max(1)
    assert loudness[51:59].max() < 0.02 < min(loudness[49], loudness[60])


def test_unavailable_audio_is_rejected(log, capsys):
    assert not export(log, "--audio", status=1).exists()
    assert not export(log, "--audio", log, kind="eaf", status=1).exists()
    assert not export(log, "--audio", kind="csv", status=2).exists()
    assert re.search("no recording.*\n.*standup.jsonl.*\n.*has no audio", capsys.readouterr().err)


def test_eaf_media_links_survive_reexport(log):
    def media(path):
        return [m["RELATIVE_MEDIA_URL"] for m in pympi.Eaf(str(path)).media_descriptors]

    write_recording(log, 0, 7)
    directory = "../standup-audio-from-0.0s"
    assert media(export(log, kind="eaf")) == [f"{directory}/Zo%C3%AB.flac", f"{directory}/ana.flac"]
    write_recording(log, 7.2, 7)
    document = export(log, "--audio", kind="eaf")
    assert media(document) == ["./m.wav"]
    with av.open(str(document.with_suffix(".wav"))) as mix:
        assert mix.duration / av.time_base == pytest.approx(14.2)
    assert media(export(document, kind="eaf")) == ["../m.wav"]
