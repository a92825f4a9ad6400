"""Timers for Python servers. The functions of this module use one process-wide `Scheduler`."""

from tickwheel import testing
from tickwheel._core.stats import Lateness, LevelStats, Stats
from tickwheel._core.timer import COMPILED, Timer
from tickwheel._drivers.default import node_scheduler
from tickwheel._drivers.default import shared_scheduler as _scheduler
from tickwheel._drivers.polled import Wheel
from tickwheel._drivers.threaded import Scheduler
from tickwheel._errors import ArgumentError, TooManyTimers
from tickwheel._time.durations import Duration
from tickwheel._time.instants import Instant
from tickwheel._time.retry import GiveUp, Retry, RetryAfter

__version__ = "0.1.0"

compiled = COMPILED

call_later = _scheduler.call_later
call_at = _scheduler.call_at
call_every = _scheduler.call_every
call_cron = _scheduler.call_cron
get = _scheduler.get
cancel = _scheduler.cancel
now = _scheduler.now
stats = _scheduler.stats

__all__ = [
    "ArgumentError",
    "Duration",
    "GiveUp",
    "Instant",
    "Lateness",
    "LevelStats",
    "Retry",
    "RetryAfter",
    "Scheduler",
    "Stats",
    "Timer",
    "TooManyTimers",
    "Wheel",
    "call_at",
    "call_cron",
    "call_every",
    "call_later",
    "cancel",
    "compiled",
    "get",
    "node_scheduler",
    "now",
    "stats",
    "testing",
]
