"""Group commit: requests that arrive while a connection is busy share its next transaction or round trip."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable
from typing import Any

from tickwheel.durable._backend.batching import (
    QueuedRequest,
    StoreRequest,
    fail_requests,
    run_requests,
)
from tickwheel.durable._concurrency import CrossThreadFuture, resolve_futures, resolve_on_loop, run_sync
from tickwheel.durable._errors import CLIENT_CLOSED_MESSAGE, StoreUnavailable, raise_first_error
from tickwheel.durable._stores.protocol import Connection

MAX_REQUESTS_PER_SESSION = 2000
SHUTDOWN_GRACE_SECONDS = 2.0
MIN_SPLIT_COUNT = 16  # a smaller batch does not amortize the cost of a second session
CALL_CPU_SECONDS = 20e-6  # roughly what one merged call costs its event loop

_NO_OWNER = 0


def _pop_requests(queue: deque[QueuedRequest], max_count: int) -> list[QueuedRequest]:
    return [queue.popleft() for _ in range(min(len(queue), max_count, MAX_REQUESTS_PER_SESSION))]


class ThreadCommitter:
    """Shares a blocking connection among threads. Queued requests run on a store thread, which starts on first use."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._queue: deque[QueuedRequest] = deque()
        self._lock = threading.Lock()
        self._state_changed = threading.Condition(self._lock)
        self._owner_thread_id = _NO_OWNER  # the thread that is using the connection
        self._is_closed = False
        self._store_thread: threading.Thread | None = None

    def execute(self, request: StoreRequest, blocking: bool) -> Awaitable[list[Any]]:
        """If the connection is idle, a blocking caller runs `request` itself, which saves two context switches."""
        if blocking:
            if not (self._owner_thread_id or self._queue):
                return self._run_on_caller_thread(request)
            if self.is_owned_by_this_thread():
                raise RuntimeError(
                    "reentrant call: this thread is already inside a call on this Timers instance "
                    "(from a signal handler or finalizer)"
                )
        return self._run_on_store_thread(request, blocking)

    def is_owned_by_this_thread(self) -> bool:
        return self._owner_thread_id == threading.get_ident()

    async def _run_on_caller_thread(self, request: StoreRequest) -> list[Any]:
        thread_id = threading.get_ident()
        try:
            with self._lock:
                if not (self._owner_thread_id or self._queue or self._is_closed):
                    self._owner_thread_id = thread_id
            if self._owner_thread_id == thread_id:
                session = self._connection.run_in_session(request.mode, request.deadline_seconds, request.operations)
                return raise_first_error(await session)
        finally:
            try:
                self._release_connection()
            except BaseException:  # a KeyboardInterrupt during the release must not leave the connection owned
                self._release_connection()
                raise
        return await self._run_on_store_thread(request, blocking=True)

    def _run_on_store_thread(self, request: StoreRequest, blocking: bool) -> Awaitable[list[Any]]:
        future: CrossThreadFuture[list[Any]] = CrossThreadFuture(blocking)
        self.enqueue(request, future)
        return future.wait()

    def enqueue(self, request: StoreRequest, future: CrossThreadFuture[list[Any]]) -> None:
        with self._lock:
            # While it drains the queue, the store thread may still enqueue the release of an abandoned claim.
            if self._is_closed and threading.current_thread() is not self._store_thread:
                raise RuntimeError(CLIENT_CLOSED_MESSAGE)
            if self._store_thread is None:
                thread = threading.Thread(target=self._run_store_thread, name="tickwheel-store", daemon=True)
                thread.start()
                self._store_thread = thread
            if not (self._queue or self._owner_thread_id):
                # Notify before appending, so that a KeyboardInterrupt cannot leave a request queued with no wakeup.
                self._state_changed.notify_all()
            self._queue.append((request, future))

    def close(self) -> None:
        """Wait for the queued and running requests, and close the connection."""
        with self._lock:
            self._is_closed = True
            self._state_changed.notify_all()
            self._state_changed.wait_for(lambda: not (self._owner_thread_id or self._queue))
        if self._store_thread is not None:
            self._store_thread.join()
        self._connection.close()

    def _release_connection(self) -> None:
        """Does nothing unless this thread owns the connection."""
        if self._owner_thread_id == threading.get_ident():
            with self._lock:
                if self._queue or self._is_closed:
                    self._state_changed.notify_all()
                self._owner_thread_id = _NO_OWNER

    def _run_store_thread(self) -> None:
        # One call for each session, so that no request stays referenced while the thread is idle.
        while self._run_next_session():
            pass

    def _run_next_session(self) -> bool:
        """Wait for requests, and run them in one session. False when closed with an empty queue."""
        with self._lock:
            while self._owner_thread_id or not self._queue:
                if self._is_closed and not self._queue:
                    return False
                self._state_changed.wait()
            self._owner_thread_id = threading.get_ident()
            queued_requests = _pop_requests(self._queue, len(self._queue))
        try:
            run_sync(run_requests(self._connection, queued_requests))
        except BaseException as error:  # the callers receive it, and the thread survives
            fail_requests(queued_requests, error)
        self._release_connection()
        resolve_futures([future for _, future in queued_requests])
        return True


