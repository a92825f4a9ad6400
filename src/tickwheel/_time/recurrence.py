"""Recurrence rules: when a repeat's occurrences are, and how missed ones are handled."""

from random import random
from typing import Literal, NamedTuple, TypeAlias, get_args

from tickwheel._errors import ArgumentValueError
from tickwheel._time.cron import Cron, parse_cron
from tickwheel._time.durations import Duration, parse_duration_ns, parse_non_negative_ns, parse_positive_ns
from tickwheel._time.timezones import Zone
from tickwheel._time.units import NEVER

OnMissed: TypeAlias = Literal["once", "all", "skip"]

_ON_MISSED_POLICIES: dict[str, OnMissed] = {policy: policy for policy in get_args(OnMissed)}


class Recurrence(NamedTuple):
    """An immutable interval or cron rule. Callers keep the current occurrence and pass it in."""

    interval_ns: int
    cron: Cron | None
    first_ns: int | None
    align: bool
    fixed_delay: bool
    jitter_ns: int
    on_missed: OnMissed

    @property
    def follows_wall_clock(self) -> bool:
        return self.align or self.cron is not None

    def get_first_occurrence_ns(self, now_ns: int) -> int:
        """The first occurrence of a repeat declared at `now_ns`."""
        if self.cron is not None:
            return self.cron.get_next_occurrence_ns(now_ns)
        if self.align:
            earliest_ns = now_ns + (1 if self.first_ns is None else self.first_ns)
            return min(earliest_ns + -earliest_ns % self.interval_ns, NEVER)
        return min(now_ns + (self.interval_ns if self.first_ns is None else self.first_ns), NEVER)

    def get_next_occurrence_ns(self, occurrence_ns: int, ended_ns: int) -> int:
        """The occurrence after `occurrence_ns`, whose run ended at `ended_ns`."""
        if self.cron is not None:
            return self.cron.get_next_occurrence_ns(occurrence_ns)
        return min((ended_ns if self.fixed_delay else occurrence_ns) + self.interval_ns, NEVER)

    def catch_up(self, occurrence_ns: int, now_ns: int) -> tuple[int, int]:
        """The occurrence to run at `now_ns`, and the count of earlier ones missed since `occurrence_ns`."""
        if self.fixed_delay or self.on_missed == "all":
            return occurrence_ns, 0
        if self.cron is not None:
            return self.cron.catch_up(occurrence_ns, now_ns)
        missed_count = max(now_ns - occurrence_ns, 0) // self.interval_ns
        return occurrence_ns + missed_count * self.interval_ns, missed_count

    def should_skip(self, missed_count: int) -> bool:
        return missed_count > 0 and self.on_missed == "skip"

    def add_jitter(self, occurrence_ns: int) -> int:
        return min(occurrence_ns + int(random() * self.jitter_ns), NEVER) if self.jitter_ns else occurrence_ns


def create_interval_recurrence(
    interval: Duration, first: Duration | None, align: bool, fixed_delay: bool, jitter: Duration, on_missed: str
) -> Recurrence:
    if align and fixed_delay:
        raise ArgumentValueError("align", "align=True and fixed_delay=True are mutually exclusive")
    return Recurrence(
        parse_positive_ns(interval, "interval"),
        None,
        None if first is None else max(parse_duration_ns(first, "first"), 0),
        bool(align),
        bool(fixed_delay),
        parse_non_negative_ns(jitter, "jitter"),
        _parse_on_missed(on_missed),
    )


def create_cron_recurrence(expression: str, tz: Zone, jitter: Duration, on_missed: str) -> Recurrence:
    cron = parse_cron(expression, tz)
    return Recurrence(0, cron, None, False, False, parse_non_negative_ns(jitter, "jitter"), _parse_on_missed(on_missed))


def _parse_on_missed(on_missed: str) -> OnMissed:
    try:
        return _ON_MISSED_POLICIES[str(on_missed).strip().lower()]
    except KeyError:
        raise ArgumentValueError("on_missed", f"on_missed must be 'once', 'all' or 'skip', not {on_missed!r}") from None
