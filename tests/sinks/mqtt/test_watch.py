"""The `watch` command in a terminal."""

import pytest

from tests.fixtures import start_streamer
from tests.sinks.mqtt.helpers import FAST_SCORER, create_act, serve_history
from tests.terminal import Terminal

pytestmark = pytest.mark.slow


def test_watch_prints_transcript_and_summary_of_ended_meeting(broker, tmp_path):
    acts = [create_act(1, word="hello", word_count=2), create_act(2, word="bye", word_count=2)]
    with (
        serve_history(broker.url, tmp_path, acts),
        Terminal() as terminal,
        start_streamer(
            "watch", "--mqtt", broker.url, "--meeting", "standup", **terminal.popen_options
        ) as watch,
    ):
        assert watch.wait(60) == 0
        terminal.wait_for_output("Hello hello")
        terminal.wait_for_output("standup: 2 acts")


def test_watch_shows_live_meeting_until_q_is_pressed(broker, ctm):
    with (
        start_streamer("replay", ctm, *FAST_SCORER, "--mqtt", broker.url, "--speed", 1) as run,
        Terminal() as terminal,
        start_streamer("watch", "--mqtt", broker.url, **terminal.popen_options) as watch,
    ):
        try:
            terminal.wait_for_output("live  broker up")
            terminal.send_keys("f")
            terminal.wait_for_output("only statement")
            terminal.send_keys("q")
            assert watch.wait(30) == 0
            terminal.wait_for_output(" acts in ")
        finally:
            run.kill()
            watch.kill()
