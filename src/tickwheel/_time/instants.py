"""Instant parsing: a datetime, or an ISO 8601 string."""

import re
import reprlib
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TypeAlias

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import MAX_TEXT_LENGTH
from tickwheel._time.timezones import Zone, resolve_local_time, resolve_timezone, to_local_seconds
from tickwheel._time.units import NS_PER_MICROSECOND, NS_PER_SECOND

Instant: TypeAlias = datetime | str

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_instant_ns(value: Instant, tz: Zone | None = None, name: str = "when") -> int:
    """Nanoseconds since the Unix epoch. `name` is the parameter to report in errors."""
    parsed = _parse_iso_text(value, name) if isinstance(value, str) else value
    if not isinstance(parsed, datetime):
        raise ArgumentTypeError(name, f"{name} must be a datetime or an ISO 8601 string, not {reprlib.repr(value)}")
    zone = None if tz is None else resolve_timezone(tz)
    if parsed.utcoffset() is not None:
        return (parsed - EPOCH) // timedelta.resolution * NS_PER_MICROSECOND
    if zone is None:
        raise ArgumentValueError(
            name, f"{name} '{parsed}' has no UTC offset, so it could be local time or UTC; add one, or pass tz"
        )
    try:
        candidates = resolve_local_time(zone, to_local_seconds(parsed))
    except (OverflowError, ValueError):
        raise ArgumentValueError(
            name, f"{name} '{parsed}' is out of range: too close to datetime.min or datetime.max"
        ) from None
    if not candidates:
        raise ArgumentValueError(name, f"{name} '{parsed}' does not exist in {zone}: it is in a DST gap")
    if len(candidates) > 1:
        raise ArgumentValueError(
            name, f"{name} '{parsed}' is ambiguous in {zone}: it is in a DST fold; add a UTC offset"
        )
    return candidates[0] * NS_PER_SECOND + parsed.microsecond * NS_PER_MICROSECOND


def to_datetime(unix_ns: int) -> datetime:
    return EPOCH + unix_ns // NS_PER_MICROSECOND * timedelta.resolution


@lru_cache(maxsize=256)
def _parse_iso_text(text: str, name: str) -> datetime:
    if len(text) > MAX_TEXT_LENGTH:
        raise ArgumentValueError(name, f"{name} {reprlib.repr(text)} is longer than {MAX_TEXT_LENGTH} characters")
    normalized = re.sub(r" ?(?:UTC|GMT|Z)$", "Z", text.strip().upper())
    try:
        parsed = datetime.fromisoformat(re.sub(r"(?<=:\d\d) (?=[+-])", "", normalized))
    except ValueError:
        raise ArgumentValueError(
            name, f"{name} {reprlib.repr(text)} is not an ISO 8601 time such as '2030-01-31T09:00:00Z'"
        ) from None
    # fromisoformat truncates to microseconds, which would make the instant early. Round up, unless that overflows.
    if re.search(r"[.,]\d{6}0*[1-9]", normalized) and parsed.microsecond + parsed.year < 999_999 + 9999:
        return parsed + timedelta.resolution
    return parsed
