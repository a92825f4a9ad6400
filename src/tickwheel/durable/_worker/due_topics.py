"""Tracks which of a worker's topics may have a due timer."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping

from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._errors import StoreError
from tickwheel.durable._worker.health import RETRY_INTERVAL_SECONDS, StoreHealth
from tickwheel.durable._worker.jobs import Topic
from tickwheel.durable._worker.supervisor import Supervisor

LONG_POLL_SECONDS = 5.0
# A connection can be lost without an error. After this timeout, a claim determines which of the topics are due.
WAIT_TIMEOUT_SECONDS = LONG_POLL_SECONDS + 2
# Cancelling a wait over HTTP costs a connection. So a topic that is no longer due gets a second wait, instead of
# restarting the one in progress, up to this limit.
MAX_CONCURRENT_WAITS = 4


class DueTopics:
    """Each topic is either in `due`, or covered by one call of `Backend.wait`, or unwatched until the next `watch`."""

    def __init__(
        self,
        backend: Backend,
        supervisor: Supervisor,
        health: StoreHealth,
        topics: Mapping[str, Topic],
        on_change: Callable[[], None],
    ) -> None:
        self.due: OrderedDict[Topic, None] = OrderedDict()  # least recently claimed first
        self._backend = backend
        self._supervisor = supervisor
        self._health = health
        self._topics = topics
        self._on_change = on_change
        self._all_names = frozenset(topics)
        self._unwatched_names = set(topics)
        self._names_by_wait: dict[asyncio.Task[None] | None, set[str]] = {}

    def remove(self, topic: Topic) -> None:
        del self.due[topic]
        self._unwatched_names.add(topic.name)

    def watch(self) -> None:
        """Start to wait for the unwatched topics."""
        if not self._unwatched_names:
            return
        if len(self._names_by_wait) == MAX_CONCURRENT_WAITS:
            while self._names_by_wait:
                task, names = self._names_by_wait.popitem()
                assert task is not None
                task.cancel()
                self._add_unwatched(names)
        names, self._unwatched_names = self._unwatched_names, set()
        self._names_by_wait[self._supervisor.start_task(self._wait_until_due(names))] = names

    async def _wait_until_due(self, names: set[str]) -> None:
        try:
            is_complete = len(names) == len(self._all_names)
            async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
                due_names = await self._backend.wait(
                    self._all_names if is_complete else frozenset(names), LONG_POLL_SECONDS
                )
        except TimeoutError:
            due_names = list(names)
        except StoreError as error:
            self._health.log_failure(error)
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
            due_names = []
        if self._names_by_wait.pop(asyncio.current_task(), None) is None:
            return  # the backend completed the call although `watch` had cancelled it
        for name in due_names:
            names.remove(name)
            self.due[self._topics[name]] = None
        self._add_unwatched(names)
        self._on_change()

    def _add_unwatched(self, names: set[str]) -> None:
        if len(names) > len(self._unwatched_names):  # copy the smaller set
            names, self._unwatched_names = self._unwatched_names, names
        self._unwatched_names |= names
