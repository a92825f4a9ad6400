"""What a store reads and writes: rows, and the transitions that end their leases."""

from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct

from tickwheel.durable._models import State


class Row(Struct, gc=False):
    """One stored timer. `attempt_metadata` and `body` are opaque to a store; `_serialization` defines them."""

    key: str
    due_us: int
    due_offset_us: int  # due_us minus the time of the occurrence: jitter, or a retry's backoff
    generation_id: int  # differs each time that the key is scheduled
    schedule_hash: int  # equal for repeats with the same occurrences; 0 for a one-shot
    attempt: int  # attempts started, including one in flight
    attempt_metadata: bytes
    body: bytes
    state: State = "pending"


class UpsertRequest(Row):
    is_relative: bool = False  # due_us is a delay from the store's current time
    if_absent: bool = False  # leave an existing row unchanged
    wall_clock_recurrence: Any = None  # if set, the backend computes due_us from it before it calls the store


class RowAction(IntEnum):
    """What happens to a running row when its lease ends. `end_leases.lua` has the same values."""

    NONE = 0  # The lease is expected to be superseded. If it is not, nothing changes and its status is STALE.
    DELETE = 1
    UPDATE = 2  # copy due_us, due_offset_us, attempt and attempt_metadata from `next_row`


class LeaseTransition(NamedTuple):
    """The change applied when a lease ends. If `dead_letter` is set, it replaces the key's dead letter."""

    key: str
    lease_token: int
    action: RowAction
    next_row: Row | None = None
    dead_letter: Row | None = None
    keep_superseded: bool = False  # do not end the lease if it is superseded


class LeaseStatus(IntEnum):
    """The outcome of a `LeaseTransition`. `end_leases.lua` has the same values."""

    STALE = 0  # the token no longer held the lease
    ENDED = 1
    KEPT = 2  # because of `keep_superseded`
