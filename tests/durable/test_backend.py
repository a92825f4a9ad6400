"""The layer between the clients and the stores: closing and reopening, newer records, scans and abandoned claims."""

import asyncio
import gc
import itertools
from contextlib import closing

import pytest

from tests.support.resources import list_resources
from tests.support.waiting import wait_until
from tickwheel import GiveUp
from tickwheel.durable import AsyncTimers, Timers, Worker
from tickwheel.durable._backend import claimer, operations
from tickwheel.durable._backend.claims import claim_deliveries
from tickwheel.durable._internal import get_backend, run_sync

local_stores = pytest.mark.parametrize("store", ["sqlite", "redis", "cluster"], indirect=True)


def test_closed_client_and_its_worker_can_be_entered_again_on_another_loop(store):
    """As a web application's lifespan is by each test client."""
    timers = AsyncTimers(store)
    worker = Worker(timers)
    deliveries = []

    @worker.handler("t")
    async def record_delivery(delivery):
        deliveries.append(delivery)

    async def run_lifespan(key):
        async with timers, worker:
            await timers.schedule("t", key=key, delay=0)
            await asyncio.to_thread(wait_until, lambda: deliveries and deliveries[-1].key == key)
        with pytest.raises(RuntimeError, match="closed"):
            await timers.ping()

    for key in "ab":
        asyncio.run(run_lifespan(key))
    assert [delivery.key for delivery in deliveries] == ["a", "b"]


@pytest.mark.parametrize("store", ["redis", "cluster"], indirect=True)
def test_connections_of_a_loop_are_closed_when_it_ends(store):
    timers = AsyncTimers(store)
    gc.collect()
    resources = list_resources()
    for _ in range(3):
        asyncio.run(timers.schedule("t", delay=9))
        assert list_resources() <= resources


def test_close_is_synchronous_inside_a_call_on_another_client(tmp_path):
    def close_and_yield_timers():
        inner.close()
        assert not (tmp_path / "inner.db-wal").exists()
        yield {"delay": 9}

    with Timers(":memory:") as outer, Timers(tmp_path / "inner.db") as inner:
        inner.schedule("t", delay=9)
        assert outer.schedule_many("t", close_and_yield_timers()) == 1


@local_stores
@pytest.mark.parametrize("error_type", [ZeroDivisionError, GeneratorExit])
def test_unexpected_error_in_a_queued_request_reaches_its_caller_and_later_calls_work(store, monkeypatch, error_type):
    async def raise_error(*args):
        raise error_type

    async def main():
        async with AsyncTimers(store) as timers:
            with monkeypatch.context() as patch:
                patch.setattr(operations, "get_rows", raise_error)
                _, error = await asyncio.gather(timers.ping(), timers.get("t", "k"), return_exceptions=True)
            assert isinstance(error, BaseException)
            assert await asyncio.gather(timers.get("t", "k"), timers.get("t", "l")) == [None, None]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("known_text", "unknown_text"),
    [("Europe/Paris", "Mars/Tharsis"), ("0 6 * * *", "0 6 * * * @new"), ('"tz"', '"new_option":1,"tz"')],
    ids=["time zone", "cron syntax", "option"],
)
def test_repeat_that_this_worker_cannot_parse_is_left_for_another(
    tmp_path, clock, warning_log, known_text, unknown_text
):
    import apsw  # not at module level, because it enables the GIL on free-threaded Python

    def replace_in_body(old_text, new_text):
        with closing(apsw.Connection(str(tmp_path / "timers.db"))) as connection:
            connection.execute("UPDATE timers SET body = CAST(replace(body, ?, ?) AS BLOB)", (old_text, new_text))

    with Timers(tmp_path / "timers.db", clock=clock) as timers:
        record = timers.schedule("t", "payload", key="k", cron="0 6 * * *", tz="Europe/Paris")
        replace_in_body(known_text, unknown_text)
        clock.advance("5h")
        for _ in range(30):  # more than max_attempts
            assert timers.claim("t") == []
            assert timers.claim("t") == []
            clock.advance(61)
        assert warning_log.text.count("newer tickwheel or tzdata") == 30

        replace_in_body(unknown_text, known_text)  # as for a worker that can parse it
        (delivery,) = timers.claim("t")
        assert delivery.due == record.due
        assert delivery.attempt == 1
        timers.ack(delivery)
        assert (timers.get("t", "k").due - record.due).days == 1


@local_stores
@pytest.mark.parametrize("replay_after_page", [0, 1, 3, 6])
def test_scan_includes_dead_letters_that_are_replayed_during_it(timers, replay_after_page):
    dead_keys = {f"{index}-dead" for index in range(700)}
    live_keys = {f"{index}-live" for index in range(700)}
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in dead_keys])
    timers.fail(timers.claim("t", 1000), GiveUp())
    timers.schedule_many("t", [{"key": key, "delay": 99} for key in live_keys])

    scanned_keys = set()
    cursor = None
    for page_index in itertools.count():
        page = timers.page("t", cursor=cursor, limit=150)
        scanned_keys |= {record.key for record in page.timers}
        if page_index == replay_after_page:
            assert timers.replay("t") == 700
        if (cursor := page.cursor) is None:
            break
    assert page_index > replay_after_page
    assert scanned_keys == dead_keys | live_keys


def test_release_keeps_the_lease_of_a_one_shot_that_cancel_reported_as_running(timers):
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in ("cancelled", "untouched")])
    timers.schedule("t", key="repeat", every="1h", first=0)
    receipts = {delivery.key: delivery.receipt for delivery in timers.claim("t")}
    assert not timers.cancel("t", "cancelled")
    assert timers.cancel("t", "repeat")
    kept_receipts = run_sync(get_backend(timers).release_unless_superseded({"t": list(receipts.values())}))
    assert kept_receipts == [receipts["cancelled"]]
    timers.schedule_many("t", [{"key": key, "delay": 0} for key in ("cancelled", "repeat")])
    assert {delivery.key for delivery in timers.claim("t")} == {"untouched", "repeat"}


def test_close_from_a_signal_handler_during_a_workers_call_does_not_deadlock(monkeypatch):
    async def close_and_claim(*args):
        timers.close()  # as a signal handler would, on the thread that is using the connection
        return await claim_deliveries(*args)

    monkeypatch.setattr(claimer, "claim_deliveries", close_and_claim)
    timers = Timers(":memory:")
    worker = Worker(timers)
    worker.handler("t")(print)
    assert worker.run_due() == 0


def test_claim_cancelled_as_its_loop_ends_is_released(timers, store, monkeypatch):
    async def main():
        await client.claim("other")  # connects
        task = asyncio.create_task(client.claim("t", lease="1h"))
        await asyncio.sleep(0)
        task.cancel()

    monkeypatch.setattr("tickwheel.durable._backend.group_commit.SHUTDOWN_GRACE_SECONDS", 20)
    timers.schedule("t", key="k", delay=0)
    client = AsyncTimers(store)
    asyncio.run(main())
    wait_until(lambda: timers.stats()["t"].claims and timers.get("t", "k").state == "pending")
    assert timers.get("t", "k").attempt == 0
    asyncio.run(client.close())


def test_worker_whose_lease_is_shorter_than_a_claim_reports_it(warning_log):
    with Timers(":memory:") as timers:
        timers.schedule("t", delay=0)
        worker = Worker(timers, lease=1e-6)
        worker.handler("t")(print)
        with worker:
            wait_until(lambda: "longer than lease=1e-06 s" in warning_log.text)
