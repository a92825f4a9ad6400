"""Tracks whether the worker's store is available."""

import asyncio
import math
from time import monotonic
from typing import Literal, TypeAlias

from tickwheel._logging import logger
from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._errors import StoreError, StoreUnavailable

Operation: TypeAlias = Literal["ping", "claim", "write", "renew"]

PING_INTERVAL_SECONDS = 1.0
MAX_HEALTHY_PING_SECONDS = 2.0
RETRY_INTERVAL_SECONDS = 0.25
WARNING_INTERVAL_SECONDS = 30.0


class StoreHealth:
    """Thread-safe. No retry waits for a successful ping, because a full store fails it and must still be drained."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._failing_operations: set[Operation] = set()
        self._ping_started_at_seconds = math.inf  # inf while no ping is in flight
        self._next_warning_at_seconds = 0.0

    @property
    def is_healthy(self) -> bool:
        return not self._failing_operations and monotonic() - self._ping_started_at_seconds < MAX_HEALTHY_PING_SECONDS

    async def check_at_startup(self) -> None:
        """Raises `StoreRefused`. An unavailable store is unhealthy until `run` has pinged it successfully."""
        try:
            await asyncio.wait_for(self._backend.ping(), MAX_HEALTHY_PING_SECONDS)
        except StoreUnavailable as error:
            self.record_failure("ping", error)
        except TimeoutError:
            self.record_failure("ping", StoreUnavailable(f"no reply to a ping within {MAX_HEALTHY_PING_SECONDS:g} s"))

    async def run(self) -> None:
        """Ping the store periodically. A store call retries for several seconds before it raises on an outage."""
        while True:
            await asyncio.sleep(PING_INTERVAL_SECONDS)
            self._ping_started_at_seconds = monotonic()
            try:
                await self._backend.ping()
            except StoreError as error:
                self.record_failure("ping", error)
            else:
                self.record_success("ping")
            self._ping_started_at_seconds = math.inf

    def record_success(self, operation: Operation) -> None:
        self._failing_operations.discard(operation)

    def record_failure(self, operation: Operation, error: StoreError) -> None:
        self._failing_operations.add(operation)
        self.log_failure(error)

    def log_failure(self, error: StoreError) -> None:
        if monotonic() >= self._next_warning_at_seconds:
            self._next_warning_at_seconds = monotonic() + WARNING_INTERVAL_SECONDS
            logger.warning("the worker is waiting for its store to become available: %s", error)
