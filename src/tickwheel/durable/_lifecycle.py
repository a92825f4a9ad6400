"""The timer state machine, shared by every store: what a claim delivers, and what follows each attempt.

These functions call no store. They take a row and the store's time, and return a `Delivery` or a `LeaseTransition`.
A row's *occurrence* is `due_us - due_offset_us`: its scheduled time, before jitter and retry backoff.
"""

import struct
from typing import Literal, TypeAlias
from zlib import crc32

from tickwheel._logging import logger
from tickwheel._time.recurrence import Recurrence
from tickwheel._time.retry import GiveUp, RetryAfter, compute_retry_time_ns
from tickwheel._time.units import NEVER, NS_PER_MICROSECOND
from tickwheel.durable._models import Delivery, Failure
from tickwheel.durable._receipt import ONE_SHOT_FLAG, REPEAT_FLAG
from tickwheel.durable._requests import compute_due_time
from tickwheel.durable._rows import LeaseTransition, Row, RowAction
from tickwheel.durable._serialization import (
    DECODE_ERRORS,
    DEFAULT_RETRY,
    AttemptMetadata,
    Body,
    UnsupportedRecordError,
    decode_body,
    decode_row,
    encode_attempt_metadata,
    format_decode_error,
    is_valid_timestamp,
    to_datetime,
    to_recurrence,
    to_retry,
)
from tickwheel.durable._validation import MAX_HORIZON_NS, truncate_error_text

# "done": the handler succeeded. "unstarted": the delivery was released before its handler started.
AttemptResult: TypeAlias = Literal["done", "unstarted"] | Failure

LEASE_EXPIRED_MESSAGE = "the lease expired: the worker crashed, hung or lost its connection to the store"

MIN_UNSUPPORTED_BACKOFF_US = 1_000_000
MAX_UNSUPPORTED_BACKOFF_US = 60_000_000

_pack_delivery_id = struct.Struct(">qq").pack


