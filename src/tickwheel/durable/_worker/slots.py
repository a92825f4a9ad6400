"""Decides which queued job runs next. A *slot* is one unit of the worker's `concurrency`.

A free slot goes to the topic with the fewest running handlers, among those that have a queued job and are below their
own `concurrency`. The cost of that choice does not depend on the number of topics.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Protocol

from tickwheel.durable._worker.jobs import Job, JobResult, Topic

TIME_SLICE_SECONDS = 0.002  # how long a slot may stay with its topic while another has equally few running handlers


class Slot:
    """The right to run `job`. One thread or task holds it, until `SlotAllocator.release`."""

    def __init__(self, job: Job, slice_deadline_seconds: float) -> None:
        self.job = job
        self.slice_deadline_seconds = slice_deadline_seconds

    def take_over(self, other: "Slot") -> None:
        """Reuse this released slot in place of `other`."""
        self.job = other.job
        self.slice_deadline_seconds = other.slice_deadline_seconds


class JobSource(Protocol):
    """The methods of `HandlerPool` that its threads and tasks call."""

    def can_start(self, job: Job) -> bool: ...

    def finish_job(self, slot: Slot, result: JobResult | None) -> bool: ...


class SlotAllocator:
    """Thread-safe. Each method that returns slots transfers them to the caller, which must run their jobs."""

    def __init__(self, concurrency: int) -> None:
        self.slot_count = concurrency
        self.used_slot_count = 0
        self._concurrency = concurrency
        self._blocked_count = 0
        self._lock = threading.Lock()
        # The topics that can use a slot, by running_count and then in FIFO order. One may have an empty queue.
        self._ready_topics: dict[int, OrderedDict[Topic, None]] = {}
        self._min_running_count = 0  # the lowest key of _ready_topics

    def enqueue(self, jobs_by_topic: dict[Topic, list[Job]], now_seconds: float) -> list[Slot]:
        with self._lock:
            for topic, jobs in jobs_by_topic.items():
                topic.queue.extend(jobs)
                self._mark_ready(topic)
            return self._fill_slots(now_seconds)

    def take_next_job(self, slot: Slot, now_seconds: float) -> bool:
        """Give `slot` the next job of its topic, if that is fair. Otherwise, the caller must call `release`.

        This changes no count, so it needs no lock, for which the threads that drain a backlog would form a convoy.
        """
        topic = slot.job.topic
        if topic.running_count - 1 > self._min_running_count or now_seconds > slot.slice_deadline_seconds:
            return False
        try:
            slot.job = topic.queue.popleft()
        except IndexError:
            return False
        return True

    def release(self, slot: Slot, now_seconds: float) -> list[Slot]:
        with self._lock:
            self.used_slot_count -= 1
            self._add_running_count(slot.job.topic, -1)
            return self._fill_slots(now_seconds)

    def add_blocked_count(self, change: int, now_seconds: float) -> list[Slot]:
        """Add a slot for each handler that is blocked past its timeout, up to `concurrency` extra slots."""
        with self._lock:
            self._blocked_count += change
            self.slot_count = self._concurrency + min(self._blocked_count, self._concurrency)
            return self._fill_slots(now_seconds)

    def remove_jobs(self, topics: Iterable[Topic], should_remove: Callable[[Job], bool]) -> list[Job]:
        """Remove and return the queued jobs that satisfy `should_remove`."""
        removed_jobs: list[Job] = []
        with self._lock:
            for topic in topics:
                retained_jobs: list[Job] = []
                while (job := _pop_job(topic)) is not None:
                    (removed_jobs if should_remove(job) else retained_jobs).append(job)
                topic.queue.extend(retained_jobs)
        return removed_jobs

    def _fill_slots(self, now_seconds: float) -> list[Slot]:
        slots = []
        while self._ready_topics:
            self._min_running_count = min(self._ready_topics)
            if self.used_slot_count >= self.slot_count:
                break
            topic = next(iter(self._ready_topics[self._min_running_count]))
            job = _pop_job(topic)
            if job is None:
                self._unmark_ready(topic)
            else:
                self.used_slot_count += 1
                self._add_running_count(topic, 1)
                slots.append(Slot(job, now_seconds + TIME_SLICE_SECONDS))
        else:
            self._min_running_count = self.slot_count
        return slots

    def _add_running_count(self, topic: Topic, change: int) -> None:
        self._unmark_ready(topic)
        topic.running_count += change
        self._mark_ready(topic)

    def _mark_ready(self, topic: Topic) -> None:
        if topic.queue and topic.running_count < topic.handler.concurrency:
            if topic.running_count not in self._ready_topics:
                self._ready_topics[topic.running_count] = OrderedDict()
            self._ready_topics[topic.running_count][topic] = None

    def _unmark_ready(self, topic: Topic) -> None:
        if (topics := self._ready_topics.get(topic.running_count)) is not None:
            topics.pop(topic, None)
            if not topics:
                del self._ready_topics[topic.running_count]


def _pop_job(topic: Topic) -> Job | None:
    """`take_next_job` can empty the queue at any time, so a check of its length would be a race."""
    try:
        return topic.queue.popleft()
    except IndexError:
        return None
