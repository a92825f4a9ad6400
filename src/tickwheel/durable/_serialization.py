"""The stored format of `Row.body` and `Row.attempt_metadata`, and the ids and hashes that are stored with them.

    Field             Format                                                        Written when
    body              JSON array `[payload, schedule, retry]`, without the nulls    the timer is scheduled
                      that would trail the payload
    attempt_metadata  empty, or a JSON object with `error`, `failed` and `missed`   a lease ends
                      for the current occurrence

Existing stores depend on the following, which must not change:

- The order of the fields of `Body`.
- The field names and defaults of `AttemptMetadata`, `Schedule` and `RetryFields`. A field that has its default value is
  not stored, so a new default would alter existing timers.
- The input and algorithm of `compute_schedule_hash`.
"""

import itertools
import secrets
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from msgspec import Struct, ValidationError, json

from tickwheel._fork import ForkStage, register_fork_handlers
from tickwheel._time.instants import EPOCH
from tickwheel._time.recurrence import Recurrence, create_cron_recurrence, create_interval_recurrence
from tickwheel._time.retry import Retry
from tickwheel._time.units import NS_PER_MICROSECOND
from tickwheel.durable._models import Delivery, Record, RetryFields, Schedule
from tickwheel.durable._rows import Row
from tickwheel.durable._validation import to_builtin_scalar, to_duration_us

DECODE_ERRORS = (ValueError, RecursionError)
DEFAULT_RETRY = RetryFields()
_PUBLISHED_DELIVERY_FIELDS = ("id", "topic", "key", "payload", "due", "attempt", "missed")


class UnsupportedRecordError(ValueError):
    """A record is intact, but has a schedule or a retry policy that this version or this tzdata does not know."""


class Body(Struct, array_like=True, gc=False):
    payload: Any
    schedule: Schedule | None = None
    retry: RetryFields | None = None


class AttemptMetadata(Struct, omit_defaults=True, frozen=True):
    error: str | None = None
    failed: int = 0  # the last attempt that reported a failure; the leases of any later attempts expired
    missed: int = 0  # the number of occurrences missed before this one


EMPTY_ATTEMPT_METADATA = AttemptMetadata()

encode_json = json.Encoder(enc_hook=to_builtin_scalar).encode
_decode_body = json.Decoder(Body).decode
_decode_attempt_metadata = json.Decoder(AttemptMetadata).decode
_from_timestamp = datetime.fromtimestamp


def encode_attempt_metadata(metadata: AttemptMetadata) -> bytes:
    return b"" if metadata == EMPTY_ATTEMPT_METADATA else encode_json(metadata)


def decode_body(body: bytes) -> Body:
    try:
        return _decode_body(body)
    except ValidationError as error:
        fields = json.decode(body)
        if isinstance(fields, list) and len(fields) > 1 and isinstance(fields[1], dict | None):
            raise UnsupportedRecordError(error) from None
        raise


def decode_row_fields(row: Row) -> tuple[Body, AttemptMetadata]:
    """Decode a row without evaluating its schedule and retry policy. Raises one of DECODE_ERRORS if it is corrupt."""
    if not (is_valid_timestamp(row.due_us) and is_valid_timestamp(row.due_us - row.due_offset_us)):
        raise ValueError(f"due time is out of range (due_us={row.due_us}, due_offset_us={row.due_offset_us})")
    body = decode_body(row.body)
    if not row.schedule_hash:
        body.schedule = None  # a repeat's dead letter is replayed as a one-shot
    return body, _decode_attempt_metadata(row.attempt_metadata) if row.attempt_metadata else EMPTY_ATTEMPT_METADATA


def decode_row(row: Row) -> tuple[Body, AttemptMetadata]:
    """Like `decode_row_fields`, but also raises if this process cannot evaluate the schedule or the retry policy."""
    body, metadata = decode_row_fields(row)
    try:  # These conversions are cached, so the caller can repeat them cheaply.
        if body.schedule is not None:
            to_recurrence(body.schedule)
        if body.retry is not None:
            to_retry(body.retry)
    except ValueError as error:
        raise UnsupportedRecordError(error) from None
    return body, metadata


