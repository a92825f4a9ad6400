"""Runs the due timers one at a time, without background threads, for `Worker.run_due` and `run_due_async`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from typing import TypeAlias

from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._models import Delivery, Failure
from tickwheel.durable._receipt import group_receipts
from tickwheel.durable._validation import MAX_BATCH_SIZE
from tickwheel.durable._worker.completer import write_result
from tickwheel.durable._worker.handler import Handler
from tickwheel.durable._worker.thread_timeouts import ThreadTimeouts

CallHandler: TypeAlias = Callable[[Handler, Delivery, ThreadTimeouts], Awaitable[Failure | None]]


async def run_due_timers(
    backend: Backend, handlers: Mapping[str, Handler], lease_seconds: float, started_at: datetime, call: CallHandler
) -> int:
    """Return the number of runs."""
    limits_by_topic = dict.fromkeys(handlers, 1)
    topic_indexes = {topic: index for index, topic in enumerate(handlers)}
    last_due_times: dict[tuple[str, str], datetime] = {}  # by (topic, key)
    leased: dict[str, Delivery] = {}  # by receipt
    run_count = 0

    async def run_delivery(delivery: Delivery) -> None:
        nonlocal run_count
        failure = await call(handlers[delivery.topic], delivery, timeouts)
        await write_result(backend, failure or "done", group_receipts([delivery]))
        del leased[delivery.receipt]
        run_count += 1

    try:
        with closing(ThreadTimeouts()) as timeouts:
            while deliveries := await backend.claim(limits_by_topic, MAX_BATCH_SIZE, 0, lease_seconds):
                leased.update((delivery.receipt, delivery) for delivery in deliveries)
                for delivery in sorted(deliveries, key=lambda delivery: topic_indexes[delivery.topic]):
                    # Run a key again only for a later occurrence that was due at started_at. An immediate retry or
                    # reschedule is left for the next call, so that this one terminates.
                    last_due = last_due_times.get((delivery.topic, delivery.key))
                    if last_due is None or last_due < delivery.due <= started_at:
                        last_due_times[delivery.topic, delivery.key] = delivery.due
                        await run_delivery(delivery)
            if leased:
                superseded_receipts = await write_result(backend, "unstarted", group_receipts(leased.values()))
                leased = {receipt: leased[receipt] for receipt in superseded_receipts}
                for delivery in list(leased.values()):
                    await run_delivery(delivery)
    finally:
        if leased:
            await write_result(backend, "abandoned", group_receipts(leased.values()))
    return run_count


async def call_blocking(handler: Handler, delivery: Delivery, timeouts: ThreadTimeouts) -> Failure | None:
    """Never suspends. A `def` handler runs on the caller's thread."""
    if not handler.is_async:
        return handler.call(delivery, timeouts)
    with ThreadPoolExecutor(1) as executor:  # the caller's thread may have a running loop
        return executor.submit(asyncio.run, call_on_running_loop(handler, delivery, timeouts)).result()


async def call_on_running_loop(handler: Handler, delivery: Delivery, timeouts: ThreadTimeouts) -> Failure | None:
    if not handler.is_async:
        call = asyncio.get_running_loop().run_in_executor(None, handler.call, delivery, timeouts)
        try:
            return await asyncio.shield(call)
        finally:
            await asyncio.wait([call])  # if the caller is cancelled, the key stays leased while the handler runs
    # Unlike a plain `await`, the group propagates the caller's cancellation, which `call_async` turns into a failure.
    async with asyncio.TaskGroup() as group:
        task = group.create_task(handler.call_async(delivery), context=handler.context.copy())
    return task.result()
