"""The current occurrence and attempt of a timer that repeats, retries or follows the wall clock.

Only the caller that marked a timer as running (`TimerShard.mark_running`) may use its state. Method arguments and
results are monotonic times.
"""

from tickwheel._core.clocks import WallClockOffset
from tickwheel._time.recurrence import Recurrence
from tickwheel._time.retry import Retry, compute_retry_time_ns
from tickwheel._time.units import NEVER, NS_PER_HOUR

NO_NEXT_RUN = -NEVER - 1  # returned instead of a deadline when the timer is finished
MAX_BACKWARD_STEP_NS = 3 * NS_PER_HOUR  # a larger backward step of the wall clock restarts the recurrence


class ScheduleState:
    """`occurrence_ns` and `due_ns` are in schedule time: wall time if `wall_clock` is set, otherwise monotonic time.

    due_ns: `occurrence_ns` plus jitter.
    offset_ns: schedule time minus monotonic time, as of the last `apply_clock_step`.
    override_deadline_ns: the deadline of a retry or a reset, which takes precedence over `due_ns`. Both are specified
        as durations, so it is a monotonic time.
    attempt: the count of attempts started for this occurrence.
    """

    __slots__ = (
        "attempt",
        "due_ns",
        "occurrence_ns",
        "offset_ns",
        "override_deadline_ns",
        "recurrence",
        "retry",
        "wall_clock",
    )

    def __init__(
        self, occurrence_ns: int, recurrence: Recurrence | None, retry: Retry | None, wall_clock: WallClockOffset | None
    ) -> None:
        self.recurrence = recurrence
        self.retry = retry
        self.wall_clock = wall_clock
        self.offset_ns = 0 if wall_clock is None else wall_clock.offset_ns
        self.attempt = 0
        self._set_occurrence(occurrence_ns)

    @property
    def follows_wall_clock(self) -> bool:
        return self.wall_clock is not None

    @property
    def runs_once(self) -> bool:
        return self.recurrence is None and self.retry is None

    def _set_occurrence(self, occurrence_ns: int) -> None:
        self.occurrence_ns = occurrence_ns
        self.due_ns = occurrence_ns if self.recurrence is None else self.recurrence.add_jitter(occurrence_ns)
        self.attempt = 0
        self.override_deadline_ns: int | None = None

    def get_deadline_ns(self) -> int:
        if self.override_deadline_ns is not None:
            return self.override_deadline_ns
        if self.due_ns >= NEVER:
            return NEVER
        return max(min(self.due_ns - self.offset_ns, NEVER), -NEVER)

    def apply_clock_step(self, now_ns: int) -> None:
        """Adopt the current offset of `wall_clock`."""
        if self.wall_clock is None:
            return
        step_ns = self.wall_clock.offset_ns - self.offset_ns
        self.offset_ns = self.wall_clock.offset_ns
        if step_ns >= -MAX_BACKWARD_STEP_NS or self.recurrence is None:
            return
        next_occurrence_ns = self.recurrence._replace(first_ns=None).get_first_occurrence_ns(now_ns + self.offset_ns)
        if self.attempt or self.override_deadline_ns is not None:
            # Keep the run, retry or reset in progress, as the occurrence that precedes next_occurrence_ns.
            self.occurrence_ns = self.due_ns = next_occurrence_ns - (self.recurrence.interval_ns or 1)
        else:
            self._set_occurrence(next_occurrence_ns)

    def apply_reset(self, deadline_ns: int) -> None:
        """Apply `Timer.reset`. A cron timer keeps following the wall clock; any other becomes monotonic."""
        if self.recurrence is None or self.recurrence.cron is None:
            self.wall_clock = None
            self.offset_ns = 0
        self.occurrence_ns = self.due_ns = deadline_ns + self.offset_ns
        self.override_deadline_ns = deadline_ns
        if self.recurrence is not None:
            self.attempt = 0

    def begin_attempt(self, now_ns: int) -> int | None:
        """Return the count of missed occurrences, or None if the timer must wait for `get_deadline_ns()` instead."""
        self.apply_clock_step(now_ns)
        if self.get_deadline_ns() > now_ns:
            return None
        missed_count = 0
        recurrence = self.recurrence
        if recurrence is not None:
            schedule_now_ns = now_ns + self.offset_ns
            if self.attempt:
                next_occurrence_ns = recurrence.get_next_occurrence_ns(self.occurrence_ns, schedule_now_ns)
                if next_occurrence_ns <= schedule_now_ns:  # the next occurrence is due, and supersedes this retry
                    self._set_occurrence(next_occurrence_ns)
                    return None
            else:
                jitter_ns = self.due_ns - self.occurrence_ns
                self.occurrence_ns, missed_count = recurrence.catch_up(self.occurrence_ns, schedule_now_ns - jitter_ns)
            if recurrence.should_skip(missed_count):
                self._set_occurrence(recurrence.get_next_occurrence_ns(self.occurrence_ns, schedule_now_ns))
                return None
        self.attempt += 1
        return missed_count

    def end_attempt(self, error: BaseException | None, now_ns: int) -> int:
        """Return the deadline of the retry or of the next occurrence, or NO_NEXT_RUN."""
        self.apply_clock_step(now_ns)
        schedule_now_ns = now_ns + self.offset_ns
        if self.recurrence is None:
            next_occurrence_ns = NEVER
        else:
            next_occurrence_ns = self.recurrence.get_next_occurrence_ns(self.occurrence_ns, schedule_now_ns)
        if error is None:
            self.attempt = 0  # a one-shot timer runs again if its callback reset it
        elif self.retry is not None:
            retry_time_ns = compute_retry_time_ns(self.retry, self.attempt, error, schedule_now_ns, next_occurrence_ns)
            if retry_time_ns is not None:
                self.override_deadline_ns = retry_time_ns - self.offset_ns
                return self.override_deadline_ns
        if self.recurrence is None:
            return NO_NEXT_RUN
        self._set_occurrence(next_occurrence_ns)
        return self.get_deadline_ns()
