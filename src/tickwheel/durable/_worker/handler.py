"""Calls a topic's handler function for one delivery, and converts an exception into a `Failure`."""

import reprlib
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context
from functools import partial
from inspect import isasyncgenfunction, isawaitable, isgeneratorfunction, unwrap
from threading import current_thread, main_thread
from typing import Any, TypeAlias

from tickwheel import aio
from tickwheel._core.callables import is_coroutine_function
from tickwheel._core.timer import get_callback_name
from tickwheel._errors import ArgumentTypeError
from tickwheel._logging import logger
from tickwheel._time.durations import Duration, parse_positive_ns
from tickwheel._time.retry import GiveUp, RetryAfter
from tickwheel._time.units import NS_PER_SECOND
from tickwheel.durable._client import to_failure
from tickwheel.durable._models import Delivery, Failure
from tickwheel.durable._worker.thread_timeouts import ThreadTimeouts, format_timeout_message

OnError: TypeAlias = Callable[[Delivery, BaseException], object]
Around: TypeAlias = Callable[[Delivery], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


class Handler:
    """Each call runs in a copy of `context`, so context variables that it sets are not visible to later calls."""

    def __init__(
        self,
        function: Callable[[Delivery], Any],
        timeout: Duration | None,
        concurrency: int,
        on_error: OnError | None,
        around: Around | None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError("handler", f"handler must be a function, not {reprlib.repr(function)}")
        if isgeneratorfunction(around) or isasyncgenfunction(around):
            raise ArgumentTypeError(
                "around", "around is a generator function; decorate it with contextmanager or asynccontextmanager"
            )
        if isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError(
                f"handler {get_callback_name(function)} is a generator function, so calling it would not run its body"
            )
        self.is_async = is_coroutine_function(function)
        self.concurrency = concurrency
        self.context = Context()
        self.timeout_seconds = None if timeout is None else parse_positive_ns(timeout, "timeout") / NS_PER_SECOND
        self._function = function
        self._on_error = on_error
        self._around = around
        if around is not None and not self.is_async and _returns_async_only_manager(around):
            raise self._create_async_around_error()

    def call(self, delivery: Delivery, timeouts: ThreadTimeouts) -> Failure | None:
        """Run a `def` handler. Returns None on success."""
        return self.context.copy().run(self._invoke, delivery, timeouts)

    async def call_async(self, delivery: Delivery) -> Failure | None:
        """Run an `async def` handler, in a task that has a copy of `context`. Returns None on success."""
        function = self._function if self.timeout_seconds is None else self._await_with_timeout
        try:
            if self._around is None:
                await function(delivery)
            elif isinstance(manager := self._around(delivery), AbstractAsyncContextManager):
                async with manager:
                    await function(delivery)
            else:
                with manager:
                    await function(delivery)
        except GeneratorExit:
            raise
        except BaseException as error:
            return self._report_error(delivery, error)
        return None

    def _invoke(self, delivery: Delivery, timeouts: ThreadTimeouts) -> Failure | None:
        function = self._function
        if self.timeout_seconds is not None:
            function = partial(timeouts.call, function, timeout_seconds=self.timeout_seconds)
        try:
            if self._around is None:
                result = function(delivery)
            else:
                result = None  # in case the context manager suppresses an exception
                manager: Any = self._around(delivery)
                if _is_async_only_manager(type(manager)):
                    raise self._create_async_around_error()
                with manager:
                    result = function(delivery)
            if result is not None and isawaitable(result):
                if isinstance(result, Coroutine):
                    result.close()
                raise TypeError("the def handler returned an awaitable that is never awaited; make it an async def")
        except BaseException as error:
            return self._report_error(delivery, error)
        return None

    async def _await_with_timeout(self, delivery: Delivery) -> None:
        assert self.timeout_seconds is not None
        try:
            async with aio.timeout(self.timeout_seconds) as timeout:
                await self._function(delivery)
        except TimeoutError as error:
            if timeout.expired():
                error.args = (format_timeout_message(self.timeout_seconds),)
            raise

    def _create_async_around_error(self) -> ArgumentTypeError:
        return ArgumentTypeError(
            "around",
            f"around returns an asynchronous context manager, which cannot wrap the def handler "
            f"{get_callback_name(self._function)}; make the handler an async def, or use a synchronous context manager",
        )

    def _report_error(self, delivery: Delivery, error: BaseException) -> Failure:
        if isinstance(error, SystemExit | KeyboardInterrupt) and current_thread() is main_thread():
            raise error  # a request to exit the application, possibly raised by a signal handler
        failure = to_failure(error)
        log_args = (delivery.attempt, delivery.key, delivery.topic)
        if self._on_error is not None:
            try:
                self._on_error(delivery, error)
            except BaseException:
                logger.exception("on_error raised an exception for attempt %d of timer %r in topic %r", *log_args)
        elif isinstance(error, GiveUp | RetryAfter):
            logger.warning("attempt %d of timer %r in topic %r ended with %r", *log_args, failure.error)
        else:
            logger.error("attempt %d of timer %r in topic %r failed", *log_args, exc_info=error)
        return failure


def _is_async_only_manager(manager_type: type) -> bool:
    return hasattr(manager_type, "__aenter__") and not hasattr(manager_type, "__enter__")


def _returns_async_only_manager(around: Callable[..., object]) -> bool:
    """False if that cannot be known without calling `around`."""
    while isinstance(around, partial):
        around = around.func
    if isinstance(around, type):
        return _is_async_only_manager(around)
    # `asynccontextmanager` wraps an asynchronous generator function.
    return any(isasyncgenfunction(unwrap(function)) for function in (around, type(around).__call__))
