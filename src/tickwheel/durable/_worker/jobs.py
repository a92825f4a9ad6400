"""The state that a running worker keeps for each topic and for each claimed delivery."""

from collections import deque
from typing import Literal, TypeAlias

from msgspec import Struct

from tickwheel.durable._models import Delivery, Failure
from tickwheel.durable._worker.handler import Handler
from tickwheel.durable._worker.prefetch import PrefetchEstimate

# "unstarted": release the delivery unless it is superseded. "abandoned": release it even if it is.
JobResult: TypeAlias = Literal["done", "unstarted", "abandoned"] | Failure


class Topic:
    def __init__(self, name: str, handler: Handler) -> None:
        self.name = name
        self.handler = handler
        # Owned by `SlotAllocator`.
        self.queue: deque[Job] = deque()
        self.running_count = 0
        # Accessed only on the runtime's event loop.
        self.active_count = 0  # jobs that are queued or running
        self.prefetch = PrefetchEstimate()
        self.completion_weight: float | None = None  # that of its latest completion
        self.has_final_attempts = False  # the last claim included a delivery with attempt >= max_attempts


class Job(Struct, gc=False):
    """A delivery, from its claim until the store has recorded its result."""

    delivery: Delivery
    topic: Topic
    queued_at_seconds: float
    lease_deadline_seconds: float  # the lease is known to be held until this monotonic time
    must_start: bool = False  # it is superseded, so `cancel` has reported that it was too late to prevent the run

    def get_unstarted_result(self) -> JobResult:
        return "abandoned" if self.must_start else "unstarted"
