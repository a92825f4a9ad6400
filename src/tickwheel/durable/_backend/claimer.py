"""Submits claims: waits for due topics, keeps the due cache current, and releases what a cancelled caller leased."""

import time
from contextlib import suppress
from functools import partial
from typing import Any

from tickwheel.durable._backend.claims import ClaimLimits, ClaimResult, claim_deliveries
from tickwheel.durable._backend.connection_pool import Committer, ConnectionPool, create_request
from tickwheel.durable._backend.due_cache import Waiter
from tickwheel.durable._backend.due_notifier import DueNotifier
from tickwheel.durable._backend.leases import LeaseResult, apply_attempt_results
from tickwheel.durable._concurrency import CrossThreadFuture
from tickwheel.durable._models import Delivery
from tickwheel.durable._receipt import parse_receipts
from tickwheel.durable._stores.protocol import Purpose, TransactionMode


class Claimer:
    def __init__(self, pool: ConnectionPool, due_notifier: DueNotifier, lease_us: int, blocking: bool) -> None:
        self._pool = pool
        self._due_notifier = due_notifier
        self._lease_us = lease_us
        self._blocking = blocking

    async def wait_and_claim(self, limits: ClaimLimits, wait_seconds: float) -> list[Delivery]:
        cache = self._due_notifier.cache
        waiter = Waiter(frozenset(limits.by_topic), wait_seconds, will_claim=True)
        try:
            cache.add_waiter(waiter)
            while time.monotonic_ns() < waiter.deadline_ns:
                if due_topics := await self._due_notifier.wait_until_due(waiter, self._blocking):
                    due_limits = limits._replace(by_topic={topic: limits.by_topic[topic] for topic in due_topics})
                    if deliveries := await self.claim(due_limits, was_notified=True):
                        return deliveries
        finally:
            try:
                cache.remove_waiter(waiter)
            except BaseException:  # after a KeyboardInterrupt, this waiter must not keep later ones from claiming
                cache.remove_waiter(waiter)
                raise
        return await self.claim(limits, was_notified=False)

    async def claim(self, limits: ClaimLimits, was_notified: bool) -> list[Delivery]:
        cache = self._due_notifier.cache
        versions = cache.get_versions(limits.by_topic)
        cached_due_times = cache.get_due_times(limits.by_topic) if was_notified else None
        operation = partial(claim_deliveries, limits, self._lease_us, cached_due_times)
        request = create_request(TransactionMode.WRITE, [operation])
        committer = self._pool.get_committer(Purpose.CLAIM, None, self._blocking)
        results: list[ClaimResult]
        if self._blocking:
            results = await committer.execute(request, blocking=True)
        else:
            future: CrossThreadFuture[list[Any]] = CrossThreadFuture(blocking=False)
            future.on_abandoned_result = partial(_release_abandoned, committer)
            committer.enqueue(request, future)
            results = await future.wait()
        cache.set_due_times(versions, results[0].due_times_by_topic)
        return results[0].deliveries


def _release_abandoned(committer: Committer, claim_results: list[ClaimResult]) -> None:
    """Release the deliveries of a claim whose caller was cancelled, without waiting for the store."""
    results_by_topic: dict[str, list[LeaseResult]] = {}
    for delivery in claim_results[0].deliveries:
        (lease,) = parse_receipts([delivery.receipt])
        results_by_topic.setdefault(delivery.topic, []).append((lease, "unstarted", False))
    operations = [partial(apply_attempt_results, topic, results) for topic, results in results_by_topic.items()]
    if operations:
        with suppress(RuntimeError):  # the connection is closed, so the leases are left to expire
            committer.enqueue(create_request(TransactionMode.WRITE, operations), CrossThreadFuture(blocking=True))
