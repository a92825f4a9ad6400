"""Conversion between rows and `BackupRecord`, which is independent of the store."""

import re
import reprlib

from tickwheel._errors import ArgumentValueError
from tickwheel.durable._models import BackupRecord, Schedule
from tickwheel.durable._requests import encode_body, normalize_schedule, parse_instant_us, to_retry_fields
from tickwheel.durable._rows import Row, UpsertRequest
from tickwheel.durable._serialization import (
    DECODE_ERRORS,
    AttemptMetadata,
    compute_schedule_hash,
    decode_row_fields,
    encode_attempt_metadata,
    generation_ids,
    to_datetime,
)
from tickwheel.durable._validation import check_key, truncate_error_text


def to_backup_record(row: Row) -> BackupRecord:
    record = BackupRecord(
        key=row.key,
        due=to_datetime(row.due_us),
        state="dead" if row.state == "dead" else "pending",
        occurrence=to_datetime(row.due_us - row.due_offset_us) if row.due_offset_us else None,
        stamp=f"{row.generation_id:016x}",
        # An attempt in flight is not counted, because its result will not reach the restored copy.
        attempt=row.attempt - 1 if row.state == "running" else row.attempt,
    )
    try:
        body, metadata = decode_row_fields(row)
    except DECODE_ERRORS:
        record.unreadable = row.body
        return record
    record.payload = body.payload
    record.schedule = body.schedule
    record.retry = body.retry
    record.error = metadata.error
    record.failed = metadata.failed
    record.missed = metadata.missed
    return record


def from_backup_record(record: BackupRecord, now_ns: int) -> UpsertRequest:
    """Validate `record`, and return a request that inserts it unless its key exists."""
    if not 0 <= record.failed <= record.attempt < 2**31 or not 0 <= record.missed < 2**63:
        raise ArgumentValueError(
            "attempt",
            f"attempt={reprlib.repr(record.attempt)}, failed={reprlib.repr(record.failed)}, "
            f"missed={reprlib.repr(record.missed)}: expected 0 <= failed <= attempt < 2**31 and 0 <= missed < 2**63",
        )
    if record.stamp is not None and not re.fullmatch("[0-7][0-9a-f]{15}", record.stamp):
        raise ArgumentValueError(
            "stamp",
            f"stamp {reprlib.repr(record.stamp)} must be a 63-bit id in 16 lowercase hexadecimal digits, or omitted",
        )
    due_us = parse_instant_us(record.due, None, "due", now_ns)
    occurrence_us = due_us
    if record.occurrence is not None:
        occurrence_us = parse_instant_us(record.occurrence, None, "occurrence", now_ns)
    schedule = None if record.schedule is None else _check_schedule(record.schedule)
    body = record.unreadable
    if body is None:
        retry = None if record.retry is None else to_retry_fields(record.retry)
        body = encode_body(record.payload, schedule, retry)
    metadata = AttemptMetadata(record.error and truncate_error_text(record.error), record.failed, record.missed)
    schedule_hash = 0 if schedule is None else compute_schedule_hash(schedule)
    return UpsertRequest(
        key=check_key(record.key),
        due_us=due_us,
        due_offset_us=due_us - occurrence_us,
        generation_id=generation_ids.next_id() if record.stamp is None else int(record.stamp, 16),
        schedule_hash=schedule_hash,
        attempt=record.attempt,
        attempt_metadata=encode_attempt_metadata(metadata),
        body=body,
        state=record.state,
        if_absent=True,
    )


def _check_schedule(schedule: Schedule) -> Schedule:
    if (schedule.every is None) == (schedule.cron is None):
        raise ArgumentValueError(
            "schedule",
            "schedule must have exactly one of every and cron, "
            f"not every={schedule.every} and cron={reprlib.repr(schedule.cron)}",
        )
    return normalize_schedule(
        schedule.every,
        schedule.cron,
        schedule.tz,
        schedule.align,
        schedule.fixed_delay,
        schedule.jitter,
        schedule.on_missed,
    )
