"""Behaviour specific to `tickwheel.aio`, on each event loop implementation."""

import asyncio
import contextvars
import gc
import inspect
import re
import selectors
import sys
import time
import weakref
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from tests.support.resources import list_resources
from tests.support.schedulers import LOOP_FACTORIES, run_loop_in_thread
from tickwheel import Retry, aio
from tickwheel.aio._running_loop import get_running_driver
from tickwheel.prometheus import Collector

context_variable = contextvars.ContextVar("context_variable")


@pytest.fixture(params=LOOP_FACTORIES)
def loop_factory(request):
    return LOOP_FACTORIES[request.param]


def run_on_each_loop(test):
    """Run an async test on each loop, with a list of the exception handler's errors that it must leave empty."""

    def run_test(loop_factory):
        reported_errors = []
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.get_loop().set_exception_handler(
                lambda _, error_context: reported_errors.append(error_context.get("exception", error_context))
            )
            runner.run(asyncio.wait_for(test(reported_errors), 30))
        assert reported_errors == []

    return run_test


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@run_on_each_loop
async def test_callback_runs_in_the_callers_context_and_cancel_releases_it(reported_errors):
    events = []

    async def record_in_coroutine():
        events.append(context_variable.get())

    for value, callback in enumerate(
        [lambda: events.append(context_variable.get()), record_in_coroutine, lambda: record_in_coroutine()]
    ):
        context_variable.set(value)
        aio.call_later(0.001, callback)
    await wait_until(lambda: len(events) == 3)
    assert sorted(events) == [0, 1, 2]

    context_value = asyncio.Event()
    value_reference = weakref.ref(context_value)
    token = context_variable.set(context_value)
    timer = aio.call_later(0.0001, print)
    context_variable.reset(token)
    del context_value
    assert value_reference() is not None
    assert timer.cancel()
    assert value_reference() is None


@pytest.mark.parametrize("loop_factory", [aio.new_event_loop, aio.new_uvloop])
def test_timers_scheduled_from_an_empty_context_share_no_variables(loop_factory):
    def record_and_set_variable():
        events.append(context_variable.get("unset"))
        context_variable.set("set by a callback")

    async def record_in_coroutine():
        record_and_set_variable()

    async def main():
        loop.call_later(0, record_and_set_variable).get_context().run(context_variable.set, "set through the handle")
        loop.call_later(0, record_and_set_variable)
        aio.call_later(0, record_and_set_variable)
        aio.call_later(0, record_in_coroutine)
        aio.call_later(0, lambda: record_and_set_variable() or record_in_coroutine())
        await wait_until(lambda: len(events) == 6)

    loop = loop_factory()
    events = []
    contextvars.Context().run(loop.run_until_complete, main())
    loop.close()
    assert events == ["set through the handle", *["unset"] * 4, "set by a callback"]


@run_on_each_loop
async def test_coroutine_callback_survives_gc_and_its_errors_are_reported_and_retried(reported_errors):
    async def await_future():
        future = asyncio.get_running_loop().create_future()
        future_references.append(weakref.ref(future))
        await future

    future_references = []
    timer = aio.call_later(0, await_future, retry=Retry(max_attempts=2, delay=0))
    for error in (KeyError(), ValueError()):
        await wait_until(lambda: future_references)
        gc.collect()
        assert timer.active
        future_references.pop()().set_exception(error)
        await wait_until(lambda: reported_errors)
        assert reported_errors.pop() is error
    assert not timer.active


@run_on_each_loop
async def test_coroutine_repeat_never_overlaps_and_continues_after_task_cancellation(reported_errors):
    tasks = []

    async def block_forever():
        tasks.append(asyncio.current_task())
        await asyncio.Event().wait()

    timer = aio.call_every(0.001, block_forever)
    await wait_until(lambda: tasks)
    await asyncio.sleep(0.03)
    assert len(tasks) == 1
    tasks[0].cancel()
    await wait_until(lambda: len(tasks) == 2)
    assert timer.missed > 10
    assert timer.cancel()


