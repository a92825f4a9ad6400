"""The cache that lets a client resend a request: one execution for each id, in bounded memory and time."""

import asyncio

import pytest

from tickwheel.durable._internal import schemas
from tickwheel.service import _result_cache
from tickwheel.service._result_cache import ENTRY_OVERHEAD_BYTES, ResultCache


class RecordingCache(ResultCache):
    def __init__(self):
        super().__init__()
        self.discarded_results = []

    async def execute_request(self, slot, sequence, result):
        """Return the request's earlier result, or else store and return `result`."""
        async with self.lock_entry(schemas.RequestId(slot, sequence)) as entry:
            if not entry.result:
                await asyncio.sleep(0)
                entry.result = result
                entry.on_discard = self.discarded_results.append
            return entry.result


@pytest.fixture
def cache():
    return RecordingCache()


@pytest.fixture
def runner():
    with asyncio.Runner() as runner:
        yield runner


def test_resent_request_waits_for_the_original_and_gets_its_result(cache, runner):
    async def send_concurrently():
        return await asyncio.gather(*[cache.execute_request("s", 0, result) for result in (b"1", b"2", b"3")])

    assert runner.run(send_concurrently()) == [b"1"] * 3


def test_cancelled_request_unlocks_its_slot(cache, runner):
    async def cancel_and_resend():
        task = asyncio.create_task(cache.execute_request("s", 0, b"cancelled"))
        asyncio.get_running_loop().call_soon(task.cancel)
        await asyncio.sleep(0)
        return await cache.execute_request("s", 0, b"resent")

    assert runner.run(cancel_and_resend()) == b"resent"


def test_later_sequence_discards_the_result_and_earlier_one_is_rejected(cache, runner):
    runner.run(cache.execute_request("s", 0, b"first"))
    assert runner.run(cache.execute_request("s", 1, b"second")) == b"second"
    with pytest.raises(ValueError, match="sequence must be at least 1"):
        runner.run(cache.execute_request("s", 0, b"delayed"))
    assert cache.discarded_results == [b"first"]


def test_result_is_discarded_after_the_retention_time(cache, runner, monkeypatch):
    monkeypatch.setattr(_result_cache, "RETENTION_SECONDS", 0)
    runner.run(cache.execute_request("s", 0, b"result"))
    runner.run(asyncio.sleep(0.001))
    assert cache.discarded_results == [b"result"]


def test_oldest_result_is_discarded_at_the_memory_limit(cache, runner, monkeypatch):
    monkeypatch.setattr(_result_cache, "MAX_CACHE_BYTES", 2 * (ENTRY_OVERHEAD_BYTES + 1))
    oversized_result = b"x" * 2 * ENTRY_OVERHEAD_BYTES
    for slot, result in enumerate([b"a", b"b", b"c", oversized_result]):
        runner.run(cache.execute_request(str(slot), 0, result))
    assert cache.discarded_results == [b"a", oversized_result]
