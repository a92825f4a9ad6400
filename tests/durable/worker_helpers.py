"""Shared by the tests of `Worker`."""

import pytest

from tickwheel.durable import Worker
from tickwheel.durable._backend.local import LocalBackend

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
both_handler_types = pytest.mark.parametrize("handler_type", ["def", "async def"])


def create_worker(timers, handler, handler_type="def", **options):
    """Return a worker that calls the plain function `handler` for topic "t", from a handler of `handler_type`."""

    async def async_handler(delivery):
        handler(delivery)

    worker = Worker(timers, **options)
    worker.handler("t")(handler if handler_type == "def" else async_handler)
    return worker


def schedule_due_timers(timers, count, topic="t", **options):
    timers.schedule_many(topic, [{"key": str(index), "delay": 0, **options} for index in range(count)])


def intercept_backend(monkeypatch, method_name, interceptor):
    """Replace a method of `LocalBackend` with `interceptor(call, *args)`, where `call()` runs the original."""
    method = getattr(LocalBackend, method_name)

    async def intercept(backend, *args, **kwargs):
        return await interceptor(lambda: method(backend, *args, **kwargs), *args)

    monkeypatch.setattr(LocalBackend, method_name, intercept)


def record_claim_sizes(monkeypatch):
    """Return a list that receives the number of deliveries of each claim."""
    claim_sizes = []

    async def record_size(call, *args):
        deliveries = await call()
        claim_sizes.append(len(deliveries))
        return deliveries

    intercept_backend(monkeypatch, "claim", record_size)
    return claim_sizes