@run_on_each_loop
async def test_due_timer_can_be_cancelled_or_reset_until_its_task_starts(reported_errors):
    async def record_run():
        fired.append("coroutine")

    async def modify_other_timers():
        results.extend([cancelled_timer.cancel(), postponed_timer.reset(60), synchronous_timer.cancel()])

    fired, results = [], []
    when = aio.now() + 0.001
    aio.call_at(when, modify_other_timers)
    cancelled_timer = aio.call_at(when, record_run)
    postponed_timer = aio.call_at(when, record_run)
    synchronous_timer = aio.call_at(when, fired.append, "synchronous")  # must not run before the earlier tasks start
    await wait_until(lambda: results)
    await asyncio.sleep(0.01)
    assert results == [True, True, True]
    assert fired == []


@run_on_each_loop
async def test_call_from_another_thread_is_rejected(reported_errors):
    timer = aio.call_later(60, print)
    for operation in (timer.cancel, lambda: timer.reset(1), lambda: aio.call_later(1, print)):
        with pytest.raises(RuntimeError, match=r"another thread|no running event loop"):
            await asyncio.to_thread(operation)
    assert timer.remaining > 30


@run_on_each_loop
async def test_sleep_and_wait_for_never_expire_early(reported_errors):
    for delay_seconds in [0.0003, 0.0007, 0.0012, 0.0026] * 10:
        start_seconds = time.monotonic()
        assert await aio.sleep(delay_seconds, "result") == "result"
        assert time.monotonic() - start_seconds >= delay_seconds
        with pytest.raises(TimeoutError):
            await aio.wait_for(aio.sleep("1h"), delay_seconds)
        assert time.monotonic() - start_seconds >= 2 * delay_seconds
    assert inspect.iscoroutinefunction(aio.sleep)


@run_on_each_loop
async def test_timerfd_is_armed_for_the_earliest_deadline(reported_errors):
    """Without it, asyncio's loop would still run the timer, but with its wait rounded up to a millisecond."""
    timer = aio.call_later(20, print)  # earlier than the timeout in run_on_each_loop
    fdinfo = Path(f"/proc/self/fdinfo/{get_running_driver()._timerfd.fileno()}").read_text()
    seconds, nanoseconds = re.search(r"it_value: \((\d+), (\d+)\)", fdinfo).groups()
    assert timer.remaining - 0.001 <= int(seconds) + int(nanoseconds) / 1e9 <= 20


@run_on_each_loop
async def test_timeout_can_be_reset_until_it_expires_and_leaves_no_timer(reported_errors):
    initial_pending_count = aio.stats().pending
    async with aio.timeout("1h") as timeout:
        timeout.reset(0.001)
        timeout.reset(None)
        await aio.sleep(0.01)
        assert timeout.when() is None
        assert not timeout.expired()
        timeout.reset("1m")
        assert timeout.when() == pytest.approx(asyncio.get_running_loop().time() + 60, abs=5)
    assert aio.stats().pending == initial_pending_count
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with aio.timeout(None) as timeout:
            timeout.reset("1ms")
            await asyncio.Event().wait()
    with pytest.raises(RuntimeError, match="expired"):
        timeout.reset(1)


@run_on_each_loop
async def test_timeout_does_not_suppress_a_cancellation_in_the_same_iteration(reported_errors):
    async def sleep_with_timeout(when):
        async with aio.timeout_at(when):
            await aio.sleep(60)

    for offset_seconds in (-1e-6, 1e-6):
        when = aio.now() + 0.02
        task = asyncio.create_task(sleep_with_timeout(when))
        aio.call_at(when + offset_seconds, task.cancel)
        await asyncio.sleep(0)
        time.sleep(0.03)  # blocks the loop until both deadlines have passed
        await asyncio.wait([task])
        assert task.cancelled()


@run_on_each_loop
async def test_cancelled_sleep_propagates_the_cancel_message(reported_errors):
    task = asyncio.create_task(aio.sleep(60))
    await asyncio.sleep(0)
    assert task.cancel("cancel message")
    with pytest.raises(asyncio.CancelledError, match="cancel message"):
        await task


@run_on_each_loop
async def test_collector_reads_loop_stats_from_another_thread(reported_errors):
    registry = CollectorRegistry()
    registry.register(Collector(loop=aio))
    aio.configure(slack="1ms")
    aio.call_later(60, print).cancel()
    assert await asyncio.to_thread(registry.get_sample_value, "tickwheel_cancelled_total", {"host": "loop"}) == 1


