"""Limits, and the validation of single arguments. A `field` parameter is the argument's name, for error messages."""

import re
import reprlib
from enum import Enum
from functools import lru_cache
from math import isfinite
from typing import TYPE_CHECKING, Any, TypeVar

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import Duration, parse_duration_ns, parse_non_negative_ns, parse_positive_ns
from tickwheel._time.units import NS_PER_DAY, NS_PER_MICROSECOND, NS_PER_SECOND
from tickwheel.durable._errors import NonJsonPayloadError

if TYPE_CHECKING:
    import cython
else:
    from tickwheel._core import cython_shim as cython

StateT = TypeVar("StateT", bound=str)

MAX_TOPIC_LENGTH = 128
MAX_KEY_BYTES = 512
MAX_PAYLOAD_BYTES = 256 * 1024
MAX_PAYLOAD_DEPTH = 64
MAX_ERROR_LENGTH = 2000
MAX_BATCH_SIZE = 10_000
MAX_UPCOMING_LIMIT = 100
MAX_REQUEST_BYTES = 16 * 2**20
MAX_LONG_POLL_SECONDS = 300
MAX_HORIZON_NS = 73_050 * NS_PER_DAY  # 200 years

_match_topic = lru_cache(maxsize=4096)(re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]*").fullmatch)


def check_topic(topic: Any) -> str:
    if not isinstance(topic, str):
        raise ArgumentTypeError("topic", f"topic must be a string, not {reprlib.repr(topic)}")
    text = to_builtin_str(topic)
    if len(text) > MAX_TOPIC_LENGTH or not _match_topic(text):
        raise ArgumentValueError(
            "topic",
            f"topic {reprlib.repr(topic)} must be 1 to 128 letters, digits and ._:- and start with a letter or digit",
        )
    return text


def check_key(key: Any) -> str:
    if not isinstance(key, str):
        raise ArgumentTypeError("key", f"key must be a string, not {reprlib.repr(key)}")
    key = check_prefix(key, "key")
    if len(key) < 3 and key in ("", ".", ".."):  # these cannot be a segment of a URL path
        raise ArgumentValueError("key", f"key must not be {key!r}")
    return to_builtin_str(key)


def check_prefix(text: Any, field: str = "prefix") -> str:
    """Check that `text` is a valid prefix of a key. Unlike a key, it may be empty."""
    if not isinstance(text, str):
        raise ArgumentTypeError(field, f"{field} must be a string, not {reprlib.repr(text)}")
    try:
        byte_count = len(text) if len(text) > MAX_KEY_BYTES or text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise ArgumentValueError(field, f"{field} {reprlib.repr(text)} is not valid Unicode") from None
    if byte_count > MAX_KEY_BYTES or "\0" in text:
        raise ArgumentValueError(
            field, f"{field} {reprlib.repr(text)} must be at most {MAX_KEY_BYTES} bytes, without NUL"
        )
    return text


def to_builtin_str(text: Any) -> str:
    """Convert an instance of a subclass of str, such as an enum member, to exactly str."""
    return text if type(text) is str else str.__str__(text)


def to_builtin_scalar(value: Any) -> str | int | float:
    """Convert an instance of a subclass of str, int or float to exactly that type."""
    if isinstance(value, str):
        return to_builtin_str(value)
    return int(value) if isinstance(value, int) else float(value)


def check_payload(value: Any, depth: int, remaining_bytes: int) -> int:
    """Check that `value` survives a round trip through JSON.

    Returns `remaining_bytes` minus a lower bound on the encoded size. That budget bounds the traversal of a payload
    that is huge, or that references the same container many times.
    """
    value_type = type(value)
    if value_type is str:
        remaining_bytes -= len(value) + 2
    elif value_type is int:
        remaining_bytes -= value.bit_length() * 3 // 10 or 1  # a bit is log10(2) digits
    elif value_type is bool or value is None:
        remaining_bytes -= 1
    elif isinstance(value, (dict, list)):
        if depth >= MAX_PAYLOAD_DEPTH:
            raise ArgumentValueError("payload", f"payload is nested more than {MAX_PAYLOAD_DEPTH} levels deep")
        remaining_bytes -= 2
        if isinstance(value, dict):
            for name, member in value.items():
                if not isinstance(name, str):
                    raise NonJsonPayloadError(
                        "payload", f"payload contains the dict key {reprlib.repr(name)}; JSON keys must be strings"
                    )
                remaining_bytes = check_payload(member, depth + 1, remaining_bytes - len(name))
        else:
            for member in value:
                remaining_bytes = check_payload(member, depth + 1, remaining_bytes)
    elif isinstance(value, float):
        if not isfinite(value):
            raise NonJsonPayloadError("payload", f"payload contains {value}, which JSON cannot represent")
        remaining_bytes -= 1
    elif isinstance(value, (str, int)):
        scalar = value.value if isinstance(value, Enum) else to_builtin_scalar(value)
        remaining_bytes = check_payload(scalar, depth, remaining_bytes)
    else:
        raise NonJsonPayloadError(
            "payload",
            f"payload contains a value of type {value_type.__name__}; "
            "use only dict, list, str, int, float, bool and None",
        )
    if remaining_bytes < 0:
        raise create_payload_size_error()
    return remaining_bytes


def create_payload_size_error() -> ArgumentValueError:
    return ArgumentValueError(
        "payload", f"payload exceeds {MAX_PAYLOAD_BYTES // 1024} KiB as JSON; store it elsewhere and pass its id"
    )


def to_duration_us(duration_ns: int, field: str, argument: object) -> int:
    """Round `duration_ns` up to microseconds. If it exceeds MAX_HORIZON_NS, the error quotes `argument`."""
    if duration_ns > MAX_HORIZON_NS:
        raise ArgumentValueError(
            field, f"{field} {reprlib.repr(argument)} is more than 200 years (a number is seconds)"
        )
    return -(-duration_ns // NS_PER_MICROSECOND)


def parse_delay_us(delay: Any, field: str = "delay") -> int:
    """Parse a duration, and round it up to microseconds. A negative one becomes 0."""
    # Fast path: in this range, a double represents every count of nanoseconds exactly.
    if (type(delay) is int or type(delay) is float) and 0 <= delay < 1_000_000:
        delay_seconds = delay
        return (cython.cast(cython.longlong, delay_seconds * 1e9 + 0.5) + 999) // 1000
    return to_duration_us(max(parse_duration_ns(delay, field), 0), field, delay)


def parse_lease_us(lease: Duration) -> int:
    return to_duration_us(parse_positive_ns(lease, "lease"), "lease", lease)


def parse_wait_seconds(wait: Duration, field: str = "wait") -> float:
    return min(parse_non_negative_ns(wait, field), MAX_HORIZON_NS) / NS_PER_SECOND


def check_count(count: Any, field: str, minimum: int = 1, maximum: int = MAX_BATCH_SIZE) -> int:
    if type(count) is not int or not minimum <= count <= maximum:
        raise ArgumentValueError(
            field, f"{field} must be an integer from {minimum} to {maximum:,}, not {reprlib.repr(count)}"
        )
    return count


def parse_state(state: object, allowed_states: tuple[StateT, ...]) -> StateT:
    normalized = str(state).strip().lower()
    for allowed_state in allowed_states:
        if allowed_state == normalized:
            return allowed_state
    raise ArgumentValueError("state", f"state must be one of {', '.join(allowed_states)}; not {reprlib.repr(state)}")


def truncate_error_text(text: str) -> str:
    """Also replaces lone surrogates, which UTF-8 cannot encode."""
    return text[:MAX_ERROR_LENGTH].encode(errors="replace").decode()
