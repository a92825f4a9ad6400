"""Cron expressions in Debian cron's dialect.

cronsim parses the fields and finds matching dates. Its results are cached by field, since many expressions share
fields. DST is handled here, because cronsim does not apply its DST rule to six-field expressions, and can return an
earlier time inside a DST fold.
"""

import reprlib
from bisect import bisect_left, bisect_right
from datetime import tzinfo
from functools import lru_cache

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time import timezones
from tickwheel._time.units import NEVER, NS_PER_SECOND, SECONDS_PER_DAY

MAX_MISSED_COUNT = 1_000
MAX_EXPRESSION_LENGTH = 1_000

_CRON_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


@lru_cache(maxsize=4096)
def _expand_time_field(field_name: str, field: str) -> tuple[int, ...]:
    """The sorted values that the "seconds", "minutes" or "hours" field matches."""
    from cronsim import CronSim

    fields = {"seconds": "0", "minutes": "0", "hours": "0", field_name: field}
    parsed = CronSim(" ".join(fields.values()) + " * * *", timezones.from_local_seconds(0))
    return tuple(sorted(getattr(parsed, field_name)))


@lru_cache(maxsize=4096)
def _find_matching_day(date_fields: str, epoch_day: int) -> int | None:
    """The first day from `epoch_day` (days since 1970-01-01) that the three date fields match."""
    from cronsim import CronSim

    midnight = next(CronSim(f"0 0 {date_fields}", timezones.from_local_seconds(epoch_day * SECONDS_PER_DAY - 1)), None)
    return None if midnight is None else timezones.to_local_seconds(midnight) // SECONDS_PER_DAY


class Cron:
    """A parsed expression in a time zone. Immutable."""

    __slots__ = ("_date_fields", "_hours", "_is_fixed_time", "_minutes", "_seconds", "expression", "zone")

    def __init__(self, expression: str, zone: tzinfo) -> None:
        self.expression = expression
        self.zone = zone
        self._seconds, self._minutes, self._hours, self._date_fields, self._is_fixed_time = _parse_fields(expression)

    def get_next_occurrence_ns(self, unix_ns: int) -> int:
        """The first occurrence later than `unix_ns`, or NEVER."""
        unix_seconds = unix_ns // NS_PER_SECOND
        offset_seconds = timezones.get_constant_offset_seconds(self.zone, unix_seconds // SECONDS_PER_DAY)
        if offset_seconds is not None:
            return self._find_occurrence_ns(unix_seconds, offset_seconds)
        # In the first pass through a DST fold, earlier local times will occur again, so search from both offsets.
        offset_seconds = timezones.get_utc_offset_seconds(self.zone, unix_seconds)
        is_in_fold = len(timezones.resolve_local_time(self.zone, unix_seconds + offset_seconds)) > 1
        offsets = timezones.get_nearby_offsets_seconds(self.zone, unix_seconds) if is_in_fold else {offset_seconds}
        return min([self._find_occurrence_ns(unix_seconds, offset) for offset in offsets])

    def catch_up(self, occurrence_ns: int, now_ns: int) -> tuple[int, int]:
        """The latest occurrence due by `now_ns`, and the count missed since `occurrence_ns`, up to MAX_MISSED_COUNT."""
        if occurrence_ns // NS_PER_SECOND >= now_ns // NS_PER_SECOND:
            return occurrence_ns, 0
        for missed_count in range(MAX_MISSED_COUNT):
            next_occurrence_ns = self.get_next_occurrence_ns(occurrence_ns)
            if next_occurrence_ns > now_ns:
                return occurrence_ns, missed_count
            occurrence_ns = next_occurrence_ns
        candidates = range(occurrence_ns, now_ns + 1, NS_PER_SECOND)
        return candidates[bisect_right(candidates, now_ns, key=self.get_next_occurrence_ns)], MAX_MISSED_COUNT

    def _find_occurrence_ns(self, after_seconds: int, offset_seconds: int) -> int:
        """The first occurrence later than `after_seconds`, searching from its local time at `offset_seconds`."""
        local_seconds = self._find_local_time(after_seconds + offset_seconds + 1)
        while local_seconds is not None:
            candidates = timezones.resolve_local_time(self.zone, local_seconds)
            if self._is_fixed_time:  # runs once: in the first pass of a fold, or at the end of a gap
                candidates = candidates[:1] or [timezones.find_gap_end_seconds(self.zone, local_seconds)]
            for unix_seconds in candidates:
                if unix_seconds > after_seconds:
                    return min(unix_seconds * NS_PER_SECOND, NEVER)
            local_seconds = self._find_local_time(local_seconds + 1)
        return NEVER

    def _find_local_time(self, local_seconds: int) -> int | None:
        """The first matching local time from `local_seconds`."""
        start_day = local_seconds // SECONDS_PER_DAY
        day = _find_matching_day(self._date_fields, start_day)
        if day == start_day:
            second_of_day = self._find_second_of_day(local_seconds % SECONDS_PER_DAY)
            if second_of_day is not None:
                return start_day * SECONDS_PER_DAY + second_of_day
            day = _find_matching_day(self._date_fields, start_day + 1)
        if day is None:
            return None
        return day * SECONDS_PER_DAY + self._hours[0] * 3600 + self._minutes[0] * 60 + self._seconds[0]

    def _find_second_of_day(self, earliest_second: int) -> int | None:
        """The first matching second of a day, from `earliest_second`."""
        for hour in self._hours[bisect_left(self._hours, earliest_second // 3600) :]:
            for minute in self._minutes[bisect_left(self._minutes, earliest_second // 60 - hour * 60) :]:
                minute_start_seconds = hour * 3600 + minute * 60
                index = bisect_left(self._seconds, earliest_second - minute_start_seconds)
                if index < len(self._seconds):
                    return minute_start_seconds + self._seconds[index]
        return None


@lru_cache(maxsize=4096)
def _parse_fields(expression: str) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], str, bool]:
    """Returns (seconds, minutes, hours, date_fields, is_fixed_time)."""
    from cronsim import CronSimError

    fields = _CRON_MACROS.get(expression, expression).replace("?", "*").split()
    try:
        if len(fields) not in (5, 6):
            raise ValueError(f"expected five fields, six with seconds first, or one of {', '.join(_CRON_MACROS)}")
        second_field, minute_field, hour_field = ["0", *fields][-6:-3]
        date_fields = " ".join(fields[-3:])
        seconds = _expand_time_field("seconds", second_field)
        minutes = _expand_time_field("minutes", minute_field)
        hours = _expand_time_field("hours", hour_field)
        if _find_matching_day(date_fields, 0) is None:
            raise ValueError("it never matches a date")
    except (CronSimError, ValueError) as cause:
        hint = " (with six fields, the first is seconds)" if len(fields) == 6 else ""
        message = f"cron {reprlib.repr(expression)} is not valid: {str(cause).lower()}{hint}"
        raise ArgumentValueError("cron", message) from None
    is_fixed_time = not minute_field.startswith("*") and not hour_field.startswith("*")
    return seconds, minutes, hours, date_fields, is_fixed_time


def parse_cron(expression: str, tz: timezones.Zone) -> Cron:
    if not isinstance(expression, str):
        raise ArgumentTypeError(
            "cron", f"cron must be a string such as '0 9 * * mon-fri', not {reprlib.repr(expression)}"
        )
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ArgumentValueError(
            "cron", f"cron {reprlib.repr(expression)} is longer than {MAX_EXPRESSION_LENGTH} characters"
        )
    return Cron(" ".join(expression.lower().split()), timezones.resolve_timezone(tz))
