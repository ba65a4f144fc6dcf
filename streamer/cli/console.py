"""A command's progress bars, event loop and signal handlers."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from streamer.model_store.cache import ProgressCallback

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


@contextmanager
def show_progress(
    title: str, is_enabled: bool = True
) -> Iterator[Callable[[float, float | None], None]]:
    """Provide a callback of (completed, total). Its first call shows a bar if stderr is a TTY."""
    if not (is_enabled and sys.stderr and sys.stderr.isatty()):
        yield lambda completed, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    )
    task = progress.add_task(title)

    def update_progress(completed: float, total: float | None) -> None:
        progress.start()
        progress.update(task, completed=completed, total=total)

    try:
        yield update_progress
    finally:
        if progress.live.is_started:
            progress.stop()


def show_download_progress() -> AbstractContextManager[ProgressCallback]:
    return show_progress("Fetching a model")


def run_async[T](main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a selector loop, which aiomqtt needs and which is not Windows' default."""
    return asyncio.run(main, loop_factory=asyncio.SelectorEventLoop)


@contextmanager
def handle_stop_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `on_signal` on the running loop with the number of each stop signal."""
    loop = asyncio.get_running_loop()
    # An ignored signal, as under `nohup`, stays ignored. Shells ignore SIGINT in background jobs.
    previous_handlers = {
        number: signal.signal(number, lambda n, _: loop.call_soon_threadsafe(on_signal, n))
        for number in _STOP_SIGNALS
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
