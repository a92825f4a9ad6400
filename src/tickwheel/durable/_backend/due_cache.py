"""Caches when each watched topic is next due, and wakes the waiters of a topic whose due time moves earlier."""

import math
import threading
import time
from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush

from tickwheel._time.units import NEVER, NS_PER_SECOND
from tickwheel.durable._concurrency import CrossThreadFuture, resolve_futures
from tickwheel.durable._errors import CLIENT_CLOSED_MESSAGE
from tickwheel.durable._stores.protocol import DueTimes

IDLE_TOPIC_TTL_SECONDS = 10.0
MAX_IDLE_GROUPS = 8


class Waiter:
    """Of the waiters that `will_claim` the same topics, only the first is woken, so that one timer causes one claim."""

    def __init__(self, topics: frozenset[str], wait_seconds: float, will_claim: bool) -> None:
        self.topics = topics
        self.deadline_ns = time.monotonic_ns() + math.ceil(wait_seconds * NS_PER_SECOND)
        self.will_claim = will_claim
        self.wakeup: CrossThreadFuture[None] | None = None  # set while it sleeps
        self.wake_at_ns = 0  # when it wakes by itself


class _TopicState:
    def __init__(self) -> None:
        self.due_times: DueTimes = {}
        self.next_due_ns = NEVER  # the earliest of due_times
        self.is_loaded = False
        self.version = 0  # incremented by each update
        self.groups: set[_TopicGroup] = set()
        self.last_used_seconds = time.monotonic()


class _TopicGroup:
    """The waiters for one set of topics. It outlives them, so that waiting again does no work for each topic."""

    def __init__(self, states: dict[str, _TopicState]) -> None:
        self.states = states
        self.is_loaded = False
        self.observers: dict[Waiter, None] = {}
        self.claimers: dict[Waiter, None] = {}  # in order of arrival
        self.last_used_seconds = time.monotonic()
        self._rebuild_heap()

    def _rebuild_heap(self) -> None:
        # An entry is obsolete if its time is no longer the topic's next_due_ns.
        heap = [(state.next_due_ns, topic) for topic, state in self.states.items() if state.next_due_ns != NEVER]
        heapify(heap)
        self._heap = heap

    def record_due_time(self, topic: str, next_due_ns: int) -> None:
        heappush(self._heap, (next_due_ns, topic))
        if len(self._heap) > 2 * len(self.states) + 16:
            self._rebuild_heap()
        self.wake_waiters(next_due_ns)

    def get_next_due_ns(self) -> int:
        heap = self._heap
        while heap and self.states[heap[0][1]].next_due_ns != heap[0][0]:
            heappop(heap)
        return heap[0][0] if heap else NEVER

    def get_due_topics(self, now_ns: int) -> list[str]:
        """Most overdue first. This visits only the heap's entries that are due, and their children."""
        heap = self._heap
        due_entries = set()
        indexes = [0]
        for index in indexes:
            if index < len(heap) and heap[index][0] <= now_ns:
                due_entries.add(heap[index])
                indexes += (2 * index + 1, 2 * index + 2)
        return [topic for due_ns, topic in sorted(due_entries) if self.states[topic].next_due_ns == due_ns]

    def wake_waiters(self, due_ns: int) -> None:
        if self.observers:
            _wake_late_sleepers(self.observers, due_ns)
        if self.claimers:
            _wake_late_sleepers([next(iter(self.claimers))], due_ns)


