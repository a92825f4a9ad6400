"""The public `Worker`: handler registration, and the blocking, background and async ways to run it."""

import asyncio
import reprlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

from tickwheel._core.callables import is_coroutine_function
from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._fork import ForkDetector
from tickwheel._time.durations import Duration
from tickwheel.durable._client import AsyncTimers, Timers, get_backend
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._models import Delivery
from tickwheel.durable._serialization import to_datetime
from tickwheel.durable._validation import check_count, check_topic, parse_lease_us, parse_wait_seconds
from tickwheel.durable._worker.handler import Around, Handler, OnError
from tickwheel.durable._worker.health import StoreHealth
from tickwheel.durable._worker.run_due import CallHandler, call_blocking, call_on_running_loop, run_due_timers
from tickwheel.durable._worker.runtime import WorkerRuntime
from tickwheel.durable._worker.signals import SIGNAL_POLL_INTERVAL_SECONDS, handle_stop_signals

HandlerFunction = TypeVar("HandlerFunction", bound=Callable[[Delivery], object])

DEFAULT_GRACE = "25s"

# Set in the context of each handler call, so that stop() can detect a call from one of its own handlers.
_current_worker: ContextVar["Worker"] = ContextVar("tickwheel worker")


class Worker:
    """Runs the handlers of its topics as their timers come due. Any number of workers may share a store.

    concurrency: the maximum number of handlers that run at once.
    lease: how long after this worker crashes its deliveries can be claimed by another worker.
    on_error: called as `on_error(delivery, error)` for each failed attempt. By default, failures are logged.
    around: called as `around(delivery)`; returns a context manager that wraps the handler call.
    """

    def __init__(
        self,
        timers: Timers | AsyncTimers,
        concurrency: int = 16,
        lease: Duration = "30s",
        on_error: OnError | None = None,
        around: Around | None = None,
    ) -> None:
        if not isinstance(timers, Timers | AsyncTimers):
            # Show only the type: the value may be a store URL that contains a password.
            raise ArgumentTypeError("timers", f"timers must be Timers or AsyncTimers, got {type(timers).__name__}")
        for name, hook in (("on_error", on_error), ("around", around)):
            if hook is not None and (not callable(hook) or is_coroutine_function(hook)):
                raise ArgumentTypeError(
                    name, f"{name} must be a plain function (not async def), got {reprlib.repr(hook)}"
                )
        self._timers = timers
        self._concurrency = check_count(concurrency, "concurrency")
        self._lease_seconds = parse_lease_us(lease) / 1e6
        self._on_error = on_error
        self._around = around
        self._handlers: dict[str, Handler] = {}
        self._runtime: WorkerRuntime | None = None
        self._stopped: Future[None] | None = None
        self._fork_detector = ForkDetector()
        self._requested_grace_seconds: float | None = None  # applies a stop requested before _runtime exists

    def handler(
        self, topic: str, *, timeout: Duration | None = None, concurrency: int | None = None
    ) -> Callable[[HandlerFunction], HandlerFunction]:
        """Return a decorator that registers the handler of `topic`.

        A handler that returns acknowledges the delivery, and one that raises fails the attempt, which is then retried.

        timeout: fails the attempt with `TimeoutError` after this duration.
        concurrency: the maximum number of this topic's handlers that this worker runs at once.
        """
        topic = check_topic(topic)
        max_running_count = sys.maxsize if concurrency is None else check_count(concurrency, "concurrency")

        def register(function: HandlerFunction) -> HandlerFunction:
            if topic in self._handlers:
                raise ArgumentValueError("topic", f"topic {topic!r} already has a handler")
            if self._is_running:
                raise RuntimeError(f"cannot add a handler for topic {topic!r}: add handlers before the worker starts")
            self._handlers[topic] = Handler(function, timeout, max_running_count, self._on_error, self._around)
            return function

        return register

    @property
    def _is_running(self) -> bool:
        return self._stopped is not None and not self._stopped.done() and not self._fork_detector.has_forked()

    @property
    def topics(self) -> list[str]:
        return list(self._handlers)

    @property
    def healthy(self) -> bool:
        """Whether the worker is running, its store is available, and its handlers are not all hung."""
        return self._is_running and self._runtime is not None and self._runtime.is_healthy

    def start(self) -> None:
        """Start on background threads. An unavailable store is retried; a misconfigured one raises `StoreRefused`."""
        self._start_thread(None).result()

    def stop(self, grace: Duration = DEFAULT_GRACE) -> None:
        """Release unstarted deliveries, and wait up to `grace` for running handlers.

        When called from one of this worker's handlers, it returns without waiting.
        """
        if (stopped := self._request_stop(grace)) and _current_worker.get(None) is not self:
            stopped.result()

    def run(self, grace: Duration = DEFAULT_GRACE) -> None:
        """Run until SIGTERM or SIGINT, and then stop. A second signal ends the grace period immediately."""
        grace_seconds = parse_wait_seconds(grace, "grace")
        wakeups = SimpleQueue[object]()  # put() is reentrant, so a signal handler may call it
        with handle_stop_signals(wakeups.put):
            self._start_thread(None)
            assert self._stopped is not None
            try:
                self._stopped.add_done_callback(wakeups.put)
                while not self._stopped.done():
                    with suppress(Empty):
                        wakeups.get(timeout=SIGNAL_POLL_INTERVAL_SECONDS)
                        self._request_stop(grace_seconds)
                        grace_seconds = 0
                self._stopped.result()
            finally:
                self.stop(0)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        """Start the worker, with its `async def` handlers running on the caller's event loop."""
        started = self._start_thread(asyncio.get_running_loop())
        try:
            await asyncio.wrap_future(started)
        except asyncio.CancelledError:
            self._request_stop(0)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if stopped := self._request_stop(DEFAULT_GRACE):
            await asyncio.wrap_future(stopped)

    def _request_stop(self, grace: Duration) -> Future[None] | None:
        """Return a future that completes when the worker has stopped, or None if it is not running."""
        self._requested_grace_seconds = grace_seconds = parse_wait_seconds(grace, "grace")
        if not self._is_running:
            return None
        if self._runtime is not None:
            self._runtime.request_stop(grace_seconds)
        return self._stopped

    def _start_thread(self, handler_loop: asyncio.AbstractEventLoop | None) -> Future[None]:
        """Return a future that completes when the worker has started."""
        if self._is_running:
            raise RuntimeError("this worker is already running")
        self._prepare_handlers()
        started = _create_uncancellable_future()
        self._runtime = None
        self._requested_grace_seconds = None
        self._fork_detector = ForkDetector()
        self._stopped = _create_uncancellable_future()  # last, because it makes _is_running true
        args = (handler_loop, started, self._stopped)
        try:
            threading.Thread(target=self._run_thread, args=args, name="tickwheel-worker", daemon=True).start()
        except RuntimeError as error:
            self._stopped.set_exception(error)
            raise
        return started

    def _prepare_handlers(self) -> None:
        """Give each handler a copy of the caller's context variables."""
        if not self._handlers:
            raise RuntimeError("this worker has no handlers; add one with @worker.handler(topic)")
        context = copy_context()
        context.run(_current_worker.set, self)
        for handler in self._handlers.values():
            handler.context = context

    def _run_thread(
        self, handler_loop: asyncio.AbstractEventLoop | None, started: Future[None], stopped: Future[None]
    ) -> None:
        try:
            with asyncio.Runner() as runner:
                runner.run(self._run_runtime(handler_loop, started))
        except BaseException as error:
            stopped.set_exception(error)
            if not started.done():
                started.set_exception(error)
        else:
            stopped.set_result(None)

    async def _run_runtime(self, handler_loop: asyncio.AbstractEventLoop | None, started: Future[None]) -> None:
        backend = get_backend(self._timers).with_blocking_mode(blocking=False)
        health = StoreHealth(backend)
        await health.check_at_startup()
        self._runtime = WorkerRuntime(
            backend, health, self._handlers, self._concurrency, self._lease_seconds, handler_loop
        )
        if self._requested_grace_seconds is not None:
            self._runtime.request_stop(self._requested_grace_seconds)
        started.set_result(None)
        await self._runtime.run()

    def run_due(self) -> int:
        """For tests: run the due timers one at a time and return the run count. Leases are not renewed."""
        return run_sync(self._run_due_timers(call_blocking, blocking=True))

    async def run_due_async(self) -> int:
        """Like `run_due`, with `async def` handlers on the caller's event loop, and `def` handlers on a thread."""
        return await self._run_due_timers(call_on_running_loop, blocking=False)

    async def _run_due_timers(self, call: CallHandler, blocking: bool) -> int:
        self._prepare_handlers()
        backend = get_backend(self._timers).with_blocking_mode(blocking)
        started_at = to_datetime(self._timers._wall_ns() // 1000)
        return await run_due_timers(backend, self._handlers, self._lease_seconds, started_at, call)


def _create_uncancellable_future() -> Future[None]:
    """Cancelling a task that awaits `asyncio.wrap_future(future)` would cancel a future that is still pending."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
