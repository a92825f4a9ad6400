"""Keeps a driver's alarm set to the earliest requested wakeup."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tickwheel._time.units import NEVER

if TYPE_CHECKING:
    from collections.abc import Callable

    import cython
else:
    from tickwheel._core import cython_shim as cython


class WakeupController:
    """After queueing a timer, call `request_wakeup` only if its deadline is below `rearm_threshold_ns`.

    The wakeup at `armed_deadline_ns` serves any other deadline, at most `slack_ns` late.
    """

    def __init__(self, set_alarm: Callable[[int], object], slack_ns: int) -> None:
        self.set_alarm = set_alarm
        self.slack_ns = slack_ns
        self.armed_deadline_ns = NEVER
        self.rearm_threshold_ns = NEVER

    def suspend_requests(self) -> None:
        """Call when the driver wakes. It needs no requests, because it computes the next deadline before it sleeps."""
        self.rearm_threshold_ns = -NEVER

    def resume_requests(self) -> None:
        """Call before computing the next deadline, so that a concurrent insert requests its own wakeup."""
        with cython.critical_section(self):
            self.armed_deadline_ns = NEVER
            self.rearm_threshold_ns = NEVER

    def set_slack(self, slack_ns: int) -> None:
        self.slack_ns = slack_ns

    def request_wakeup(self, deadline_ns: int) -> None:
        try:
            with cython.critical_section(self):
                if deadline_ns < self.armed_deadline_ns:
                    self.armed_deadline_ns = max(deadline_ns, 0)
                    self.rearm_threshold_ns = self.armed_deadline_ns - self.slack_ns
            self._sync_alarm()
        except BaseException:
            # Keep armed_deadline_ns. If it were reset, a request for a later deadline could delay pending timers.
            try:
                self._sync_alarm()  # succeeds if the exception came from a signal handler
            except BaseException:
                self.rearm_threshold_ns = NEVER  # the next insert retries
            raise

    def _sync_alarm(self) -> None:
        # No lock is held across the system call, so a thread may overwrite a newer deadline with a stale one. It then
        # sees that armed_deadline_ns has changed, and sets the alarm again.
        while True:
            deadline_ns = self.armed_deadline_ns
            self.set_alarm(deadline_ns)
            if deadline_ns == self.armed_deadline_ns:
                return
