"""The retry policy, and the exceptions that a callback raises to override it."""

from dataclasses import dataclass
from random import random

from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._time.durations import Duration, parse_duration_ns, parse_non_negative_ns
from tickwheel._time.units import INT64_MAX, NEVER, NS_PER_SECOND


class GiveUp(Exception):
    """Raise this to fail a run with no further attempt."""


class RetryAfter(Exception):
    """Raise this to fail an attempt and choose the delay before the next."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay_ns = max(parse_duration_ns(delay), 0)


@dataclass(frozen=True, slots=True, init=False)
class Retry:
    """Exponential backoff. Durations are stored in seconds.

    The delay after attempt n is `delay * factor ** (n - 1)`, capped at `max_delay`, plus a uniformly random
    duration of up to `jitter`. `jitter` defaults to a tenth of that delay.
    """

    max_attempts: int
    delay: float
    factor: float
    max_delay: float
    jitter: float | None

    def __init__(
        self,
        max_attempts: int = 20,
        delay: Duration = 1,
        factor: float = 2,
        max_delay: Duration = "3h",
        jitter: Duration | None = None,
    ) -> None:
        if type(max_attempts) is not int or not 1 <= max_attempts <= INT64_MAX:
            raise ArgumentValueError(
                "max_attempts", f"max_attempts must be an integer from 1 to 2**63 - 1, not {max_attempts!r}"
            )
        if not isinstance(factor, int | float) or not 1 <= factor <= INT64_MAX:
            raise ArgumentValueError("factor", f"factor must be a number from 1 to 2**63 - 1, not {factor!r}")
        set_field = object.__setattr__
        set_field(self, "max_attempts", max_attempts)
        set_field(self, "delay", parse_non_negative_ns(delay, "delay") / NS_PER_SECOND)
        set_field(self, "factor", float(factor))
        set_field(self, "max_delay", parse_non_negative_ns(max_delay, "max_delay") / NS_PER_SECOND)
        set_field(self, "jitter", None if jitter is None else parse_non_negative_ns(jitter, "jitter") / NS_PER_SECOND)


def check_retry(retry: object) -> None:
    if retry is not None and not isinstance(retry, Retry):
        raise ArgumentTypeError("retry", f"retry must be a tickwheel.Retry, not {retry!r}")


def compute_retry_time_ns(
    retry: Retry, attempt: int, error: object, now_ns: int, next_occurrence_ns: int = NEVER
) -> int | None:
    """When to retry after `attempt` (from 1) failed at `now_ns`, or None if there is no retry."""
    if attempt >= retry.max_attempts or isinstance(error, GiveUp):
        return None
    retry_time_ns = now_ns + (error.delay_ns if isinstance(error, RetryAfter) else _compute_backoff_ns(retry, attempt))
    return retry_time_ns if retry_time_ns < next_occurrence_ns else None


def _compute_backoff_ns(retry: Retry, attempt: int) -> int:
    try:
        delay_seconds = min(retry.delay * retry.factor ** (attempt - 1), retry.max_delay)
    except OverflowError:
        delay_seconds = retry.max_delay if retry.delay else 0
    return parse_duration_ns(delay_seconds + random() * (delay_seconds / 10 if retry.jitter is None else retry.jitter))
