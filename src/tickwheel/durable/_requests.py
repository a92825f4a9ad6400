"""Validates a client's schedule requests, and converts them to the rows that a store writes. It calls no store."""

import os
import reprlib
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC
from functools import lru_cache
from typing import Any, TypeVar

from tickwheel._errors import ArgumentError, ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import Duration, parse_positive_ns
from tickwheel._time.instants import Instant, parse_instant_ns
from tickwheel._time.recurrence import Recurrence, create_cron_recurrence, create_interval_recurrence
from tickwheel._time.retry import Retry
from tickwheel._time.timezones import Zone, resolve_timezone
from tickwheel._time.units import NS_PER_MICROSECOND, NS_PER_SECOND
from tickwheel.durable._models import RescheduleRequest, RetryFields, Schedule, ScheduleRequest
from tickwheel.durable._rows import UpsertRequest
from tickwheel.durable._serialization import (
    compute_schedule_hash,
    encode_json,
    generation_ids,
    to_recurrence,
    to_retry,
)
from tickwheel.durable._validation import (
    MAX_HORIZON_NS,
    MAX_PAYLOAD_BYTES,
    check_key,
    check_payload,
    create_payload_size_error,
    parse_delay_us,
    to_duration_us,
)

ItemT = TypeVar("ItemT")
ContextT = TypeVar("ContextT")
ResultT = TypeVar("ResultT")

_DEFAULT_REQUEST = ScheduleRequest()


def to_upsert_request(request: ScheduleRequest, wall_ns: Callable[[], int]) -> UpsertRequest:
    key = generate_key() if request.key is None else check_key(request.key)
    repeat_option_count = (request.every is not None) + (request.cron is not None)
    if (request.delay is not None) + (request.at is not None) + repeat_option_count != 1:
        raise _create_exactly_one_error(request, ("delay", "at", "every", "cron"))
    if request.replace is not True and request.replace is not False:
        raise ArgumentTypeError("replace", f"replace must be True or False, not {reprlib.repr(request.replace)}")
    retry = None if request.retry is None else to_retry_fields(request.retry)
    if repeat_option_count:
        return _to_repeat_upsert_request(key, request, retry)
    if (
        request.first is not None
        or request.align
        or request.fixed_delay
        or request.jitter
        or request.on_missed != "once"
    ):
        _reject_options(request, ("first", "align", "fixed_delay", "jitter", "on_missed"), "every or cron")
    due_us, is_relative = parse_due_time(request, wall_ns)
    body = encode_body(request.payload, None, retry)
    if_absent = not request.replace
    # A new one-shot has no due offset, schedule hash, attempts or attempt metadata.
    return UpsertRequest(key, due_us, 0, generation_ids.next_id(), 0, 0, b"", body, "pending", is_relative, if_absent)


def _to_repeat_upsert_request(key: str, request: ScheduleRequest, retry: RetryFields | None) -> UpsertRequest:
    if request.cron is not None:
        _reject_options(request, ("first", "align", "fixed_delay"), "every")
    else:
        _reject_options(request, ("tz",), "at or cron")
    cache_key = (
        request.every,
        request.cron,
        request.tz,
        request.align,
        request.fixed_delay,
        request.jitter,
        request.on_missed,
    )
    try:
        schedule = _normalize_schedule_cached(*cache_key)
    except TypeError:  # an option may be unhashable; without the cache, the error names it
        schedule = normalize_schedule(*cache_key)
    recurrence = to_recurrence(schedule)
    if request.first is not None:
        recurrence = recurrence._replace(first_ns=parse_delay_us(request.first, "first") * NS_PER_MICROSECOND)
    body = encode_body(request.payload, schedule, retry)
    upsert = UpsertRequest(key, 0, 0, generation_ids.next_id(), compute_schedule_hash(schedule), 0, b"", body)
    upsert.if_absent = not request.replace
    if recurrence.follows_wall_clock:
        upsert.wall_clock_recurrence = recurrence  # the due time depends on the store's clock
    else:
        upsert.is_relative = True
        upsert.due_us, upsert.due_offset_us = compute_first_due_time(recurrence, 0)
    return upsert


def compute_first_due_time(recurrence: Recurrence, now_us: int) -> tuple[int, int]:
    """The (due_us, due_offset_us) of a repeat that is declared at `now_us`."""
    return compute_due_time(recurrence, recurrence.get_first_occurrence_ns(now_us * NS_PER_MICROSECOND))


def compute_due_time(recurrence: Recurrence, occurrence_ns: int) -> tuple[int, int]:
    """The (due_us, due_offset_us) of an occurrence. The offset is its random jitter."""
    due_us = recurrence.add_jitter(occurrence_ns) // NS_PER_MICROSECOND
    return due_us, due_us - occurrence_ns // NS_PER_MICROSECOND


def parse_due_time(request: ScheduleRequest | RescheduleRequest, wall_ns: Callable[[], int]) -> tuple[int, bool]:
    """Returns (due_us, is_relative). A relative `due_us` is a delay from the store's current time."""
    if (request.delay is None) == (request.at is None):
        raise _create_exactly_one_error(request, ("delay", "at"))
    if request.at is not None:
        return parse_instant_us(request.at, request.tz, "at", wall_ns()), False
    if request.tz is not None:
        raise ArgumentValueError("tz", f"tz={reprlib.repr(request.tz)} requires at or cron")
    return parse_delay_us(request.delay), True


def parse_instant_us(instant: Instant, tz: Zone | None, field: str, now_ns: int) -> int:
    unix_ns = parse_instant_ns(instant, tz, field)
    if abs(unix_ns - now_ns) > MAX_HORIZON_NS:
        raise ArgumentValueError(field, f"{field} '{instant}' is more than 200 years from now")
    return unix_ns // NS_PER_MICROSECOND


