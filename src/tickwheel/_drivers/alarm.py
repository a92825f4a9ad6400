"""Alarms on the monotonic clock: Linux's timerfd, and a portable fallback.

An alarm is level-triggered: from its deadline until the next `set`, `wait` returns immediately. `set` takes no lock,
so any thread, signal handler or finalizer may call it.
"""

import errno
import os
import select
import sys
import time
import weakref
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from tickwheel._fork import ForkStage, register_fork_handlers
from tickwheel._time.units import NEVER, NS_PER_DAY, NS_PER_SECOND

HAS_TIMERFD = sys.platform == "linux"

_TFD_TIMER_ABSTIME = 1
_TFD_TIMER_CANCEL_ON_SET = 2


class _Libc:
    """The timerfd calls, which `os` provides only from Python 3.13. They never block, so they keep the GIL."""

    def __init__(self) -> None:
        import ctypes

        self._ctypes = ctypes
        self._library = ctypes.PyDLL(None, use_errno=True)
        self._itimerspec = ctypes.c_long * 4  # two timespecs: the interval and the expiration
        self._max_seconds = 2 ** (8 * ctypes.sizeof(ctypes.c_long) - 1) - 1

    def _check_result(self, result: int) -> int:
        if result < 0:
            error_code = self._ctypes.get_errno()
            raise OSError(error_code, f"timerfd: {os.strerror(error_code)}")
        return result

    def timerfd_create(self, clock_id: int) -> int:
        return self._check_result(self._library.timerfd_create(clock_id, os.O_NONBLOCK | os.O_CLOEXEC))

    def timerfd_settime(self, fd: int, flags: int, expiration_ns: int) -> None:
        seconds = min(expiration_ns // NS_PER_SECOND, self._max_seconds)
        itimerspec = self._itimerspec(0, 0, seconds, expiration_ns % NS_PER_SECOND)
        self._check_result(self._library.timerfd_settime(fd, flags, itimerspec, None))

    def read_wall_ns(self) -> int:
        """Read the kernel's wall clock, even while a test library has patched the `time` module."""
        timespec: Any = self._itimerspec()  # only the first timespec is used
        self._library.clock_gettime(time.CLOCK_REALTIME, timespec)
        return int(timespec[0] * NS_PER_SECOND + timespec[1])


get_libc = cache(_Libc)


class TimerFd:
    """A file descriptor that is readable once its deadline has passed.

    With `fire_on_clock_change`, it also becomes readable when the wall clock is set or the machine resumes.
    """

    _fd = -1

    def __init__(self, fire_on_clock_change: bool = False) -> None:
        self._clock_id = time.CLOCK_REALTIME if fire_on_clock_change else time.CLOCK_MONOTONIC
        self._fd = get_libc().timerfd_create(self._clock_id)
        self.set(NEVER)
        _open_timerfds.add(self)

    def fileno(self) -> int:
        return self._fd

    def set(self, deadline_ns: int) -> None:
        self._deadline_ns = deadline_ns
        if self._clock_id == time.CLOCK_MONOTONIC:
            expiration_ns = 0 if deadline_ns == NEVER else max(deadline_ns, 1)  # 0 disarms the timer
            get_libc().timerfd_settime(self._fd, _TFD_TIMER_ABSTIME, expiration_ns)
            return
        # Only an armed, absolute CLOCK_REALTIME timer is notified of clock steps, so this one is never disarmed.
        # The wall clock is read first, so that the conversion error makes the alarm early, never late.
        expiration_ns = NEVER if deadline_ns == NEVER else get_libc().read_wall_ns() - time.monotonic_ns() + deadline_ns
        try:
            get_libc().timerfd_settime(
                self._fd, _TFD_TIMER_ABSTIME | _TFD_TIMER_CANCEL_ON_SET, max(min(expiration_ns, NEVER), 1)
            )
        except OSError as error:
            if error.errno != errno.ECANCELED:
                raise
            # This call consumed the notification of a clock step. Fire now, so that the driver measures the offset.
            self.set(0)

    def _replace_after_fork(self) -> None:
        """A forked child shares the parent's kernel timer, and could disarm it. Put a new one at the same `_fd`."""
        if self._fd >= 0:
            new_fd = get_libc().timerfd_create(self._clock_id)
            os.dup2(new_fd, self._fd, inheritable=False)
            os.close(new_fd)
            self.set(self._deadline_ns)

    def close(self, _close: Any = os.close) -> None:  # bound early: __del__ may run after globals are cleared at exit
        fd, self._fd = self._fd, -1
        if fd >= 0:
            _close(fd)

    __del__ = close


_open_timerfds: weakref.WeakSet[TimerFd] = weakref.WeakSet()


def _replace_timerfds_after_fork() -> None:
    for timerfd in list(_open_timerfds):
        timerfd._replace_after_fork()


register_fork_handlers(ForkStage.ALARMS, after_in_child=_replace_timerfds_after_fork)


class EpollAlarm:
    def __init__(self) -> None:
        self._timerfd = TimerFd()
        self._clock_change_timerfd: TimerFd | None = None
        self._epoll = select.epoll()
        self._epoll.register(self._timerfd, select.EPOLLIN)
        self.set = self._timerfd.set

    def watch_clock_changes(self) -> bool:
        """Make `wait` also return when the wall clock steps. True if that is supported."""
        timerfd = TimerFd(fire_on_clock_change=True)
        self._epoll.register(timerfd, select.EPOLLIN)
        self._clock_change_timerfd = timerfd
        return True

    def wait(self) -> None:
        events = self._epoll.poll(-1, 2)
        timerfd = self._clock_change_timerfd
        if timerfd is not None and (timerfd.fileno(), select.EPOLLIN) in events:
            timerfd.set(NEVER)

    def close(self) -> None:
        self._epoll.close()
        self._timerfd.close()
        if self._clock_change_timerfd is not None:
            self._clock_change_timerfd.close()


class PortableAlarm:
    def __init__(self) -> None:
        self._deadline_ns = NEVER
        # SimpleQueue is the only synchronization primitive that is documented as re-entrant.
        self._deadline_changes: SimpleQueue[None] = SimpleQueue()

    def watch_clock_changes(self) -> bool:
        return False

    def set(self, deadline_ns: int) -> None:
        self._deadline_ns = deadline_ns
        if self._deadline_changes.empty():
            self._deadline_changes.put(None)

    def wait(self) -> None:
        while (remaining_ns := self._deadline_ns - time.monotonic_ns()) > 0:
            timeout_seconds = None if self._deadline_ns == NEVER else min(remaining_ns, NS_PER_DAY) / NS_PER_SECOND
            with suppress(Empty):
                self._deadline_changes.get(timeout=timeout_seconds)

    def close(self) -> None:
        """There is no operating system resource to release."""


def create_alarm() -> EpollAlarm | PortableAlarm:
    return EpollAlarm() if HAS_TIMERFD else PortableAlarm()
