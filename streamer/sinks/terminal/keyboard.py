"""Non-blocking, unbuffered key input, and the prompt for a speaker's name."""

import asyncio
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress

from streamer.core.errors import MAX_NAME_LENGTH

_WINDOWS_KEY_PATTERN = r"[\x00\xe0].|" if sys.platform == "win32" else ""
_KEY_PATTERN = re.compile(rf"\x1b[\[O][0-9;]*[~A-Za-z]|{_WINDOWS_KEY_PATTERN}.", re.S)
_KEY_NAMES = {
    **dict.fromkeys(("\x1b[A", "\x1bOA", "\xe0H"), "up"),
    **dict.fromkeys(("\x1b[B", "\x1bOB", "\xe0P"), "down"),
    **dict.fromkeys(("\x1b[5~", "\xe0I"), "page up"),
    **dict.fromkeys(("\x1b[6~", "\xe0Q"), "page down"),
}
_SPEAKER_STEPS = {"up": -1, "down": 1, "\t": 1}


def get_key_command(key: str) -> str:
    """Return the command that `key` is bound to outside a text prompt."""
    return {"k": "up", "j": "down"}.get(key, key.lower())


@contextmanager
def read_keys(on_key: Callable[[str], None], stdin_has_audio: bool = False) -> Iterator[None]:
    """Call `on_key` on the running loop for each key, even while terminal output is blocked.

    If `stdin_has_audio`, keys are read from the terminal of standard output or standard error.
    """
    files = (sys.stdout, sys.stderr) if stdin_has_audio else (sys.stdin,)
    fd = next((file.fileno() for file in files if file and file.isatty()), None)

    def dispatch_keys(text: str) -> None:
        for key in _KEY_PATTERN.findall(text):
            on_key(_KEY_NAMES.get(key, key))

    with nullcontext() if fd is None else _watch_terminal(fd, dispatch_keys):
        yield


if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def _watch_terminal(fd: int, on_text: Callable[[str], None]) -> Iterator[None]:
        async def poll_keys() -> None:
            while True:
                on_text("".join(msvcrt.getwch() for _ in iter(msvcrt.kbhit, False)))
                await asyncio.sleep(0.05)

        poll_task = asyncio.create_task(poll_keys())
        try:
            yield
        finally:
            poll_task.cancel()

else:
    import codecs
    import signal
    import termios
    import tty

    @contextmanager
    def _watch_terminal(fd: int, on_text: Callable[[str], None]) -> Iterator[None]:
        loop, saved_attributes = asyncio.get_running_loop(), termios.tcgetattr(fd)
        decoder = codecs.getincrementaldecoder(os.device_encoding(fd) or "utf-8")("ignore")

        def start_reading() -> None:
            if _is_foreground(fd):
                tty.setcbreak(fd, termios.TCSANOW)  # Other modes wait for pending output.
                loop.add_reader(fd, read_input)

        def read_input() -> None:
            data = b""
            with suppress(OSError):  # The terminal has been closed.
                data = os.read(fd, 256) if _is_foreground(fd) else b""
            if not data:
                loop.remove_reader(fd)
            on_text(decoder.decode(data))

        start_reading()
        loop.add_signal_handler(signal.SIGCONT, start_reading)  # As after `fg`.
        try:
            yield
        finally:
            loop.remove_signal_handler(signal.SIGCONT)
            if loop.remove_reader(fd) and _is_foreground(fd):
                with suppress(termios.error):
                    termios.tcflush(fd, termios.TCIFLUSH)
                    termios.tcsetattr(fd, termios.TCSANOW, saved_attributes)

    def _is_foreground(fd: int) -> bool:
        """A background job that accesses its terminal is suspended, which would stop capture."""
        try:
            return os.tcgetpgrp(fd) == os.getpgrp()
        except OSError:  # It is not our controlling terminal, so that rule does not apply.
            return os.isatty(fd)


class NamePrompt:
    """Consumes every key until `is_over`. Enter sets `is_accepted`; Escape cancels."""

    def __init__(self, speakers: Sequence[str], speaker: str) -> None:
        self._speakers, self.speaker = speakers, speaker
        self.text = ""
        self.is_finished = self.is_accepted = False

    def process_key(self, key: str) -> None:
        if key in ("\r", "\n", "\x1b"):
            self.is_finished, self.is_accepted = True, key != "\x1b"
        elif key in _SPEAKER_STEPS:
            index = self._speakers.index(self.speaker) + _SPEAKER_STEPS[key]
            self.speaker = self._speakers[index % len(self._speakers)]
        elif key in ("\x7f", "\b"):
            self.text = self.text[:-1]
        elif len(key) == 1 and key.isprintable() and len(self.text) < MAX_NAME_LENGTH:
            self.text += key

    def format_line(self, names: Mapping[str, str]) -> str:
        suffix = f" ({names[self.speaker]})" if self.speaker in names else ""
        return f"Name {self.speaker}{suffix}: {self.text}_   ↑↓ who  Enter  Esc  (same name: merge)"
