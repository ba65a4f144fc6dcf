"""Fake plug-in recognizers, which the tests select by `MODULE:ATTRIBUTE`."""

import os
import time


class WordlessRecognizer:
    """A streaming recognizer that never returns a word."""

    name = "wordless"

    def create_stream(self):
        return self

    def accept_audio(self, samples):
        return []

    def flush(self):
        return []


class SleepingRecognizer:
    """Its delay and text come from the environment, which no cache key covers."""

    name = "sleepASR"

    def transcribe(self, samples):
        time.sleep(float(os.environ.get("FAKE_ASR_DELAY_S", "0")))
        return os.environ.get("FAKE_ASR_TEXT", "Yeah.")


WORDLESS, SLEEPING = f"{__name__}:WordlessRecognizer", f"{__name__}:SleepingRecognizer"
