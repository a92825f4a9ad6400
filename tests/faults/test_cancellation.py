"""Cancelling a call of `AsyncTimers` in flight affects no other call, and a cancelled claim keeps no lease."""

import asyncio
import inspect
import itertools
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import pytest

from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers

TIMEOUT_SECONDS = 20
DUE_KEYS = ["due-0", "due-1", "due-2"]


class Topic(NamedTuple):
    """It has the timers "pending", "running", "dead" and DUE_KEYS."""

    name: str
    delivery: object  # of the key "running"


async def list_dead_keys(client, topic):
    return [record.key async for record in client.list(topic.name, "dead")]


# For each method: a call, and a check of its result.
CALLS = {
    "schedule": (lambda client, topic: client.schedule(topic.name, 7, key="k", delay=60), lambda r: r.payload == 7),
    "schedule_many": (lambda client, topic: client.schedule_many(topic.name, [{"delay": 60}] * 50), lambda r: r == 50),
    "reset": (lambda client, topic: client.reset(topic.name, "pending", delay=60), lambda r: r is True),
    "cancel": (lambda client, topic: client.cancel(topic.name, "pending"), lambda r: r is True),
    "cancel_many": (lambda client, topic: client.cancel_many(topic.name, DUE_KEYS), lambda r: r == 3),
    "get": (lambda client, topic: client.get(topic.name, "dead"), lambda r: r.state == "dead"),
    "page": (lambda client, topic: client.page(topic.name, prefix="none"), lambda r: r.timers == []),
    "list": (list_dead_keys, lambda r: r == ["dead"]),
    "upcoming": (lambda client, topic: client.upcoming(topic.name, 1), lambda r: r[0].key in DUE_KEYS),
    "replay": (lambda client, topic: client.replay(topic.name), lambda r: r == 1),
    "purge": (lambda client, topic: client.purge(topic.name, "pending"), lambda r: r == 4),
    "stats": (lambda client, topic: client.stats(), lambda r: r["before"].dead == 1),
    "pause": (lambda client, topic: client.pause(topic.name), lambda r: r is None),
    "resume": (lambda client, topic: client.resume(topic.name), lambda r: r is None),
    "claim": (lambda client, topic: client.claim(topic.name, lease="1h"), lambda r: len(r) == 3),
    "ack": (lambda client, topic: client.ack(topic.delivery), lambda r: r == []),
    "renew": (lambda client, topic: client.renew(topic.delivery, "1h"), lambda r: r == []),
    "fail": (lambda client, topic: client.fail(topic.delivery, "no"), lambda r: r == []),
    "release": (lambda client, topic: client.release(topic.delivery), lambda r: r == []),
    "ping": (lambda client, topic: client.ping(), lambda r: r is None),
}
READ_METHODS = {"get", "page", "list", "upcoming", "stats", "ping"}  # SQLite's write lock need not block these


class Blocker:
    """Keeps calls in flight: the proxies hold their replies or, on SQLite, another connection has the write lock."""

    def __init__(self, proxied_store):
        self._location, self._proxies = proxied_store
        self.blocks_reads = bool(self._proxies)

    @contextmanager
    def block_calls(self):
        with ExitStack() as stack:
            for proxy in self._proxies:
                stack.enter_context(proxy.hold_replies())
            if not self._proxies:
                import apsw  # not at module level, because it enables the GIL on free-threaded Python

                connection = stack.enter_context(closing(apsw.Connection(self._location)))
                connection.set_busy_timeout(TIMEOUT_SECONDS * 1000)
                connection.execute("BEGIN IMMEDIATE")
            yield

    async def wait_until_blocked(self, is_read=False):
        if not self._proxies:
            await asyncio.sleep(0 if is_read else 0.01)  # a wait for the lock is not observable
            return
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not any(proxy.held_reply_count for proxy in self._proxies):
                await asyncio.sleep(0.001)


@pytest.fixture
def blocker(proxied_store):
    return Blocker(proxied_store)


async def create_topic(client, name):
    await client.schedule_many(name, [{"key": key, "delay": 0} for key in ("dead", "running")])
    deliveries = {delivery.key: delivery for delivery in await client.claim(name, lease="1h")}
    await client.fail(deliveries["dead"], GiveUp())
    await client.schedule_many(name, [{"key": "pending", "delay": "1h"}, *({"key": k, "delay": 0} for k in DUE_KEYS)])
    return Topic(name, deliveries["running"])


