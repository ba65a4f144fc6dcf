"""A pseudo-terminal for running the command interactively."""

import fcntl
import os
import pty
import select
import termios
import threading
from contextlib import suppress

from tests.fixtures import wait_until


class Terminal:
    def __init__(self):
        self._master_fd, self.device = pty.openpty()
        self._output, self._is_open = bytearray(), True
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self):
        with suppress(OSError):
            while self._is_open:
                if select.select([self._master_fd], [], [], 0.05)[0]:
                    self._output += os.read(self._master_fd, 65536)

    @property
    def popen_options(self):
        """The `Popen` options that make this the controlling terminal."""
        return dict.fromkeys(("stdin", "stdout", "stderr"), self.device) | {
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(1, termios.TIOCSCTTY),
        }

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def wait_for_output(self, text):
        wait_until(lambda: text.encode() in self._output)

    def wait_for_cbreak_mode(self):
        wait_until(lambda: not termios.tcgetattr(self.device)[3] & termios.ICANON)

    def close(self):
        if self._is_open:
            self._is_open = False
            self._reader.join()
            os.close(self._master_fd)
            os.close(self.device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
