"""Waits until a topic has a due timer.

A waiter sleeps on its own thread or loop until the earliest cached due time. On a background loop, the store's
notifications move cached times earlier, and a periodic poll recovers from lost notifications.
"""

import asyncio
import threading
import time
from contextlib import suppress

from tickwheel._logging import logger
from tickwheel._time.units import NS_PER_SECOND
from tickwheel.durable._backend.connection_pool import ConnectionPool, create_request
from tickwheel.durable._backend.due_cache import DueCache, Waiter
from tickwheel.durable._concurrency import CrossThreadFuture, resolve_futures
from tickwheel.durable._errors import StoreError
from tickwheel.durable._stores.protocol import Purpose, TransactionMode

FALLBACK_POLL_INTERVAL_SECONDS = 1.0
RESTART_DELAY_SECONDS = 0.5
JOIN_TIMEOUT_SECONDS = 0.5


class DueNotifier:
    def __init__(self, pool: ConnectionPool) -> None:
        self.cache = DueCache()
        self._pool = pool
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop_futures: list[CrossThreadFuture[None]] = []  # resolving them ends the thread's current loop
        self._is_closed = False

    async def wait(self, topics: frozenset[str], wait_seconds: float, blocking: bool) -> list[str]:
        waiter = Waiter(topics, wait_seconds, will_claim=False)
        try:
            self.cache.add_waiter(waiter)
            return await self.wait_until_due(waiter, blocking)
        finally:
            self.cache.remove_waiter(waiter)

    async def wait_until_due(self, waiter: Waiter, blocking: bool) -> list[str]:
        """Return the topics that may be due, or [] at its deadline. `waiter` must have been added to `cache`."""
        while True:
            if unloaded_topics := self.cache.get_unloaded_topics(waiter):
                await self._refresh_topics(unloaded_topics, blocking)
            if self._thread is None:
                self._start_thread()
            wakeup: CrossThreadFuture[None] = CrossThreadFuture(blocking)
            due_topics = self.cache.get_due_topics(waiter, wakeup)
            now_ns = time.monotonic_ns()
            if due_topics or now_ns >= waiter.deadline_ns:
                return due_topics
            await wakeup.wait_until_resolved((waiter.wake_at_ns - now_ns) / NS_PER_SECOND)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            resolve_futures(self._stop_futures)
        self.cache.close()
        if self._thread is not None:
            self._thread.join(JOIN_TIMEOUT_SECONDS)

    async def _refresh_topics(self, topics: list[str], blocking: bool) -> None:
        versions = self.cache.get_versions(topics)
        request = create_request(TransactionMode.READ, [lambda session: session.get_next_due_times(topics)])
        (due_times,) = await self._pool.get_committer(Purpose.CLAIM, None, blocking).execute(request, blocking)
        self.cache.set_due_times(versions, dict(zip(topics, due_times, strict=True)))

    def _start_thread(self) -> None:
        with self._lock:
            if self._thread is None and not self._is_closed:
                thread = threading.Thread(target=self._run_thread, name="tickwheel-due-notifier", daemon=True)
                thread.start()
                self._thread = thread

    def _run_thread(self) -> None:
        while not self._is_closed:
            try:
                with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                    runner.run(self._run_tasks())
            except BaseException:
                logger.exception("the thread that watches for due timers failed, and will be restarted")
                time.sleep(RESTART_DELAY_SECONDS)

    async def _run_tasks(self) -> None:
        loop = asyncio.get_running_loop()
        poll_requested = asyncio.Event()

        def request_poll() -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(poll_requested.set)

        stopped: CrossThreadFuture[None] = CrossThreadFuture(blocking=False)
        stopped.value = None
        with self._lock:
            if self._is_closed:
                return
            self._stop_futures = [stopped]
        async with asyncio.TaskGroup() as group:
            listener = group.create_task(self._pool.store.listen(self.cache.record_notification, request_poll))
            poller = group.create_task(self._poll_store(poll_requested))
            await stopped.wait()
            listener.cancel()
            poller.cancel()

    async def _poll_store(self, poll_requested: asyncio.Event) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(FALLBACK_POLL_INTERVAL_SECONDS):
                    await poll_requested.wait()
            poll_requested.clear()
            try:
                if topics := self.cache.evict_idle_topics():
                    await self._refresh_topics(topics, blocking=False)
            except StoreError:
                self.cache.invalidate()  # so that each waiter's own query raises the error
            except RuntimeError:
                if not self._pool.is_closed:  # an asyncio client closes its connections first
                    raise
