"""Detects that due timers have waited for a full lease while no handler finished."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from time import monotonic
from traceback import StackSummary, format_list

from tickwheel._logging import logger
from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._errors import StoreError
from tickwheel.durable._models import Delivery
from tickwheel.durable._worker.claim_planner import ClaimPlanner
from tickwheel.durable._worker.handler_pool import HandlerPool

CHECKS_PER_LEASE = 4
MAX_LOGGED_STACKS = 10


class StallDetector:
    def __init__(
        self,
        backend: Backend,
        topics: Collection[str],
        planner: ClaimPlanner,
        pool: HandlerPool,
        has_due_topics: Callable[[], bool],
        lease_seconds: float,
    ) -> None:
        self._backend = backend
        self._topics = topics
        self._planner = planner
        self._pool = pool
        self._has_due_topics = has_due_topics
        self._lease_seconds = lease_seconds
        self._stalled_since_seconds: float | None = None  # `progressed_at_seconds` when the stall was detected

    @property
    def is_stalled(self) -> bool:
        return self._stalled_since_seconds == self._planner.progressed_at_seconds

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / CHECKS_PER_LEASE)
            progressed_at_seconds = self._planner.progressed_at_seconds
            with suppress(StoreError):  # `StoreHealth` reports an outage
                if monotonic() - progressed_at_seconds < self._lease_seconds or not await self._has_waiting_timers():
                    self._stalled_since_seconds = None
                elif self._stalled_since_seconds != progressed_at_seconds:
                    self._log_stacks()
                    self._stalled_since_seconds = progressed_at_seconds

    async def _has_waiting_timers(self) -> bool:
        """Asks the store, because other workers may have claimed the timers that made a topic due."""
        if self._planner.queued_count:  # only superseded jobs stay queued for this long
            return True
        if not self._planner.active_count or not self._has_due_topics():
            return False
        return any(
            topic in self._topics and not stats.paused and stats.overdue >= self._lease_seconds
            for topic, stats in (await self._backend.stats()).items()
        )

    def _log_stacks(self) -> None:
        deliveries_by_stack: dict[str, list[Delivery]] = {}
        for delivery, stack in (*self._pool.threads.get_stacks(), *self._pool.tasks.get_stacks()):
            deliveries_by_stack.setdefault(_format_handler_stack(stack), []).append(delivery)
        descriptions = [
            f"{len(deliveries)} running, such as timer {deliveries[0].key!r} in topic {deliveries[0].topic!r}:\n{stack}"
            for stack, deliveries in deliveries_by_stack.items()
        ]
        logger.warning(
            "the worker is unhealthy: due timers have waited for lease=%g s, and no handler has finished\n%s",
            self._lease_seconds,
            "".join(descriptions[:MAX_LOGGED_STACKS]),
        )


def _format_handler_stack(stack: StackSummary) -> str:
    """Omits the frames that lead up to the handler."""
    worker_directory = Path(__file__).parent
    worker_indexes = [index for index, frame in enumerate(stack) if Path(frame.filename).parent == worker_directory]
    return "".join(format_list(stack[max(worker_indexes, default=-1) + 1 :]))
