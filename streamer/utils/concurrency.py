"""A worker thread, a bounded queue between asyncio stages, and an event loop thread."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any


class WorkerThread:
    """Runs blocking calls in order on a daemon thread. The caller must bound the queue.

    A read from a pipe, or a write to a suspended terminal, may never return. Unlike a
    `ThreadPoolExecutor`, this thread does not prevent the process from exiting then.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._process_calls, name=name, daemon=True).start()

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *arguments)))
        return future

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))

    def close(self) -> None:
        """Stop the thread after the submitted calls."""
        self._calls.put(None)

    async def finish(self) -> None:
        """Close, and wait for the submitted calls."""
        barrier = self.submit(lambda: None)
        self.close()
        await asyncio.wrap_future(barrier)

    def _process_calls(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


class BatchQueue[T]:
    """A bounded queue of batches. `put` waits while their total size is at least `capacity`.

    A batch's size defaults to its number of items.
    """

    def __init__(self, capacity: float) -> None:
        self._capacity, self._size = capacity, 0
        self._batches: deque[tuple[Sequence[T], int]] = deque()
        self._has_changed = asyncio.Event()
        self.is_closed = False

    @property
    def is_full(self) -> bool:
        return self._size >= self._capacity

    async def wait_for_capacity(self) -> None:
        while self.is_full and not self.is_closed:
            await self._wait_for_change()

    def put_nowait(self, items: Sequence[T], size: int | None = None) -> None:
        if items and not self.is_closed:
            self._batches.append((items, size := size or len(items)))
            self._size += size
            self._has_changed.set()

    async def put(self, items: Sequence[T], size: int | None = None) -> None:
        await self.wait_for_capacity()
        self.put_nowait(items, size)

    def close(self) -> None:
        """Discard later batches. The queued ones can still be read."""
        self.is_closed = True
        self._has_changed.set()

    def get_batch_nowait(self, max_size: float) -> list[T]:
        """Concatenate queued batches until their size reaches `max_size`.

        A stage with a backlog thus processes larger batches, and one without adds no latency.
        """
        batch: list[T] = []
        while self._batches and max_size > 0:
            items, size = self._batches.popleft()
            batch += items
            max_size, self._size = max_size - size, self._size - size
            self._has_changed.set()
        return batch

    async def get_batch(self, max_size: float) -> list[T]:
        """Wait for items. The result is empty only when the queue is closed and drained."""
        while not self._batches and not self.is_closed:
            await self._wait_for_change()
        return self.get_batch_nowait(max_size)

    async def iterate_batches(self, max_size: float) -> AsyncIterator[list[T]]:
        while items := await self.get_batch(max_size):
            yield items

    async def _wait_for_change(self) -> None:
        self._has_changed.clear()
        await self._has_changed.wait()


class LoopThread:
    """Runs an event loop on its own thread, for synchronous callers."""

    def __init__(self) -> None:
        loop_future: Future[asyncio.AbstractEventLoop] = Future()
        self._stop_requested = asyncio.Event()
        self._calls: set[asyncio.Task[Any]] = set()

        def run_loop() -> None:
            # aiomqtt needs a selector loop, which is not the default on Windows.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                loop_future.set_result(runner.get_loop())
                runner.run(self._wait_for_shutdown())

        self._thread = threading.Thread(target=run_loop, name="streamer", daemon=True)
        self._thread.start()
        self._loop = loop_future.result()

    def run[T](self, call: Awaitable[T]) -> T:
        """Block until `call` completes. Ctrl-C cancels it."""
        future = asyncio.run_coroutine_threadsafe(self._run_tracked(call), self._loop)
        try:
            while not future.done():
                wait([future], 0.5)  # On Windows, a wait cannot be interrupted by Ctrl-C.
        finally:
            future.cancel()
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join()

    async def _run_tracked[T](self, call: Awaitable[T]) -> T:
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        return await call

    async def _wait_for_shutdown(self) -> None:
        await self._stop_requested.wait()
        # Closing the loop would also cancel the cleanup of a cancelled call.
        await asyncio.gather(*self._calls, return_exceptions=True)
