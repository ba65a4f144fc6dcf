"""The entry point: runs a command, and reports a failure as one line and an exit status."""

import io
import os
import re
import sys
from contextlib import suppress
from pkgutil import resolve_name

from streamer.cli.arguments import UsageError, build_parser
from streamer.core.errors import StreamerError
from streamer.core.text import escape_control_characters

_OUT_OF_MEMORY_PATTERN = re.compile(
    "failed to map segment|cannot allocate|start new thread|bad_alloc", re.IGNORECASE
)


class RunInterruptedError(StreamerError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def print_message(message: str) -> None:
    """Write one line to stderr, unless that is closed."""
    with suppress(OSError):
        if sys.stderr:
            print(f"streamer: {escape_control_characters(message)}", file=sys.stderr, flush=True)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Only Python's allocator raises `MemoryError`; native code is recognized by its message."""
    return error is not None and (
        isinstance(error, MemoryError)
        or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
        or _is_out_of_memory(error.__cause__ or error.__context__)
    )


def run_command(argv: list[str]) -> int:
    """Run the command line `argv`, without the program name, and return the exit status."""
    try:
        if sys.stdout is None:
            raise StreamerError("Standard output is closed; redirect it to a file or /dev/null.")
        arguments = build_parser().parse_args(argv or ["--help"])
        resolve_name(arguments.handler)(arguments)
        sys.stdout.flush()
    except RunInterruptedError as error:
        print_message(str(error))
        return error.exit_status
    except StreamerError as error:
        print_message(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        # The reader has exited, as `head` does. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if _is_out_of_memory(error):
            print_message("There is too little memory; close other programs, or raise the limit.")
        elif isinstance(error, OSError):
            path = error.filename or "output"
            print_message(f"{error.strerror or error}: {path}; check the path and the disk.")
        else:
            raise
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> None:
    if sys.argv[1:2] != ["train"]:
        # Inference uses small matrices, and idle BLAS threads busy-wait.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a character.
    sys.exit(run_command(sys.argv[1:]))
