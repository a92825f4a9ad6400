"""Timers on the running asyncio loop: scheduling functions, drop-in sleep and timeouts, and event loops."""

from types import EllipsisType as _Unchanged

from tickwheel._core.driver import OnError, parse_max_pending
from tickwheel._time.durations import Duration, parse_non_negative_ns
from tickwheel.aio._loops import new_event_loop, new_uvloop, run
from tickwheel.aio._running_loop import RunningLoopScheduler, get_running_driver
from tickwheel.aio._timeout import Timeout, timeout, timeout_at
from tickwheel.aio._waits import sleep, wait_for

_scheduler = RunningLoopScheduler()

call_later = _scheduler.call_later
call_at = _scheduler.call_at
call_every = _scheduler.call_every
call_cron = _scheduler.call_cron
get = _scheduler.get
cancel = _scheduler.cancel
now = _scheduler.now
stats = _scheduler.stats


def configure(
    *,
    slack: Duration | _Unchanged = ...,
    max_pending: int | _Unchanged | None = ...,
    on_error: OnError | _Unchanged | None = ...,
) -> None:
    """Set options for the running loop. Omitted options keep their values."""
    driver = get_running_driver()
    slack_ns = driver.wakeup.slack_ns if slack is ... else parse_non_negative_ns(slack, "slack")
    pending_limit = driver.shard.max_pending if max_pending is ... else parse_max_pending(max_pending)
    if on_error is not ...:
        driver.set_on_error(on_error)
    driver.shard.max_pending = pending_limit
    driver.wakeup.set_slack(slack_ns)
    driver.rearm()


__all__ = [
    "Timeout",
    "call_at",
    "call_cron",
    "call_every",
    "call_later",
    "cancel",
    "configure",
    "get",
    "new_event_loop",
    "new_uvloop",
    "now",
    "run",
    "sleep",
    "stats",
    "timeout",
    "timeout_at",
    "wait_for",
]
