"""The threads of one `Scheduler`, in the leader/follower pattern.

The leader waits on `alarm` and runs timers. If `max_threads` allows, one follower waits on `_watchdog_alarm`, which
the leader keeps postponing while it makes progress. If a callback blocks, the watchdog fires and the follower becomes
the leader. When the callback returns, the former leader becomes the follower, or exits if there already is one.
"""

import os
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic_ns

from tickwheel._core.driver import TimerDriver
from tickwheel._drivers.alarm import create_alarm
from tickwheel._logging import logger
from tickwheel._time.units import NEVER, NS_PER_MILLISECOND, NS_PER_SECOND

TIME_SLICE_NS = NS_PER_MILLISECOND  # the budget of one dispatch pass; the leader postpones the watchdog between passes
TAKEOVER_TIMEOUT_NS = 16 * NS_PER_MILLISECOND  # the follower takes over after 50% to 100% of this time in one pass
_EMPTY_POLL_INTERVAL_NS = NS_PER_SECOND


class TimerThreadPool:
    def __init__(self, driver: TimerDriver, max_threads: int, cpus: Collection[int] | None) -> None:
        self.alarm = create_alarm()
        self._watchdog_alarm = create_alarm() if max_threads > 1 else None
        self._driver = driver
        self._max_threads = max_threads
        self._cpus = cpus
        self._is_stopped = False
        self._stops_when_empty = False
        self.threads: set[threading.Thread] = set()
        # Guards the fields below. Only the pool's own threads acquire it.
        self._lock = threading.Lock()
        self._leader: threading.Thread | None = None
        self._has_follower = False
        self._takeover_deadline_ns = NEVER
        self._is_leader_busy = False

    def start(self) -> None:
        self._start_thread(is_leader=True)

    def stop(self) -> None:
        self._is_stopped = True
        self.alarm.set(0)
        if self._watchdog_alarm is not None:
            self._watchdog_alarm.set(0)

    def stop_when_empty(self) -> None:
        """Close the driver once it has no active timers."""
        self._stops_when_empty = True
        self.alarm.set(0)

    def join(self, get_remaining_timeout_seconds: Callable[[], float]) -> None:
        for thread in self.threads.copy():
            if thread.is_alive():
                thread.join(get_remaining_timeout_seconds())

    def reset_after_fork(self) -> None:
        """Stop the pool in a forked child. None of its threads exists there, unless a callback called fork()."""
        self._is_stopped = True
        self._lock = threading.Lock()
        self._leader = None
        if threading.current_thread() not in self.threads:
            self.alarm.close()
            if self._watchdog_alarm is not None:
                self._watchdog_alarm.close()

    def _start_thread(self, is_leader: bool) -> None:
        thread = threading.Thread(target=self._run_thread, args=(is_leader,), name="tickwheel", daemon=True)
        self.threads.add(thread)
        try:
            thread.start()
        except BaseException:
            self.threads.discard(thread)
            raise

    def _run_thread(self, is_leader: bool) -> None:
        thread = threading.current_thread()
        try:
            if self._cpus is not None:
                _pin_current_thread(self._cpus)
            if is_leader:
                with self._lock:
                    self._promote_to_leader(thread)
            while is_leader or self._wait_for_takeover(thread):
                self._run_as_leader(thread)
                is_leader = False
                with self._lock:
                    if self._is_stopped or self._has_follower:
                        self.threads.discard(thread)
                        return
                    self._has_follower = True
        finally:
            self.threads.discard(thread)
            if self._is_stopped:
                # This thread may have overwritten the zero deadline set by stop(). Set it again to wake the others.
                self.stop()

    def _promote_to_leader(self, thread: threading.Thread) -> None:
        """Make `thread` the leader, and start a new follower if allowed. The caller holds `_lock`."""
        self._leader = thread
        self._has_follower = False
        if len(self.threads) < self._max_threads and not self._is_stopped:
            try:
                self._start_thread(is_leader=False)
                self._has_follower = True
            except RuntimeError as error:
                logger.warning("cannot start a follower thread, so a blocked callback will delay timers: %s", error)

    def _wait_for_takeover(self, thread: threading.Thread) -> bool:
        """Wait as the follower. True once `thread` is the leader; False if the pool has stopped."""
        assert self._watchdog_alarm is not None
        while not self._is_stopped:
            self._watchdog_alarm.wait()
            with self._lock:
                if self._takeover_deadline_ns <= monotonic_ns() and not self._is_stopped:
                    self._arm_watchdog(NEVER)
                    if self._is_leader_busy:
                        self._promote_to_leader(thread)
                        return True
        return False

    def _arm_watchdog(self, pass_start_ns: int) -> None:
        """Cover a pass that begins at `pass_start_ns`. The caller holds `_lock`.

        The current deadline is kept while at least half the timeout remains, so one system call serves many passes.
        """
        remaining_ns = self._takeover_deadline_ns - pass_start_ns
        if self._watchdog_alarm is not None and not TAKEOVER_TIMEOUT_NS // 2 <= remaining_ns <= TAKEOVER_TIMEOUT_NS:
            self._takeover_deadline_ns = min(pass_start_ns + TAKEOVER_TIMEOUT_NS, NEVER)
            self._watchdog_alarm.set(self._takeover_deadline_ns)

    def _run_as_leader(self, thread: threading.Thread) -> None:
        """Run timers until the pool stops or the follower takes over."""
        while not self._is_stopped:
            with self._lock:
                if self._leader is not thread:
                    return
                self._is_leader_busy = True
                self._arm_watchdog(monotonic_ns())
                # Under _lock, or a former leader could suspend requests after its successor has resumed them.
                self._driver.wakeup.suspend_requests()
            try:
                self._driver.run_pass(TIME_SLICE_NS)
            except BaseException:  # logging itself failed, and the other timers must still run
                with suppress(Exception):
                    traceback.print_exc()
            with self._lock:
                if self._leader is not thread:
                    return
                wakeup_ns = self._driver.rearm()
                if wakeup_ns <= monotonic_ns():
                    continue
                self._is_leader_busy = False
                self._arm_watchdog(wakeup_ns)
            if self._stops_when_empty:
                # Poll, because cancelling the last timer does not wake this thread.
                self._driver.wakeup.request_wakeup(monotonic_ns() + _EMPTY_POLL_INTERVAL_NS)
                if not self._driver.count_pending():
                    self._driver.close()
            if not self._is_stopped:
                self.alarm.wait()


def _pin_current_thread(cpus: Collection[int]) -> None:
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:
        logger.warning("cannot pin a timer thread to cpus=%s, so it runs unpinned: %s", sorted(cpus), error)
