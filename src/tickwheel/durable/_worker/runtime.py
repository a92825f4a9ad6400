"""Starts, stops and drains the components of a running worker.

    DueTopics --> Fetcher --jobs--> HandlerPool --results--> Completer
                     |                   |
                ClaimPlanner        SlotAllocator

`LeaseRenewer` has a thread, and the pool has threads and the handler loop. The others run on a dedicated event loop,
which no handler can block. An unexpected error in any of them reaches `Supervisor`, and stops the worker.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import monotonic

from tickwheel._logging import logger
from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.completer import Completer
from tickwheel.durable._worker.fetcher import Fetcher
from tickwheel.durable._worker.handler import Handler
from tickwheel.durable._worker.handler_loop import HandlerLoop
from tickwheel.durable._worker.handler_pool import HandlerPool
from tickwheel.durable._worker.health import StoreHealth
from tickwheel.durable._worker.jobs import Job, Topic
from tickwheel.durable._worker.lease_renewer import LeaseRenewer
from tickwheel.durable._worker.slots import SlotAllocator
from tickwheel.durable._worker.stall_detector import StallDetector
from tickwheel.durable._worker.supervisor import Supervisor

FAILURE_GRACE_SECONDS = 25.0  # the grace period after an unexpected error
SHUTDOWN_FLUSH_TIMEOUT_SECONDS = 2.0  # for writing the results that remain when the grace period ends
DRAIN_POLL_INTERVAL_SECONDS = 0.002


class WorkerRuntime:
    """One run of a `Worker`, from start to stop. Create it on the event loop that will call `run`."""

    def __init__(
        self,
        backend: Backend,
        health: StoreHealth,
        handlers: Mapping[str, Handler],
        concurrency: int,
        lease_seconds: float,
        handler_loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._stop_requested = asyncio.Event()
        self._grace_deadline_seconds = math.inf
        self._supervisor = supervisor = Supervisor(lambda: self.request_stop(FAILURE_GRACE_SECONDS))
        self._health = health
        leases = self._leases = LeaseRenewer(backend, supervisor, health, lease_seconds)
        with ExitStack() as cleanup:
            supervisor.start_thread("tickwheel-lease-renewer", leases.run)
            cleanup.callback(leases.stop)
            if handler_loop is None and any(handler.is_async for handler in handlers.values()):
                owned_loop = HandlerLoop(supervisor)
                cleanup.callback(owned_loop.close)
                handler_loop = owned_loop.loop
            self._cleanup = cleanup.pop_all()
        topics = {name: Topic(name, handler) for name, handler in handlers.items()}
        wakeup = self._wakeup = asyncio.Event()
        slots = SlotAllocator(concurrency)
        planner = self._planner = ClaimPlanner(slots)
        completer = self._completer = Completer(
            backend, supervisor, health, leases, planner, wakeup.set, self._start_superseded
        )
        pool = self._pool = HandlerPool(
            topics.values(), slots, supervisor, handler_loop, completer.submit_result, wakeup.set
        )
        self._cleanup.callback(pool.timeouts.close)
        self._fetcher = Fetcher(backend, supervisor, health, topics, leases, planner, pool, completer, wakeup)
        self._stall_detector = StallDetector(
            backend, topics, planner, pool, lambda: self._fetcher.has_due_topics, lease_seconds
        )

    @property
    def is_healthy(self) -> bool:
        return self._supervisor.error is None and self._health.is_healthy and not self._stall_detector.is_stalled

    async def run(self) -> None:
        """Raises the error that stopped the worker, if there was one."""
        with self._cleanup:
            fetcher_task = self._supervisor.start_task(self._fetcher.run())
            for coroutine in (self._health.run(), self._stall_detector.run(), self._pool.tasks.supervise()):
                self._supervisor.start_task(coroutine)
            try:
                await self._stop_requested.wait()
                await self._drain(fetcher_task)
            except BaseException as error:
                self._supervisor.report_error(error)
                self._pool.close()
            await self._supervisor.cancel_tasks()
        if self._supervisor.error is not None:
            raise self._supervisor.error

    def request_stop(self, grace_seconds: float) -> None:
        """Thread-safe. A later call can shorten the grace period, but cannot extend it."""
        self._supervisor.call_soon_threadsafe(self._begin_shutdown, monotonic() + grace_seconds)

    def _begin_shutdown(self, grace_deadline_seconds: float) -> None:
        self._grace_deadline_seconds = min(self._grace_deadline_seconds, grace_deadline_seconds)
        self._stop_requested.set()
        self._pool.begin_shutdown()
        self._wakeup.set()

    def _start_superseded(self, jobs: list[Job]) -> None:
        """Queue the jobs that could not be released."""
        jobs_by_topic: dict[Topic, list[Job]] = {}
        now_seconds = monotonic()
        for job in jobs:
            job.must_start = True
            job.queued_at_seconds = now_seconds
            jobs_by_topic.setdefault(job.topic, []).append(job)
            self._planner.add_active_count(job.topic, 1)
        self._pool.submit(jobs_by_topic)

    async def _drain(self, fetcher_task: asyncio.Task[None]) -> None:
        """Wait for running handlers until the grace deadline, then cancel the async ones and write the results."""
        jobs = self._leases.jobs
        await _poll_until(lambda: (fetcher_task.done() and not jobs) or monotonic() >= self._grace_deadline_seconds)
        self._pool.close()
        flush_deadline_seconds = monotonic() + SHUTDOWN_FLUSH_TIMEOUT_SECONDS
        await _poll_until(
            lambda: (
                (fetcher_task.done() and len(jobs) <= self._pool.threads.running_count)
                or monotonic() >= flush_deadline_seconds
            )
        )
        if jobs:
            logger.warning(
                "the worker stopped with %d runs unfinished; they will be redelivered when their leases expire",
                len(jobs),
            )


async def _poll_until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(DRAIN_POLL_INTERVAL_SECONDS)
