"""Claims due timers for the handler pool, with one claim for all topics, and releases those that do not start soon."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from time import monotonic

from tickwheel._logging import logger
from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._errors import StoreError
from tickwheel.durable._models import Delivery
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.completer import Completer
from tickwheel.durable._worker.due_topics import DueTopics
from tickwheel.durable._worker.handler_pool import HandlerPool
from tickwheel.durable._worker.health import RETRY_INTERVAL_SECONDS, StoreHealth
from tickwheel.durable._worker.jobs import Job, Topic
from tickwheel.durable._worker.lease_renewer import LeaseRenewer
from tickwheel.durable._worker.prefetch import PREFETCH_TIMEOUT_WINDOWS
from tickwheel.durable._worker.supervisor import Supervisor

MAX_UNWRITTEN_RESULTS = 50_000  # claims pause while the store has not recorded this many results
SUSPECT_PAUSE_SECONDS = 0.25
SUSPECT_POLL_INTERVAL_SECONDS = 0.002


class Fetcher:
    def __init__(
        self,
        backend: Backend,
        supervisor: Supervisor,
        health: StoreHealth,
        topics: Mapping[str, Topic],
        leases: LeaseRenewer,
        planner: ClaimPlanner,
        pool: HandlerPool,
        completer: Completer,
        wakeup: asyncio.Event,
    ) -> None:
        self._backend = backend
        self._supervisor = supervisor
        self._health = health
        self._topics = topics
        self._leases = leases
        self._planner = planner
        self._pool = pool
        self._completer = completer
        self._wakeup = wakeup  # set when a topic becomes due, capacity increases, or the pool begins to stop
        self._due_topics = DueTopics(backend, supervisor, health, topics, wakeup.set)
        # At most one suspect delivery is in flight, so that a crash does not use another suspect's attempt.
        self._last_suspect_receipt = ""
        self._has_warned_of_lease = False

    @property
    def has_due_topics(self) -> bool:
        return bool(self._due_topics.due)

    async def run(self) -> None:
        """Claim until the pool is stopping. A claim is never cancelled, because its outcome would be unknown."""
        while not self._pool.is_stopping:
            self._wakeup.clear()
            limits, limit = self._planner.plan_claim(self._due_topics.due, self._completer.recent_result_count)
            if limits and len(self._leases.jobs) - self._planner.active_count < MAX_UNWRITTEN_RESULTS:
                await self._claim(limits, limit)
                self._due_topics.watch()
                await self._wait_for_suspect()
            else:
                self._due_topics.watch()
                await self._wakeup.wait()

    async def _claim(self, limits: dict[Topic, int], limit: int) -> None:
        limits_by_name = {topic.name: topic_limit for topic, topic_limit in limits.items()}
        max_suspects = 0 if self._last_suspect_receipt in self._leases.jobs else 1
        sent_at_seconds = monotonic()
        try:
            deliveries = await self._backend.claim(
                limits_by_name, limit, 0, self._leases.lease_seconds, max_suspects, was_notified=True
            )
        except StoreError as error:
            self._health.record_failure("claim", error)
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            return
        now_seconds = monotonic()
        jobs_by_topic = self._create_jobs(deliveries, sent_at_seconds, now_seconds)
        self._health.record_success("claim")
        if now_seconds - sent_at_seconds > self._leases.lease_seconds and not self._has_warned_of_lease:
            self._has_warned_of_lease = True
            logger.warning(
                "a claim took longer than lease=%g s, so its timers lost an attempt", self._leases.lease_seconds
            )
        self._planner.record_claim(jobs_by_topic, now_seconds - sent_at_seconds)
        self._planner.record_topic_size(len(deliveries) / len(limits) if len(deliveries) < limit else None)
        self._pool.submit(jobs_by_topic)
        self._limit_queueing(jobs_by_topic, now_seconds)
        for topic, topic_limit in limits.items():
            if len(deliveries) < limit and len(jobs_by_topic.get(topic, ())) < topic_limit:
                self._due_topics.remove(topic)
            else:
                self._due_topics.due.move_to_end(topic)

    async def _wait_for_suspect(self) -> None:
        """Make no claim just after a suspect starts, when a crash is most likely.

        A claim leases other suspects before it postpones them, so a crash in between would use their attempts.
        """
        while (job := self._leases.jobs.get(self._last_suspect_receipt)) is not None:
            if monotonic() > job.queued_at_seconds + SUSPECT_PAUSE_SECONDS:
                return
            await asyncio.sleep(SUSPECT_POLL_INTERVAL_SECONDS)

    def _create_jobs(
        self, deliveries: list[Delivery], sent_at_seconds: float, now_seconds: float
    ) -> dict[Topic, list[Job]]:
        lease_deadline_seconds = sent_at_seconds + self._leases.lease_seconds
        leased_jobs = self._leases.jobs
        jobs_by_topic: dict[Topic, list[Job]] = {}
        for delivery in deliveries:
            topic = self._topics[delivery.topic]
            job = leased_jobs[delivery.receipt] = Job(delivery, topic, now_seconds, lease_deadline_seconds)
            jobs = jobs_by_topic.get(topic)
            if jobs is None:
                jobs = jobs_by_topic[topic] = []
                topic.has_final_attempts = False
            jobs.append(job)
            if _is_final_attempt(job):
                topic.has_final_attempts = True
            if delivery.suspect:
                self._last_suspect_receipt = delivery.receipt
        return jobs_by_topic

    def _limit_queueing(self, topics: Collection[Topic], queued_at_seconds: float) -> None:
        """Release the final attempts that got no slot, and set the timeout of the other queued jobs.

        A claim counts as an attempt, so a crash would dead-letter a final attempt although its handler never started.
        """
        if queued_topics := [topic for topic in topics if topic.queue]:
            final_topics = [topic for topic in queued_topics if topic.has_final_attempts]
            self._pool.release_queued(final_topics, _is_final_attempt)
            timeout_seconds = PREFETCH_TIMEOUT_WINDOWS * self._planner.window.seconds
            self._supervisor.call_later(timeout_seconds, self._release_timed_out, queued_topics, queued_at_seconds)

    def _release_timed_out(self, topics: list[Topic], cutoff_seconds: float) -> None:
        def is_timed_out(job: Job) -> bool:
            return job.queued_at_seconds <= cutoff_seconds

        for topic in topics:
            with suppress(IndexError):  # the queue is empty
                if is_timed_out(topic.queue[0]):  # the queue is in order of queued_at_seconds
                    self._pool.release_queued([topic], is_timed_out)


def _is_final_attempt(job: Job) -> bool:
    return job.delivery.attempt >= job.delivery.max_attempts