async def check_own_results(client, topic_name, key):
    """Each reply identifies its request, so that one given to the wrong call is noticed."""
    payload = [topic_name, key]
    due = f"2100-01-01T00:00:{int(key):02}+00:00"
    assert (await client.schedule(topic_name, payload, key=key, at=due)).due.isoformat() == due
    assert (await client.get(topic_name, key)).payload == payload
    assert await client.cancel(topic_name, key) is True


async def cancel_and_wait(task):
    """Cancellation does not wait for the store."""
    assert task.cancel(), "the call was not in flight"
    await asyncio.wait([task], timeout=TIMEOUT_SECONDS)
    assert task.cancelled()


async def check_due_timers_are_unclaimed(client, topic):
    """The cancelled claim's lease is an hour, so only a release can make its timers available."""
    deliveries = []
    while len(deliveries) < len(DUE_KEYS):
        batch = await client.claim(topic.name, wait=TIMEOUT_SECONDS)
        assert batch, "the cancelled claim still holds a lease"
        deliveries += batch
    assert {delivery.key: delivery.attempt for delivery in deliveries} == dict.fromkeys(DUE_KEYS, 1)


def test_every_public_coroutine_method_is_covered():
    def is_async(member):
        return inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)

    public_names = {name for name, _ in inspect.getmembers(AsyncTimers, is_async) if not name.startswith("_")}
    assert public_names == {*CALLS, "close"}


@pytest.mark.parametrize("method", CALLS)
def test_cancelled_call_affects_no_other_call(proxied_store, blocker, method):
    call, is_expected_result = CALLS[method]
    is_read = method in READ_METHODS

    async def cancel_among_other_calls(client, topic, earlier_count, simultaneous_count):
        keys = map(str, itertools.count())

        def start_other_calls(count):
            for key in itertools.islice(keys, count):
                other_calls.create_task(check_own_results(client, f"{topic.name}.other", key))

        async with asyncio.TaskGroup() as other_calls:
            with blocker.block_calls():
                start_other_calls(earlier_count)
                task = asyncio.create_task(call(client, topic))
                start_other_calls(simultaneous_count)
                await blocker.wait_until_blocked(is_read)
                start_other_calls(2)
                if is_read and not blocker.blocks_reads and task.done():
                    assert is_expected_result(task.result())
                else:
                    await cancel_and_wait(task)
                start_other_calls(2)
        if method == "claim":
            await check_due_timers_are_unclaimed(client, topic)

    async def main():
        async with AsyncTimers(proxied_store.location) as client:
            # This also opens the method's connection, so that the held reply is not that of a handshake.
            assert is_expected_result(await call(client, await create_topic(client, "before")))
            await cancel_among_other_calls(client, await create_topic(client, "alone"), 0, 0)
            await cancel_among_other_calls(client, await create_topic(client, "first"), 0, 3)
            await cancel_among_other_calls(client, await create_topic(client, "middle"), 3, 3)
            assert is_expected_result(await call(client, await create_topic(client, "after")))

    asyncio.run(main())


@pytest.mark.parametrize("wait", [0, "1m"])
def test_claim_cancelled_just_before_close_leaves_nothing_leased(proxied_store, blocker, wait):
    async def cancel_claim_and_close():
        async with AsyncTimers(proxied_store.location) as client:
            topic = await create_topic(client, "t")
            with blocker.block_calls():
                task = asyncio.create_task(client.claim("t", wait=wait, lease="1h"))
                await blocker.wait_until_blocked()
                await cancel_and_wait(task)
        return topic

    async def check_with_new_client(topic):
        async with AsyncTimers(proxied_store.location) as client:
            await check_due_timers_are_unclaimed(client, topic)

    asyncio.run(check_with_new_client(asyncio.run(cancel_claim_and_close())))


def test_cancelled_close_lets_the_call_in_flight_finish_and_can_be_repeated(proxied_store, blocker):
    async def main():
        async with AsyncTimers(proxied_store.location) as client:
            await client.schedule("t", "old", key="k", delay=60)
            with blocker.block_calls():
                call = asyncio.create_task(client.schedule("t", "new", key="k", delay=60))
                await blocker.wait_until_blocked()
                close = asyncio.create_task(client.close())
                await asyncio.sleep(0.01)
                await cancel_and_wait(close)
            assert (await call).payload == "new"
        with pytest.raises(RuntimeError, match="closed"):
            await client.ping()

    asyncio.run(main())