def is_valid_timestamp(unix_us: int) -> bool:
    return -(2**53) < unix_us < 2**53


def format_decode_error(error: BaseException) -> str:
    return f"the stored record cannot be read: {error}"


def to_record(topic: str, row: Row) -> Record:
    """A corrupt row gives a record with no payload, whose `error` describes the corruption."""
    try:
        body, metadata = decode_row_fields(row)
    except DECODE_ERRORS as error:
        body = Body(None)
        metadata = AttemptMetadata(format_decode_error(error))
    due = to_datetime(row.due_us)
    return Record(topic, row.key, body.payload, due, body.schedule, row.state, row.attempt, metadata.error)


def encode_delivery(delivery: Delivery) -> bytes:
    """The JSON that is sent to a webhook or a pipe. It omits the receipt."""
    return encode_json({name: getattr(delivery, name) for name in _PUBLISHED_DELIVERY_FIELDS})


def to_datetime(unix_us: int) -> datetime:
    """An invalid timestamp gives the Unix epoch."""
    if 0 <= unix_us < 4_000_000_000_000_000:  # until 2096 a float rounds to the exact microsecond, and is twice as fast
        return _from_timestamp(unix_us / 1e6, UTC)
    return EPOCH + timedelta.resolution * (unix_us if is_valid_timestamp(unix_us) else 0)


@lru_cache(maxsize=4096)
def to_recurrence(schedule: Schedule) -> Recurrence:
    if schedule.cron is not None:
        recurrence = create_cron_recurrence(schedule.cron, schedule.tz, schedule.jitter, schedule.on_missed)
    else:
        interval_seconds = schedule.every or 0
        recurrence = create_interval_recurrence(
            interval_seconds, None, schedule.align, schedule.fixed_delay, schedule.jitter, schedule.on_missed
        )
        # Rows hold microseconds, so the interval must be a whole number of them.
        recurrence = recurrence._replace(interval_ns=max(round(interval_seconds * 1e6), 1) * NS_PER_MICROSECOND)
    # Called only for their range checks.
    to_duration_us(recurrence.interval_ns, "every", schedule.every)
    to_duration_us(recurrence.interval_ns + recurrence.jitter_ns, "jitter", schedule.jitter)
    return recurrence


@lru_cache(maxsize=4096)
def compute_schedule_hash(schedule: Schedule) -> int:
    """A nonzero hash that is equal for schedules with the same occurrences."""
    # Do not change this list or the digest: every stored repeat would be reset when it is next declared.
    hash_input = encode_json(
        [to_recurrence(schedule).interval_ns, schedule.cron, schedule.tz, schedule.align, schedule.fixed_delay]
    )
    return int.from_bytes(blake2b(hash_input, digest_size=7).digest()) | 1


@lru_cache(maxsize=4096)
def to_retry(fields: RetryFields | None) -> Retry:
    fields = fields or DEFAULT_RETRY
    return Retry(fields.max_attempts, fields.delay, fields.factor, fields.max_delay, fields.jitter)


class IdGenerator:
    """Consecutive integers of exactly `bit_count` bits. The start is random, so processes are unlikely to collide."""

    def __init__(self, bit_count: int) -> None:
        self._bit_count = bit_count
        self.reseed()

    def reseed(self) -> None:
        first_id = (1 << self._bit_count - 1) + secrets.randbits(self._bit_count - 2)
        self.next_id = itertools.count(first_id).__next__


generation_ids = IdGenerator(63)
lease_tokens = IdGenerator(47)  # `_receipt` depends on this width


def _reseed_id_generators() -> None:
    generation_ids.reseed()
    lease_tokens.reseed()


register_fork_handlers(ForkStage.ID_GENERATORS, after_in_child=_reseed_id_generators)
