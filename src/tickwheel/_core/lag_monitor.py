"""Diagnoses and logs the cause when timers start very late."""

from tickwheel._core.timer import get_callback_name
from tickwheel._logging import logger
from tickwheel._time.units import NS_PER_MILLISECOND, NS_PER_MINUTE, NS_PER_SECOND

LAG_WARNING_THRESHOLD_NS = 250 * NS_PER_MILLISECOND
LAG_WARNING_INTERVAL_NS = NS_PER_MINUTE
SLOW_CALLBACK_THRESHOLD_NS = 20 * NS_PER_MILLISECOND
_OVERLOAD_RUN_COUNT = 100


class LagMonitor:
    """Remembers the slowest recent callback."""

    def __init__(self) -> None:
        self._callback_name = ""
        self._duration_ns = 0
        self._ended_ns = 0

    def record_slow_callback(self, callback: object, started_ns: int, ended_ns: int) -> None:
        duration_ns = ended_ns - started_ns
        if duration_ns > self._duration_ns or started_ns - self._ended_ns > LAG_WARNING_THRESHOLD_NS:
            self._callback_name = get_callback_name(callback)
            self._duration_ns = duration_ns
            self._ended_ns = ended_ns

    def log_warning(self, deadline_ns: int, now_ns: int, consecutive_run_count: int, uses_system_clock: bool) -> bool:
        """Log why a timer due at `deadline_ns` starts only at `now_ns`. False if no cause is known."""
        if self._duration_ns and self._ended_ns >= deadline_ns:
            cause = (
                f"the callback {self._callback_name} took {self._duration_ns / NS_PER_SECOND:.3f} s; "
                "move slow work to threads or tasks"
            )
        elif consecutive_run_count >= _OVERLOAD_RUN_COUNT:
            cause = (
                f"the slot at {deadline_ns / NS_PER_SECOND:.3f} is overloaded, with {consecutive_run_count} "
                "consecutive runs so far; spread the deadlines, for example with jitter"
            )
        elif uses_system_clock:
            cause = "the scheduler did not run in time; the process was suspended or starved, or its loop was blocked"
        else:
            return False
        logger.warning("timers are running %.3f s behind: %s", (now_ns - deadline_ns) / NS_PER_SECOND, cause)
        return True
