"""`History` detects each type of violation. Here, calls that it does not know of play the part of a faulty store."""

import asyncio

import pytest

from tests.faults.history import History, Timer
from tickwheel.durable import AsyncTimers


async def run_due_timer(history, client):
    (delivery,) = await client.claim("t")
    with history.record_run(delivery):
        return delivery


async def run_correctly(history, client, timer):
    await history.reset(client, timer, 0)
    await client.ack(await run_due_timer(history, client))
    await history.cancel(client, timer)
    history.record_scan(["a", "b"], {"a"})


async def lose_timer(history, client, timer):
    await client.purge("t", "all")


async def run_before_due_time(history, client, timer):
    await client.reset("t", "k", delay=0)
    await run_due_timer(history, client)


async def run_at_due_time_from_before_reset(history, client, timer):
    await history.reset(client, timer, 0)
    await history.reset(client, timer, 3600)
    await run_before_due_time(history, client, timer)


async def run_replacement_during_previous_run(history, client, timer):
    await history.reset(client, timer, 0)
    (delivery,) = await client.claim("t")
    with history.record_run(delivery):
        await history.schedule(client, Timer("t", "k"), 0, replaced_timer=timer)
        await client.renew(delivery, "1us")
        await run_due_timer(history, client)


async def run_although_cancel_returned_true(history, client, timer):
    await history.reset(client, timer, 0)
    await history.cancel(client, timer)
    await client.schedule("t", 0, key="k", delay=0)
    await run_due_timer(history, client)


async def skip_run_although_cancel_returned_false(history, client, timer):
    await history.reset(client, timer, 0)
    deliveries = await client.claim("t")
    await history.cancel(client, timer)
    await client.release(deliveries)


async def run_again_after_success(history, client, timer):
    await history.reset(client, timer, 0)
    await client.release(await run_due_timer(history, client))
    await run_due_timer(history, client)


async def omit_key_from_scan(history, client, timer):
    await history.cancel(client, timer)
    history.record_scan([record.key async for record in client.list("t")], {"k"})


@pytest.mark.parametrize(
    ("scenario", "expected_violations"),
    [
        (run_correctly, []),
        (lose_timer, ["lost"]),
        (run_before_due_time, ["early"]),
        (run_at_due_time_from_before_reset, ["early"]),
        (run_replacement_during_previous_run, ["overlapping"]),
        (run_although_cancel_returned_true, ["misreported"]),
        (skip_run_although_cancel_returned_false, ["misreported"]),
        (run_again_after_success, ["redelivered"]),
        (omit_key_from_scan, ["incomplete scan"]),
    ],
)
def test_history_reports_exactly_the_violation_that_occurred(scenario, expected_violations):
    history = History()

    async def main():
        async with AsyncTimers(":memory:") as client:
            timer = Timer("t", "k")
            await history.schedule(client, timer, 3600)
            await scenario(history, client, timer)

    asyncio.run(main())
    assert list(history.find_violations()) == expected_violations
