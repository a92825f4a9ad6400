"""Decides how many timers to claim from each due topic. It does no I/O.

A topic may hold its fair share of the slots, plus a prefetch that follows its own completion rate. The total is limited
to the free slots, plus a prefetch that follows the completion rate of the whole worker.
"""

import math
from collections.abc import Collection
from operator import attrgetter
from time import monotonic

from tickwheel.durable._worker.jobs import Job, Topic
from tickwheel.durable._worker.prefetch import MAX_COMPLETION_WEIGHT, PrefetchEstimate, PrefetchWindow
from tickwheel.durable._worker.slots import SlotAllocator

# With many topics, each has too few completions to estimate its prefetch. An idle one may claim up to this many.
IDLE_TOPIC_LIMIT = MAX_COMPLETION_WEIGHT
TOPIC_SIZE_MARGIN = 1.5  # so that the total limit rarely splits a topic's due timers between claims


class ClaimPlanner:
    def __init__(self, slots: SlotAllocator) -> None:
        self.window = PrefetchWindow()
        self.active_count = 0  # jobs that are queued or running
        self.progressed_at_seconds = monotonic()  # when a handler last finished, or the worker was last idle
        self._slots = slots
        self._expected_topic_size: float = IDLE_TOPIC_LIMIT  # due timers for each topic
        self._prefetch = PrefetchEstimate()

    @property
    def queued_count(self) -> int:
        """Also counts the jobs that have finished since the last `record_results`."""
        return max(self.active_count - self._slots.used_slot_count, 0)

    def record_claim(self, jobs_by_topic: dict[Topic, list[Job]], duration_seconds: float) -> None:
        self.window.record_round_trip(duration_seconds)
        if not self.active_count:
            self.progressed_at_seconds = monotonic()
        for topic, jobs in jobs_by_topic.items():
            self.add_active_count(topic, len(jobs))

    def record_topic_size(self, mean_count: float | None) -> None:
        """`mean_count` is a claim's deliveries for each topic, or None if its total limit made that a lower bound."""
        size = IDLE_TOPIC_LIMIT if mean_count is None else TOPIC_SIZE_MARGIN * mean_count
        self._expected_topic_size = min(max(size, 1), IDLE_TOPIC_LIMIT)

    def add_active_count(self, topic: Topic, change: int) -> None:
        topic.active_count += change
        self.active_count += change

    def record_results(self, topic: Topic, jobs: list[Job], has_run: bool) -> None:
        self.add_active_count(topic, -len(jobs))
        if has_run:
            self.progressed_at_seconds = now_seconds = monotonic()
            topic.completion_weight = self.window.compute_weight(now_seconds - jobs[len(jobs) // 2].queued_at_seconds)
            weight = len(jobs) * topic.completion_weight
            topic.prefetch.add(weight, now_seconds, self.window)
            self._prefetch.add(weight, now_seconds, self.window)

    def plan_claim(self, due_topics: Collection[Topic], unwritten_count: int) -> tuple[dict[Topic, int], int]:
        """Return the limit of each topic and the total limit. There are no topics if no claim should be made now."""
        now_seconds = monotonic()
        free_slot_count = max(self._slots.slot_count - self._slots.used_slot_count, 0)
        prefetch_limit = self._prefetch.get_limit(now_seconds, self.window)
        capacity = free_slot_count + max(prefetch_limit - self.queued_count, 0)
        if not due_topics or (not free_slot_count and capacity <= prefetch_limit // 2):
            return {}, 0  # a small prefetch would not amortize its round trip

        limit = min(capacity, self.window.max_claim_size)
        # Each topic in a claim costs the store as much as many timers do, so take whole topics if there are enough.
        max_topic_count = max(math.ceil(limit / self._expected_topic_size), min(limit, self._slots.slot_count))
        limits = self._get_topic_limits(due_topics, max_topic_count, now_seconds)
        if any(topic.has_final_attempts for topic in limits):
            # A final attempt must start at once. A crash would also dead-letter one whose result is not yet written.
            limit = min(limit, max(free_slot_count - unwritten_count, 0))
        if len(limits) > limit:
            limits = {topic: limits[topic] for topic in sorted(limits, key=attrgetter("active_count"))[:limit]}
        return limits, limit

    def _get_topic_limits(
        self, due_topics: Collection[Topic], max_idle_count: int, now_seconds: float
    ) -> dict[Topic, int]:
        """Stops after `max_idle_count` idle topics, so the cost does not depend on the size of `due_topics`."""
        fair_share = _compute_fair_share(due_topics, self._slots.slot_count)
        default_idle_limit = IDLE_TOPIC_LIMIT if len(due_topics) > self._slots.slot_count else 0
        limits = {}
        idle_count = 0
        for topic in due_topics:
            share = min(fair_share, topic.handler.concurrency)
            prefetch_limit = 0
            if not topic.has_final_attempts:
                prefetch_limit = topic.prefetch.get_limit(now_seconds, self.window)
                if not topic.active_count:
                    idle_limit = default_idle_limit if topic.completion_weight is None else int(topic.completion_weight)
                    prefetch_limit = max(prefetch_limit, min(idle_limit, topic.handler.concurrency) - share)
            topic_limit = share + prefetch_limit - topic.active_count
            if topic_limit > prefetch_limit // 2:
                limits[topic] = min(topic_limit, self.window.max_claim_size)
                idle_count += not topic.active_count
                if idle_count == max_idle_count:
                    break
        return limits


def _compute_fair_share(topics: Collection[Topic], slot_count: int) -> int:
    """The max-min fair number of slots for each topic, rounded up. Slots that a topic cannot use go to the others."""
    topic_count = len(topics)
    if topic_count >= slot_count:
        return 1
    for concurrency in sorted([topic.handler.concurrency for topic in topics])[:-1]:
        if concurrency * topic_count >= slot_count:
            break
        slot_count -= concurrency
        topic_count -= 1
    return -(-slot_count // topic_count)