class _QueueTask(asyncio.Task[None]):
    """Defers its cancellation at the loop's shutdown, so that an abandoned claim can finish and be released."""

    def cancel(self, msg: object = None) -> bool:
        if not self.done():
            self.get_loop().call_later(SHUTDOWN_GRACE_SECONDS, super().cancel, msg)
        return not self.done()


class LoopCommitter:
    """Shares an asyncio connection among the tasks of its loop. Queued requests run in a task of their own."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._queue: deque[QueuedRequest] = deque()
        self._is_busy = False  # a caller or _queue_task is using the connection
        self._queue_task: asyncio.Task[None] | None = None
        self._became_idle: asyncio.Event | None = None
        self._min_session_seconds = math.inf  # estimates the round-trip time

    def execute(self, request: StoreRequest, blocking: bool) -> Awaitable[list[Any]]:
        """If the connection is idle, the caller runs `request` itself, which saves a task and two loop iterations.

        Await the result at once.
        """
        if not self._is_busy:
            return self._run_in_caller_task(request)
        future: CrossThreadFuture[list[Any]] = CrossThreadFuture(blocking)
        self._queue.append((request, future))
        return future.wait()

    async def _run_in_caller_task(self, request: StoreRequest) -> list[Any]:
        self._is_busy = True
        try:
            session = self.connection.run_in_session(request.mode, request.deadline_seconds, request.operations)
            return raise_first_error(await session)
        finally:
            self._release_connection()

    def enqueue(self, request: StoreRequest, future: CrossThreadFuture[list[Any]]) -> None:
        """Unlike in `execute`, cancelling the caller does not interrupt `request`."""
        self._queue.append((request, future))
        if not self._is_busy:
            self._release_connection()

    async def wait_until_idle(self) -> None:
        while self._is_busy:
            self._became_idle = asyncio.Event()
            await self._became_idle.wait()

    def _release_connection(self) -> None:
        self._is_busy = bool(self._queue)
        if self._is_busy:
            self._queue_task = _QueueTask(self._run_queue(), name="tickwheel-store")
            # A callback, because a task that is cancelled before it starts runs none of its code.
            self._queue_task.add_done_callback(lambda _: self._release_connection())
        else:
            self._queue_task = None
            if self._became_idle is not None:
                self._became_idle.set()

    async def _run_queue(self) -> None:
        """Callers that repeat their calls fall into two alternating batches, which this merges or balances.

        While one batch is in flight, the other's callers run. That gains time only if they outlast a round trip.
        """
        previous_count = 0
        while self._queue:
            request_count = len(self._queue)
            should_overlap = (previous_count + request_count) * CALL_CPU_SECONDS > self._min_session_seconds
            if should_overlap and request_count > MIN_SPLIT_COUNT:
                request_count = (previous_count + request_count + 1) // 2
            previous_count = await self._run_next_session(request_count)
            if not should_overlap and previous_count > 1:
                await asyncio.sleep(0)  # lets the callers that were just resumed join the next batch

    async def _run_next_session(self, max_request_count: int) -> int:
        """Return the number of requests that it ran."""
        queued_requests = _pop_requests(self._queue, max_request_count)
        start_seconds = time.monotonic()
        try:
            await run_requests(self.connection, queued_requests)
            self._min_session_seconds = min(self._min_session_seconds, time.monotonic() - start_seconds)
        except Exception as error:
            fail_requests(queued_requests, error)
        except BaseException:
            fail_requests(queued_requests, StoreUnavailable("the task that ran this call was interrupted"))
            raise
        finally:
            resolve_on_loop([future for _, future in queued_requests])
        return len(queued_requests)