def evaluate_claimed_row(
    topic: str, row: Row, now_us: int, lease_token: int, receipt_prefix: str
) -> Delivery | LeaseTransition:
    """The delivery for a row that has just been claimed, or the transition that ends its lease without a run."""
    try:
        if row.attempt == 1 and not (row.schedule_hash or row.due_offset_us) and 0 < row.due_us <= now_us:
            # Fast path: the first attempt of a one-shot.
            return _build_delivery(topic, row, decode_body(row.body), receipt_prefix + ONE_SHOT_FLAG, 0, False)
        body, metadata = decode_row(row)
    except DECODE_ERRORS as error:
        return _evaluate_decode_error(topic, row, lease_token, 0, error, now_us)

    recurrence = None if body.schedule is None else to_recurrence(body.schedule)
    occurrence_ns = (row.due_us - row.due_offset_us) * NS_PER_MICROSECOND
    now_ns = now_us * NS_PER_MICROSECOND
    expired_lease_count = row.attempt - 1 - metadata.failed
    max_attempts = to_retry(body.retry).max_attempts

    if row.attempt > 1:
        if row.attempt > max_attempts or _is_retry_obsolete(recurrence, occurrence_ns, now_ns, expired_lease_count):
            last_error = LEASE_EXPIRED_MESSAGE if expired_lease_count else metadata.error
            dead_letter = _build_dead_letter(row, row.attempt - 1, last_error)
            return _build_transition(row.key, lease_token, _build_next_occurrence(row, body, now_us), dead_letter)
    elif recurrence is not None and not metadata.missed:
        latest_ns, missed_count = recurrence.catch_up(occurrence_ns, now_ns - row.due_offset_us * NS_PER_MICROSECOND)
        if missed_count:
            # Store the latest occurrence and claim the row again, so that every attempt and the acknowledgement
            # agree on which occurrence is running.
            encoded_metadata = encode_attempt_metadata(AttemptMetadata(missed=missed_count))
            latest_row = _build_pending_row(row, row.due_us, latest_ns // NS_PER_MICROSECOND, 0, encoded_metadata)
            if recurrence.should_skip(missed_count):
                return _build_transition(row.key, lease_token, _build_next_occurrence(latest_row, body, now_us))
            return _build_transition(row.key, lease_token, latest_row)

    is_suspect = expired_lease_count > 1 or (expired_lease_count == 1 and row.attempt == max_attempts)
    receipt_header = receipt_prefix + (ONE_SHOT_FLAG if recurrence is None else REPEAT_FLAG)
    return _build_delivery(topic, row, body, receipt_header, metadata.missed, is_suspect)


def evaluate_attempt_result(
    topic: str, row: Row | None, key: str, lease_token: int, result: AttemptResult, now_us: int
) -> LeaseTransition:
    """The transition that ends an attempt. `row` is the key's current row."""
    if row is None or row.state != "running":
        return LeaseTransition(key, lease_token, RowAction.NONE)  # the lease is superseded or stale
    if result == "unstarted":
        return build_release_transition(row, lease_token, row.due_us)
    try:
        body, metadata = decode_row(row)
    except DECODE_ERRORS as error:
        return _evaluate_decode_error(topic, row, lease_token, row.attempt, error, now_us)
    if not isinstance(result, Failure):
        return _build_transition(key, lease_token, _build_next_occurrence(row, body, now_us))

    retry_time_us = _compute_retry_time_us(row, body, result, now_us)
    if retry_time_us is None:
        dead_letter = _build_dead_letter(row, row.attempt, result.error)
        return _build_transition(key, lease_token, _build_next_occurrence(row, body, now_us), dead_letter)
    encoded_metadata = encode_attempt_metadata(
        AttemptMetadata(error=truncate_error_text(result.error), failed=row.attempt, missed=metadata.missed)
    )
    retry_row = _build_pending_row(row, retry_time_us, row.due_us - row.due_offset_us, row.attempt, encoded_metadata)
    return _build_transition(key, lease_token, retry_row)


def build_release_transition(row: Row, lease_token: int, due_us: int) -> LeaseTransition:
    """Make a claimed row pending again at `due_us`, without counting the attempt."""
    pending_row = _build_pending_row(row, due_us, row.due_us - row.due_offset_us, row.attempt - 1, row.attempt_metadata)
    return _build_transition(row.key, lease_token, pending_row)


def _build_transition(
    key: str, lease_token: int, next_row: Row | None, dead_letter: Row | None = None
) -> LeaseTransition:
    action = RowAction.DELETE if next_row is None else RowAction.UPDATE
    return LeaseTransition(key, lease_token, action, next_row, dead_letter)


def _evaluate_decode_error(
    topic: str, row: Row, lease_token: int, attempt_count: int, error: Exception, now_us: int
) -> LeaseTransition:
    """A corrupt row becomes a dead letter. One that another process may be able to run is released with backoff."""
    message = format_decode_error(error)
    if not isinstance(error, UnsupportedRecordError):
        logger.error("timer %r of topic %s became a dead letter: %s", row.key, topic, message)
        return _build_transition(row.key, lease_token, None, _build_dead_letter(row, attempt_count, message))
    logger.error("timer %r of topic %s needs a worker with newer tickwheel or tzdata: %s", row.key, topic, message)
    # The offset includes each earlier backoff, so the backoff doubles.
    backoff_us = min(max(row.due_offset_us, MIN_UNSUPPORTED_BACKOFF_US), MAX_UNSUPPORTED_BACKOFF_US)
    return build_release_transition(row, lease_token, now_us + backoff_us)


def _is_retry_obsolete(
    recurrence: Recurrence | None, occurrence_ns: int, now_ns: int, expired_lease_count: int
) -> bool:
    """Whether a repeat abandons an occurrence because the next one is due."""
    if recurrence is None:
        return False
    if expired_lease_count and recurrence.on_missed == "all":
        return False  # on_missed="all" runs every occurrence, including one whose worker crashed
    return recurrence.get_next_occurrence_ns(occurrence_ns, now_ns) <= now_ns


def _compute_retry_time_us(row: Row, body: Body, failure: Failure, now_us: int) -> int | None:
    """None if no retry is allowed, or if it would not precede the next occurrence."""
    retry_override: GiveUp | RetryAfter | None = None
    if failure.give_up:
        retry_override = GiveUp()
    elif failure.retry_after is not None:
        retry_override = RetryAfter(failure.retry_after)
    now_ns = now_us * NS_PER_MICROSECOND
    limit_ns = min(_compute_next_occurrence_ns(row, body, now_us), now_ns + MAX_HORIZON_NS)
    retry_time_ns = compute_retry_time_ns(to_retry(body.retry), row.attempt, retry_override, now_ns, limit_ns)
    if retry_time_ns is None:
        return None
    return -(-retry_time_ns // NS_PER_MICROSECOND)  # rounded up, so that a retry is never early


def _compute_next_occurrence_ns(row: Row, body: Body, now_us: int) -> int:
    if body.schedule is None:
        return NEVER
    occurrence_ns = (row.due_us - row.due_offset_us) * NS_PER_MICROSECOND
    return to_recurrence(body.schedule).get_next_occurrence_ns(occurrence_ns, now_us * NS_PER_MICROSECOND)


def _build_delivery(
    topic: str, row: Row, body: Body, receipt_header: str, missed_count: int, is_suspect: bool
) -> Delivery:
    occurrence_us = row.due_us - row.due_offset_us
    # A one-shot's id excludes its due time, which changes if the client resends the request after a failover.
    id_suffix = occurrence_us if row.schedule_hash else crc32(row.key.encode())
    delivery_id = _pack_delivery_id(row.generation_id, id_suffix).hex()
    due = to_datetime(occurrence_us)
    receipt = receipt_header + row.key
    max_attempts = (DEFAULT_RETRY if body.retry is None else body.retry).max_attempts
    return Delivery(
        delivery_id, topic, row.key, body.payload, due, row.attempt, missed_count, receipt, max_attempts, is_suspect
    )


def _build_pending_row(row: Row, due_us: int, occurrence_us: int, attempt: int, attempt_metadata: bytes) -> Row:
    due_offset_us = due_us - occurrence_us
    return Row(
        row.key, due_us, due_offset_us, row.generation_id, row.schedule_hash, attempt, attempt_metadata, row.body
    )


def _build_next_occurrence(row: Row, body: Body, now_us: int) -> Row | None:
    """The row at its next occurrence, or None if it has none."""
    occurrence_ns = _compute_next_occurrence_ns(row, body, now_us)
    if body.schedule is None or occurrence_ns == NEVER:
        return None
    due_us, due_offset_us = compute_due_time(to_recurrence(body.schedule), occurrence_ns)
    return _build_pending_row(row, due_us, due_us - due_offset_us, 0, b"")


def _build_dead_letter(row: Row, attempt_count: int, error: str | None) -> Row:
    occurrence_us = row.due_us - row.due_offset_us
    if not is_valid_timestamp(occurrence_us):
        occurrence_us = 0
    encoded_metadata = encode_attempt_metadata(AttemptMetadata(truncate_error_text(error or "failed")))
    return _build_pending_row(row, occurrence_us, occurrence_us, attempt_count, encoded_metadata)