def normalize_schedule(
    every: Duration | None,
    cron: str | None,
    tz: Zone | None,
    align: bool,
    fixed_delay: bool,
    jitter: Duration,
    on_missed: str,
) -> Schedule:
    """The canonical form of a schedule, so that equivalent declarations have the same schedule hash."""
    if cron is None:
        assert every is not None
        interval_seconds = to_duration_us(parse_positive_ns(every, "every"), "every", every) / 1e6
        recurrence = create_interval_recurrence(every, None, align, fixed_delay, jitter, on_missed)
        return Schedule(
            every=interval_seconds,
            align=recurrence.align,
            fixed_delay=recurrence.fixed_delay,
            jitter=recurrence.jitter_ns / NS_PER_SECOND,
            on_missed=recurrence.on_missed,
        )
    timezone_name = get_timezone_name("UTC" if tz is None else tz)
    recurrence = create_cron_recurrence(cron, timezone_name, jitter, on_missed)
    assert recurrence.cron is not None
    return Schedule(
        cron=recurrence.cron.expression,
        tz=timezone_name,
        jitter=recurrence.jitter_ns / NS_PER_SECOND,
        on_missed=recurrence.on_missed,
    )


_normalize_schedule_cached = lru_cache(maxsize=4096, typed=True)(normalize_schedule)


def get_timezone_name(tz: Zone) -> str:
    timezone = resolve_timezone(tz)
    name = "UTC" if timezone == UTC else getattr(timezone, "key", None)
    if not isinstance(name, str):
        raise ArgumentValueError(
            "tz", f"tz {reprlib.repr(tz)} has no IANA name to store; use a named zone such as 'Europe/Paris'"
        )
    return name


def _reject_options(request: ScheduleRequest, fields: tuple[str, ...], required_option: str) -> None:
    """Raise for the first of `fields` that does not have its default value."""
    for field in fields:
        value = getattr(request, field)
        if value != getattr(_DEFAULT_REQUEST, field):
            raise ArgumentValueError(field, f"{field}={reprlib.repr(value)} requires {required_option}")


def _create_exactly_one_error(
    request: ScheduleRequest | RescheduleRequest, fields: tuple[str, ...]
) -> ArgumentValueError:
    choices = f"{', '.join(fields[:-1])} or {fields[-1]}"
    passed_fields = " and ".join([field for field in fields if getattr(request, field) is not None])
    return ArgumentValueError(fields[0], f"{choices}: exactly one is required, but got {passed_fields or 'none'}")


def to_retry_fields(retry: object) -> RetryFields:
    """Validate and normalize a `Retry`, a dict of its arguments or a `RetryFields`."""
    try:
        if isinstance(retry, RetryFields):
            retry = to_retry(retry)
        elif type(retry) is dict:
            retry = Retry(**retry)
    except (TypeError, ValueError) as error:
        raise ArgumentValueError("retry", f"retry is not valid: {error}") from None
    if not isinstance(retry, Retry):
        raise ArgumentTypeError("retry", f"retry must be a tickwheel.Retry, not {reprlib.repr(retry)}")
    return RetryFields(retry.max_attempts, retry.delay, retry.factor, retry.max_delay, retry.jitter)


def encode_body(payload: Any, schedule: Schedule | None, retry: RetryFields | None) -> bytes:
    """Validate `payload`, and encode a `Row.body` in the format that `_serialization` describes."""
    check_payload(payload, 0, MAX_PAYLOAD_BYTES)
    try:
        body = encode_json((payload,))
    except ValueError as error:
        raise ArgumentValueError("payload", f"payload cannot be encoded as JSON: {error}") from None
    if len(body) > MAX_PAYLOAD_BYTES + 2:  # the array's brackets do not count
        raise create_payload_size_error()
    if schedule is None and retry is None:
        return body
    # Concatenate the two arrays, so that the payload is encoded only once.
    return body[:-1] + b"," + encode_json((schedule,) if retry is None else (schedule, retry))[1:]


def generate_key() -> str:
    """A unique key that starts with a timestamp, because random keys make inserts into a large index much slower."""
    return (time.time_ns() // 1000).to_bytes(7).hex() + os.urandom(6).hex()


def to_schedule_request(item: Any) -> ScheduleRequest:
    """Convert one item of `schedule_many`."""
    if type(item) is ScheduleRequest:
        return item
    if type(item) is not dict and not isinstance(item, Mapping):
        raise ArgumentTypeError("timer", f"timer must be a dict of schedule's arguments, not {reprlib.repr(item)}")
    try:
        return ScheduleRequest(**item)
    except TypeError:
        fields = ScheduleRequest.__struct_fields__
        unknown_field = min(item.keys() - fields, key=str)
        raise ArgumentValueError(
            str(unknown_field), f"{reprlib.repr(unknown_field)} is not an option; use {', '.join(fields)}"
        ) from None


def item_to_upsert_request(item: object, wall_ns: Callable[[], int]) -> UpsertRequest:
    return to_upsert_request(to_schedule_request(item), wall_ns)


def convert_items(
    items: Iterable[ItemT], convert: Callable[[ItemT, ContextT], ResultT], context: ContextT
) -> list[ResultT]:
    """Call `convert(item, context)` for each item of a batch, and add the item's index to an error."""
    results: list[ResultT] = []
    for item in items:
        try:
            results.append(convert(item, context))
        except (TypeError, ValueError) as error:
            if isinstance(error, ArgumentError):
                error.item_index = len(results)
            error.args = (f"{error} (in item {len(results)}, counted from 0)",)
            raise
    return results