def test_closing_the_loop_releases_timers_callbacks_and_descriptors(loop_factory):
    async def main():
        event = asyncio.Event()
        aio.call_cron("@yearly", print)
        await aio.sleep(0.001)
        return aio.call_later(60, event.set), weakref.ref(event)

    loop_factory().close()  # the first uvloop loop of a process opens a pipe that is never closed
    gc.collect()
    initial_resources = list_resources()
    loop = loop_factory()
    timer, event_reference = loop.run_until_complete(main())
    loop.close()
    assert not timer.active
    assert event_reference() is None
    assert list_resources() <= initial_resources
    loop_reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert loop_reference() is None


def test_each_loop_has_its_own_wheel(loop_factory):
    async def add_timer_and_count_pending():
        aio.call_later(60, print)
        return aio.stats().pending

    with asyncio.Runner(loop_factory=loop_factory) as first, asyncio.Runner(loop_factory=loop_factory) as second:
        pending_counts = [runner.run(add_timer_and_count_pending()) for runner in (first, second, first, first, second)]
    assert pending_counts == [1, 1, 2, 3, 2]


def test_timers_follow_an_overridden_loop_time():
    class TimeAdvancingSelector(selectors.DefaultSelector):
        def select(self, timeout=None):
            loop.now_seconds += timeout
            return super().select(0)

    class VirtualTimeLoop(asyncio.SelectorEventLoop):
        now_seconds = 1.7e9

        def time(self):
            return self.now_seconds

    async def main():
        await aio.sleep("1h")
        with pytest.raises(TimeoutError):
            await aio.wait_for(asyncio.Event().wait(), 0.5)
        return aio.call_at(loop.time() + 1, print).deadline - 1.7e9

    loop = VirtualTimeLoop(TimeAdvancingSelector())
    loop._clock_resolution = 1e-6
    assert loop.run_until_complete(main()) == pytest.approx(3601.5, abs=1e-4)
    loop.close()


@pytest.mark.parametrize("loop_factory", [aio.new_event_loop, aio.new_uvloop])
def test_tickwheel_loops_preserve_asyncio_timer_semantics(loop_factory):
    loop = loop_factory()
    events = []
    context = contextvars.Context()
    context.run(context_variable.set, "explicit context")
    loop.set_exception_handler(lambda _, error_context: events.append(error_context["handle"]))
    failing_handle = loop.call_later(0, lambda: 1 / 0)
    when = loop.time() + 0.001
    handle = loop.call_at(when, lambda: events.append(context_variable.get()), context=context)
    loop.call_later(-1, events.append, "first")
    loop.call_later(0.01, sys.exit, 3)
    with pytest.raises(SystemExit):
        loop.run_forever()
    assert events == ["first", failing_handle, "explicit context"]
    assert handle.when() == pytest.approx(when, abs=1e-8)
    for invalid_delay in (None, "1s"):
        with pytest.raises(TypeError):
            loop.call_later(invalid_delay, print)
    loop.close()
    with pytest.raises(RuntimeError, match="Event loop is closed"):
        loop.call_later(1, print)


@pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])
def test_run_schedules_asyncio_timers_on_the_wheel(uvloop):
    async def main():
        await asyncio.sleep(0.001)
        assert isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop) is not uvloop
        return aio.stats().fired

    assert aio.run(main(), uvloop=uvloop) == 1


@run_on_each_loop
async def test_awaiting_a_cancelled_future_is_reported_as_a_callback_error(reported_errors):
    async def await_cancelled_future():
        await future

    future = asyncio.get_running_loop().create_future()
    future.cancel()
    aio.call_later(0, await_cancelled_future)
    await wait_until(lambda: reported_errors)
    assert isinstance(reported_errors.pop(), asyncio.CancelledError)


def test_thread_that_created_a_loop_is_rejected_while_another_thread_runs_it(loop_factory):
    async def create_timer():
        return aio.call_later(60, print)

    with run_loop_in_thread(loop_factory()) as loop:
        timer = asyncio.run_coroutine_threadsafe(create_timer(), loop).result()
        with pytest.raises(RuntimeError, match="another thread"):
            timer.reset(1)
