"""Duration parsing: a number of seconds, a timedelta, or a string."""

import math
import re
import reprlib
from datetime import timedelta
from functools import lru_cache
from typing import SupportsFloat, TypeAlias

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.units import (
    NEVER,
    NS_PER_DAY,
    NS_PER_HOUR,
    NS_PER_MICROSECOND,
    NS_PER_MILLISECOND,
    NS_PER_MINUTE,
    NS_PER_SECOND,
    NS_PER_WEEK,
)

Duration: TypeAlias = float | timedelta | str

MAX_TEXT_LENGTH = 200

_UNIT_ALIASES = {
    NS_PER_WEEK: "w wk wks week weeks",
    NS_PER_DAY: "d day days",
    NS_PER_HOUR: "h hr hrs hour hours",
    NS_PER_MINUTE: "m min mins minute minutes",
    NS_PER_SECOND: "s sec secs second seconds",
    NS_PER_MILLISECOND: "ms msec msecs milli millis millisecond milliseconds",
    NS_PER_MICROSECOND: "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec usecs "
    "micro micros microsecond microseconds",
}
_NS_BY_UNIT = {alias: unit_ns for unit_ns, aliases in _UNIT_ALIASES.items() for alias in aliases.split()}
_CALENDAR_UNITS = {"mo", "mon", "mos", "mth", "mths", "month", "months", "y", "yr", "yrs", "year", "years"}
_CALENDAR_UNIT_MESSAGE = "months and years have no fixed length; give days, or use cron"

_NUMBER_PATTERN = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_UNITLESS_PATTERN = rf"{_NUMBER_PATTERN}(?:e[+-]?[0-9]+)?|inf|infinity"
_COMPONENT_PATTERN = rf"({_NUMBER_PATTERN})\s*([^\W\d_]+)(?:\s*(?:,\s*)?(?:and\s+)?(?=[0-9.]))?"
_ISO_PATTERN = "p(?=.)(?:{0}y)?(?:{0}m)?(?:{0}w)?(?:{0}d)?(?:t(?=.)(?:{0}h)?(?:{0}m)?(?:{0}s)?)?".format(
    r"([0-9]+(?:[.,][0-9]+)?)"
)


def parse_duration_ns(value: Duration, name: str = "delay") -> int:
    """The duration in nanoseconds, clamped to ±NEVER. `name` is the parameter to report in errors."""
    if isinstance(value, str):
        try:
            return _parse_text(value)
        except ValueError as cause:
            raise ArgumentValueError(name, f"{name} {reprlib.repr(value)} is not a duration: {cause}") from None
    if type(value) is int:
        return _clamp_ns(value * NS_PER_SECOND)
    if isinstance(value, timedelta):
        return _clamp_ns(value // timedelta.resolution * NS_PER_MICROSECOND)
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, SupportsFloat)):
        raise ArgumentTypeError(
            name, f"{name} must be seconds, a timedelta or a string such as '1h30m', not {reprlib.repr(value)}"
        )
    if math.isnan(value):
        raise ArgumentValueError(name, f"{name} is NaN, which is not a duration")
    return _clamp_ns(float(value) * NS_PER_SECOND)


def parse_positive_ns(value: Duration, name: str) -> int:
    duration_ns = parse_duration_ns(value, name)
    if duration_ns <= 0:
        raise ArgumentValueError(name, f"{name} must be positive, not {value!r}")
    return duration_ns


def parse_non_negative_ns(value: Duration, name: str) -> int:
    duration_ns = parse_duration_ns(value, name)
    if duration_ns < 0:
        raise ArgumentValueError(name, f"{name} must be zero or positive, not {value!r}")
    return duration_ns


def _clamp_ns(duration_ns: float) -> int:
    if not -NEVER < duration_ns < NEVER:
        return NEVER if duration_ns > 0 else -NEVER
    return 1 if 0 < duration_ns < 1 else round(duration_ns)


@lru_cache(maxsize=1024)
def _parse_text(text: str) -> int:
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"it is longer than {MAX_TEXT_LENGTH} characters")
    text = text.strip()
    sign = -1 if text.startswith("-") else 1
    if text.startswith(("+", "-")):
        text = text[1:]
    lowered = text.lower()
    if re.fullmatch(_UNITLESS_PATTERN, lowered):
        return _clamp_ns(sign * float(lowered) * NS_PER_SECOND)
    if ":" in text:
        raise ValueError("a colon could mean hours and minutes, or minutes and seconds; write '1h30m' or '1m30s'")
    if re.fullmatch(rf"{_NUMBER_PATTERN}\s*M", text):
        raise ValueError("a capital M could mean minutes or months; write 'm' or 'min'")
    components = _parse_iso_components(lowered) if lowered.startswith("p") else _parse_unit_components(lowered)
    return _clamp_ns(sign * sum(_scale_to_ns(number, unit_ns) for number, unit_ns in components))


def _parse_iso_components(text: str) -> list[tuple[str, int]]:
    match = re.fullmatch(_ISO_PATTERN, text)
    if not match:
        raise ValueError("ISO 8601 durations look like 'P2D' or 'PT1H30M'")
    years, months, *numbers = match.groups()
    if years or months:
        raise ValueError(_CALENDAR_UNIT_MESSAGE)
    units_ns = (NS_PER_WEEK, NS_PER_DAY, NS_PER_HOUR, NS_PER_MINUTE, NS_PER_SECOND)
    return [(number.replace(",", "."), unit_ns) for number, unit_ns in zip(numbers, units_ns, strict=True) if number]


def _parse_unit_components(text: str) -> list[tuple[str, int]]:
    if not re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", text):
        raise ValueError("write numbers with units, such as '250ms', '1h30m' or '2 days'")
    components: list[tuple[str, int]] = []
    for number, alias in re.findall(_COMPONENT_PATTERN, text):
        if alias in _CALENDAR_UNITS:
            raise ValueError(_CALENDAR_UNIT_MESSAGE)
        if alias not in _NS_BY_UNIT:
            raise ValueError(f"{alias!r} is not a unit; use us, ms, s, m, h, d or w")
        if components and _NS_BY_UNIT[alias] >= components[-1][1]:
            raise ValueError("each unit must appear once, largest first")
        components.append((number, _NS_BY_UNIT[alias]))
    return components


def _scale_to_ns(number: str, unit_ns: int) -> int:
    """The decimal `number` times `unit_ns`, without float error, rounded up."""
    integer_digits, _, fraction_digits = number.partition(".")
    divisor = int("1" + "0" * len(fraction_digits))  # Cython would compile `**` to a float power
    return -(-int(integer_digits + fraction_digits) * unit_ns // divisor)