class DueCache:
    """Thread-safe. A cached time may be too early, which costs an empty claim. It is late only until a notification."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: dict[str, _TopicState] = {}
        self._groups: dict[frozenset[str], _TopicGroup] = {}
        self._idle_groups: dict[frozenset[str], None] = {}  # those without waiters, least recently used first
        self._is_closed = False

    def add_waiter(self, waiter: Waiter) -> None:
        with self._lock:
            self._idle_groups.pop(waiter.topics, None)
            group = self._groups.get(waiter.topics) or self._create_group(waiter.topics)
            (group.claimers if waiter.will_claim else group.observers)[waiter] = None

    def remove_waiter(self, waiter: Waiter) -> None:
        """Safe to repeat after an interruption."""
        with self._lock:
            if group := self._groups.get(waiter.topics):
                (group.claimers if waiter.will_claim else group.observers).pop(waiter, None)
                group.last_used_seconds = time.monotonic()
                if group.claimers:
                    group.wake_waiters(group.get_next_due_ns())
                elif not group.observers:
                    self._idle_groups[waiter.topics] = None
                    if len(self._idle_groups) > MAX_IDLE_GROUPS:
                        self._delete_group(next(iter(self._idle_groups)))

    def get_unloaded_topics(self, waiter: Waiter) -> list[str]:
        with self._lock:
            group = self._groups[waiter.topics]
            if group.is_loaded:
                return []
            unloaded_topics = [topic for topic, state in group.states.items() if not state.is_loaded]
            group.is_loaded = not unloaded_topics
            return unloaded_topics

    def get_due_topics(self, waiter: Waiter, wakeup: CrossThreadFuture[None]) -> list[str]:
        """Return the due topics, most overdue first. If there is none, set `waiter.wake_at_ns` and arm `wakeup`."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError(CLIENT_CLOSED_MESSAGE)
            group = self._groups[waiter.topics]
            is_eligible = not waiter.will_claim or next(iter(group.claimers)) is waiter
            next_due_ns = group.get_next_due_ns() if is_eligible else NEVER
            now_ns = time.monotonic_ns()
            if next_due_ns <= now_ns:
                return group.get_due_topics(now_ns)
            waiter.wake_at_ns = min(next_due_ns, waiter.deadline_ns)
            waiter.wakeup = wakeup
            return []

    def get_due_times(self, topics: Iterable[str]) -> dict[str, DueTimes]:
        with self._lock:
            return {topic: dict(self._topics[topic].due_times) for topic in topics if topic in self._topics}

    def get_versions(self, topics: Iterable[str]) -> dict[str, int]:
        """Call this before querying the store, and pass the result to `set_due_times`."""
        with self._lock:
            return {topic: self._topics[topic].version for topic in topics if topic in self._topics}

    def set_due_times(self, versions: Mapping[str, int], due_times_by_topic: Mapping[str, DueTimes]) -> None:
        """If a topic was updated during the query, the result may be outdated, so it can only lower the times."""
        with self._lock:
            for topic, version in versions.items():
                if state := self._topics.get(topic):
                    if state.version == version:
                        state.due_times = {}
                    state.is_loaded = True
                    _lower_due_times(topic, state, due_times_by_topic[topic])

    def record_notification(self, topic: str, shard: int, next_due_ns: int) -> None:
        with self._lock:
            if state := self._topics.get(topic):
                _lower_due_times(topic, state, {shard: next_due_ns})

    def evict_idle_topics(self) -> list[str]:
        """Return the topics that remain."""
        cutoff_seconds = time.monotonic() - IDLE_TOPIC_TTL_SECONDS
        with self._lock:
            for topics in list(self._idle_groups):
                if self._groups[topics].last_used_seconds < cutoff_seconds:
                    self._delete_group(topics)
            self._topics = {
                topic: state
                for topic, state in self._topics.items()
                if state.groups or state.last_used_seconds > cutoff_seconds
            }
            return list(self._topics)

    def invalidate(self) -> None:
        """Make each waiter query the store itself."""
        with self._lock:
            for state in self._topics.values():
                state.is_loaded = False
            for group in self._groups.values():
                group.is_loaded = False
                group.wake_waiters(0)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for group in self._groups.values():
                _wake_late_sleepers([*group.observers, *group.claimers], 0)

    def _create_group(self, topics: frozenset[str]) -> _TopicGroup:
        states = {topic: self._topics.get(topic) or self._topics.setdefault(topic, _TopicState()) for topic in topics}
        group = _TopicGroup(states)
        for state in states.values():
            state.groups.add(group)
        self._groups[topics] = group
        return group

    def _delete_group(self, topics: frozenset[str]) -> None:
        del self._idle_groups[topics]
        group = self._groups.pop(topics)
        for state in group.states.values():
            state.groups.discard(group)
            state.last_used_seconds = max(state.last_used_seconds, group.last_used_seconds)


def _lower_due_times(topic: str, state: _TopicState, due_times: DueTimes) -> None:
    state.version += 1
    for shard, due_ns in due_times.items():
        state.due_times[shard] = min(state.due_times.get(shard, NEVER), due_ns)
    state.next_due_ns = min(state.due_times.values(), default=NEVER)
    if state.next_due_ns != NEVER:
        for group in state.groups:
            group.record_due_time(topic, state.next_due_ns)


def _wake_late_sleepers(waiters: Iterable[Waiter], due_ns: int) -> None:
    """Wake the waiters that would otherwise sleep past `due_ns`."""
    wakeups = {waiter: waiter.wakeup for waiter in waiters if waiter.wakeup and due_ns < waiter.wake_at_ns}
    resolve_futures(wakeups.values())
    for waiter in wakeups:  # last, so that a KeyboardInterrupt cannot leave a waiter both disarmed and asleep
        waiter.wakeup = None
