"""Runs jobs in the slots that `SlotAllocator` assigns: `def` handlers on threads, and `async def` ones as tasks."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from time import monotonic

from tickwheel.durable._worker.handler_tasks import HandlerTasks
from tickwheel.durable._worker.handler_threads import HandlerThreads
from tickwheel.durable._worker.jobs import Job, JobResult, Topic
from tickwheel.durable._worker.slots import Slot, SlotAllocator
from tickwheel.durable._worker.supervisor import Supervisor
from tickwheel.durable._worker.thread_timeouts import ThreadTimeouts


class HandlerPool:
    """Thread-safe. Calls `on_result` once for each submitted job, after its slot is reassigned, and on any thread."""

    def __init__(
        self,
        topics: Collection[Topic],
        slots: SlotAllocator,
        supervisor: Supervisor,
        handler_loop: asyncio.AbstractEventLoop | None,
        on_result: Callable[[Job, JobResult], None],
        on_slot_added: Callable[[], None],
    ) -> None:
        self.is_stopping = False
        self.timeouts = ThreadTimeouts(self._add_blocked_count, supervisor.report_error)
        self.threads = HandlerThreads(self, supervisor, self.timeouts)
        self.tasks = HandlerTasks(self, supervisor, handler_loop)
        self._is_closed = False  # no job may start
        self._topics = topics
        self._slots = slots
        self._supervisor = supervisor
        self._on_result = on_result
        self._on_slot_added = on_slot_added

    def submit(self, jobs_by_topic: dict[Topic, list[Job]]) -> None:
        self._dispatch(self._slots.enqueue(jobs_by_topic, monotonic()))
        if self.is_stopping:
            self.release_queued(jobs_by_topic, lambda job: True)

    def release_queued(self, topics: Iterable[Topic], should_release: Callable[[Job], bool]) -> None:
        """Report the matching queued jobs as unstarted. Until `close`, those with `must_start` stay queued."""
        for job in self._slots.remove_jobs(
            topics, lambda job: (self._is_closed or not job.must_start) and should_release(job)
        ):
            self._on_result(job, job.get_unstarted_result())

    def begin_shutdown(self) -> None:
        """Start only the jobs with `must_start`, and release the others."""
        self.is_stopping = True
        self.release_queued(self._topics, lambda job: True)

    def close(self) -> None:
        """Start no more handlers, cancel the `async def` ones, and make each thread exit once it is idle."""
        self._is_closed = True
        self.begin_shutdown()
        self.threads.close()
        self.tasks.cancel()

    def can_start(self, job: Job) -> bool:
        if self._is_closed or (self.is_stopping and not job.must_start):
            return False
        return monotonic() < job.lease_deadline_seconds  # otherwise, another worker may have claimed the timer

    def finish_job(self, slot: Slot, result: JobResult | None) -> bool:
        """Report the result of `slot.job`, which is None if it did not start.

        Returns True if `slot` has a new job with the same type of handler, which the caller must run.
        """
        job = slot.job
        now_seconds = monotonic()
        has_next_job = self._slots.take_next_job(slot, now_seconds)
        if not has_next_job:
            other_slots = self._slots.release(slot, now_seconds)
            if other_slots and other_slots[0].job.topic.handler.is_async == job.topic.handler.is_async:
                slot.take_over(other_slots.pop(0))
                has_next_job = True
            self._dispatch(other_slots)
        self._on_result(job, job.get_unstarted_result() if result is None else result)
        return has_next_job

    def _skip_job(self, slot: Slot) -> None:
        if self.finish_job(slot, None):
            self._dispatch([slot])

    def _dispatch(self, slots: list[Slot]) -> None:
        async_slots = []
        for slot in slots:
            if slot.job.topic.handler.is_async:
                async_slots.append(slot)
            elif self._is_closed or not self.threads.start(slot, self._slots.slot_count):
                self._supervisor.call_soon_threadsafe(self._skip_job, slot)  # deferred, to avoid a recursion
        if async_slots:
            self.tasks.start(async_slots)

    def _add_blocked_count(self, change: int) -> None:
        self._dispatch(self._slots.add_blocked_count(change, monotonic()))
        self._supervisor.call_soon_threadsafe(self._on_slot_added)
