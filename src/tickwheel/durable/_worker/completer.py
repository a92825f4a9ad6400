"""Collects results from the handler pool, and writes them to the store in batches.

The results that arrive during one write form the next batch. A write that is slow, as when one node of a cluster is
unavailable, stops delaying the next one. The batches that fail are merged, and retried apart from new results.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any, TypeAlias

from tickwheel._logging import logger
from tickwheel.durable._backend.protocol import Backend, ReceiptsByTopic
from tickwheel.durable._errors import StoreError
from tickwheel.durable._models import Failure
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.health import RETRY_INTERVAL_SECONDS, StoreHealth
from tickwheel.durable._worker.jobs import Job, JobResult, Topic
from tickwheel.durable._worker.lease_renewer import LeaseRenewer
from tickwheel.durable._worker.supervisor import Supervisor

Batch: TypeAlias = dict[JobResult, dict[str, list[str]]]  # receipts by result and topic

SLOW_WRITE_WINDOWS = 2.5  # a write is slow after this many prefetch windows, which follow the round-trip time
MAX_CONCURRENT_WRITES = 32
# Each distinct `Failure` is a call of its own, which over HTTP needs a connection.
MAX_CONCURRENT_FAIL_CALLS = 64
# While jobs are queued, results are collected at this interval. A wakeup for each would cost two thread switches.
COLLECT_INTERVAL_SECONDS = 0.001


class Completer:
    """Removes each job from `leases.jobs` once its result is written, or else passes it to `on_superseded`."""

    def __init__(
        self,
        backend: Backend,
        supervisor: Supervisor,
        health: StoreHealth,
        leases: LeaseRenewer,
        planner: ClaimPlanner,
        on_progress: Callable[[], None],
        on_superseded: Callable[[list[Job]], None],
    ) -> None:
        self._backend = backend
        self._supervisor = supervisor
        self._health = health
        self._leases = leases
        self._leased_jobs = leases.jobs
        self._planner = planner
        self._on_progress = on_progress
        self._on_superseded = on_superseded
        self._submitted: deque[tuple[Job, JobResult]] = deque()
        self._needs_wakeup = True  # False while a call of `_collect_results` is scheduled
        self._next_batch: Batch = {}
        self._next_batch_size = 0
        self._current_batch: Batch | None = None  # the one being written, until it is slow
        self._current_batch_size = 0
        self._write_count = 0
        self._failed_batch: Batch = {}
        self._is_retrying = False
        # By `is_retry`, so that retries on an unavailable node do not delay new results.
        self._fail_semaphores = {is_retry: asyncio.Semaphore(MAX_CONCURRENT_FAIL_CALLS) for is_retry in (False, True)}

    @property
    def recent_result_count(self) -> int:
        """The number of unwritten results, other than those in a slow or failed write."""
        return len(self._submitted) + self._next_batch_size + self._current_batch_size

    def submit_result(self, job: Job, result: JobResult) -> None:
        """Thread-safe."""
        self._submitted.append((job, result))
        if self._needs_wakeup:
            self._needs_wakeup = False
            self._supervisor.call_soon_threadsafe(self._collect_results)

    def _collect_results(self) -> None:
        self._needs_wakeup = True  # before reading `_submitted`, so that no result is left without a wakeup
        result_count = len(self._submitted)
        if not result_count:
            return
        groups: dict[JobResult, dict[Topic, list[Job]]] = {}
        for _ in range(result_count):
            job, result = self._submitted.popleft()
            try:
                groups[result][job.topic].append(job)
            except KeyError:
                groups.setdefault(result, {})[job.topic] = [job]
        for result, jobs_by_topic in groups.items():
            has_run = result not in ("unstarted", "abandoned")
            for topic, jobs in jobs_by_topic.items():
                self._planner.record_results(topic, jobs, has_run)
                _add_receipts(self._next_batch, result, topic.name, [job.delivery.receipt for job in jobs])
        self._next_batch_size += result_count
        if self._needs_wakeup and self._planner.queued_count > len(self._submitted):
            self._needs_wakeup = False
            self._supervisor.call_later(COLLECT_INTERVAL_SECONDS, self._collect_results)
        self._start_next_write()

    def _start_next_write(self) -> None:
        if self._next_batch and self._current_batch is None and self._write_count < MAX_CONCURRENT_WRITES:
            self._current_batch, self._next_batch = self._next_batch, {}
            self._current_batch_size, self._next_batch_size = self._next_batch_size, 0
            self._write_count += 1
            self._supervisor.start_task(self._write_new_batch(self._current_batch))
        self._on_progress()

    def _stop_waiting_for(self, batch: Batch) -> None:
        if self._current_batch is batch:
            self._current_batch = None
            self._current_batch_size = 0
        self._start_next_write()

    async def _write_new_batch(self, batch: Batch) -> None:
        slow_after_seconds = SLOW_WRITE_WINDOWS * self._planner.window.seconds
        timer = self._supervisor.call_later(slow_after_seconds, self._stop_waiting_for, batch)
        await self._write_batch(batch, is_retry=False)
        timer.cancel()
        self._write_count -= 1
        self._stop_waiting_for(batch)
        if self._failed_batch and not self._is_retrying:
            self._is_retrying = True
            self._supervisor.start_task(self._retry_failed_batches())

    async def _retry_failed_batches(self) -> None:
        while self._failed_batch:
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            batch, self._failed_batch = self._failed_batch, {}
            await self._write_batch(batch, is_retry=True)
            self._on_progress()
        self._is_retrying = False
        self._health.record_success("write")

    async def _write_batch(self, batch: Batch, is_retry: bool) -> None:
        writes = [self._write_group(result, receipts, is_retry) for result, receipts in batch.items()]
        await (writes[0] if len(writes) == 1 else asyncio.gather(*writes))

    async def _write_group(self, result: JobResult, receipts_by_topic: dict[str, list[str]], is_retry: bool) -> None:
        try:
            async with self._fail_semaphores[is_retry] if isinstance(result, Failure) else nullcontext():
                returned_receipts = await write_result(self._backend, result, receipts_by_topic)
            if result == "unstarted":
                await self._leases.renew_if_expiring(returned_receipts)  # the store kept them without renewing them
        except StoreError as error:
            self._health.record_failure("write", error)
            for topic, receipts in receipts_by_topic.items():
                _add_receipts(self._failed_batch, result, topic, receipts)
            return
        except Exception as error:
            self._supervisor.report_error(error)  # the leases are left to expire, and the other results are written
            returned_receipts = []
        superseded_receipts = set(returned_receipts if result == "unstarted" else ())
        for receipts in receipts_by_topic.values():
            for receipt in receipts:
                if receipt not in superseded_receipts:
                    del self._leased_jobs[receipt]
        if superseded_receipts:
            self._on_superseded([self._leased_jobs[receipt] for receipt in returned_receipts])
        elif result == "abandoned":
            logger.warning(
                "%d timers that were cancelled or replaced after their claim could not be started",
                sum(map(len, receipts_by_topic.values())),
            )
        elif returned_receipts and not is_retry:  # a failed write may have ended some of the leases
            logger.warning("%d runs ended after their leases had expired, and may be repeated", len(returned_receipts))


def write_result(backend: Backend, result: JobResult, receipts: ReceiptsByTopic) -> Coroutine[Any, Any, list[str]]:
    """The coroutine returns the superseded receipts if `result` is "unstarted", and otherwise the stale ones."""
    if isinstance(result, Failure):
        return backend.fail(receipts, result)
    if result == "done":
        return backend.ack(receipts)
    if result == "unstarted":
        return backend.release_unless_superseded(receipts)
    return backend.release(receipts)


def _add_receipts(batch: Batch, result: JobResult, topic: str, receipts: list[str]) -> None:
    batch.setdefault(result, {}).setdefault(topic, []).extend(receipts)
