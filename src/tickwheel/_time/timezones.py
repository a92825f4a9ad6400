"""Time zone lookup, and conversion from local time to Unix time across DST transitions.

`local_seconds` counts whole seconds since 1970-01-01 00:00 in local time. Only `tzinfo.fromutc` is used, because it
is the one method that every time zone library implements correctly.
"""

import reprlib
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import TypeAlias

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.units import SECONDS_PER_DAY

Zone: TypeAlias = str | tzinfo

_LOCAL_EPOCH = datetime(1970, 1, 1)
_ONE_SECOND = timedelta(seconds=1)


class _HashableZone(tzinfo):
    """Wraps an unhashable zone, such as dateutil's, so that it can be a cache key."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone

    def fromutc(self, utc_datetime: datetime) -> datetime:
        return self._zone.fromutc(utc_datetime.replace(tzinfo=self._zone))

    def __repr__(self) -> str:
        return repr(self._zone)


def resolve_timezone(zone: Zone) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone if zone.__hash__ is not None else _HashableZone(zone)
    if not isinstance(zone, str):
        raise ArgumentTypeError("tz", f"tz must be an IANA name or a tzinfo, not {reprlib.repr(zone)}")
    return _load_timezone(zone.strip())


@lru_cache(maxsize=1024)
def _load_timezone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return UTC
    from zoneinfo import ZoneInfo

    iana_name = _index_names_by_lowercase().get(name.lower())
    if iana_name is None:
        raise ArgumentValueError(
            "tz", f"tz {reprlib.repr(name)} is not a known time zone; use an IANA name such as 'Europe/Paris'"
        )
    return ZoneInfo(iana_name)


@lru_cache(maxsize=1)
def _index_names_by_lowercase() -> dict[str, str]:
    from zoneinfo import available_timezones

    return {name.lower(): name for name in available_timezones()}


def to_local_seconds(naive_datetime: datetime) -> int:
    return (naive_datetime - _LOCAL_EPOCH) // _ONE_SECOND


def from_local_seconds(local_seconds: int) -> datetime:
    return _LOCAL_EPOCH + local_seconds * _ONE_SECOND


def get_utc_offset_seconds(zone: tzinfo, unix_seconds: int) -> int:
    return (datetime.fromtimestamp(unix_seconds, zone).utcoffset() or timedelta()) // _ONE_SECOND


@lru_cache(maxsize=4096)
def get_constant_offset_seconds(zone: tzinfo, epoch_day: int) -> int | None:
    """The zone's UTC offset, or None if it changes within two days of `epoch_day` (days since 1970-01-01)."""
    offsets = {get_utc_offset_seconds(zone, day * SECONDS_PER_DAY) for day in range(epoch_day - 2, epoch_day + 4)}
    return offsets.pop() if len(offsets) == 1 else None


def get_nearby_offsets_seconds(zone: tzinfo, unix_seconds: int) -> set[int]:
    """The zone's UTC offset, or both offsets if it changes within a day of `unix_seconds`."""
    return {
        get_utc_offset_seconds(zone, unix_seconds - SECONDS_PER_DAY),
        get_utc_offset_seconds(zone, unix_seconds + SECONDS_PER_DAY),
    }


def resolve_local_time(zone: tzinfo, local_seconds: int) -> list[int]:
    """The Unix times, in seconds, whose local time is `local_seconds`: none in a DST gap, two in a DST fold."""
    offset_seconds = get_constant_offset_seconds(zone, local_seconds // SECONDS_PER_DAY)
    if offset_seconds is not None:
        return [local_seconds - offset_seconds]
    return sorted(
        local_seconds - offset_seconds
        for offset_seconds in get_nearby_offsets_seconds(zone, local_seconds)
        if get_utc_offset_seconds(zone, local_seconds - offset_seconds) == offset_seconds
    )


def find_gap_end_seconds(zone: tzinfo, local_seconds: int) -> int:
    """The Unix time, in seconds, of the DST transition that skips `local_seconds`."""
    candidates = range(local_seconds - SECONDS_PER_DAY, local_seconds + SECONDS_PER_DAY)
    index = bisect_left(
        candidates, local_seconds, key=lambda unix_seconds: unix_seconds + get_utc_offset_seconds(zone, unix_seconds)
    )
    return candidates[index]
