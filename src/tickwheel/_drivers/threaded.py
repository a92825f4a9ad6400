"""`Scheduler`: runs timers on background threads, and handles fork, interpreter exit and garbage collection."""

from __future__ import annotations

import atexit
import math
import os
import reprlib
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING

from tickwheel._core.cython_shim import in_critical_section
from tickwheel._core.driver import OnError, TimerDriver
from tickwheel._core.geometry import DEFAULT_SLOTS, DEFAULT_TICK_SECONDS, parse_geometry
from tickwheel._core.timer import COMPILED, Timer
from tickwheel._drivers.closable import ClosableScheduler
from tickwheel._drivers.manual_clock import ManualClock, check_clock, register_driver
from tickwheel._drivers.thread_pool import TimerThreadPool
from tickwheel._errors import ArgumentTypeError, ArgumentValueError
from tickwheel._fork import ForkStage, register_fork_handlers
from tickwheel._logging import logger
from tickwheel._time.durations import Duration, parse_non_negative_ns

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from concurrent.futures import Executor, Future

DEFAULT_SLACK_SECONDS = 0.0005
_MAX_SHARDS = 8
_EXIT_TIMEOUT_SECONDS = 1.0


class _ThreadedDriver(TimerDriver):
    """Starts its thread pool when the first wakeup is requested."""

    def configure(self, max_threads: int, executor: Executor | None, cpus: frozenset[int] | None) -> None:
        self._max_threads = max_threads
        self._executor = executor
        self._cpus = cpus
        self._has_logged_rejection = False
        self._inherited_shards: list[object] = []
        self.uses_executor = executor is not None
        self._reset_thread_state()
        _live_drivers.add(self)

    def _reset_thread_state(self) -> None:
        for shard in self.shards:
            shard.disable_gc_tracking = True
        self._pool: TimerThreadPool | None = None
        # A once flag, set with the atomic dict.setdefault(). A signal handler could deadlock on a lock.
        self._start_guard: dict[str, object] = {}
        self._needs_clock_watch = False
        self._job_locks: dict[int, threading.Lock] = {}  # by thread id; each is held while an executor job runs

    def set_alarm(self, deadline_ns: int) -> None:
        pool = self._pool
        if pool is not None:
            pool.alarm.set(deadline_ns)
        elif not self.shard.closed and not sys.is_finalizing():
            self._start_pool()

    def _start_pool(self) -> None:
        token = object()
        try:
            if self._start_guard.setdefault("owner", token) is not token:
                return  # another caller is starting the pool, whose first pass will see every timer
            self._pool = pool = TimerThreadPool(self, self._max_threads, self._cpus)
            pool.start()
        except BaseException:
            if self._start_guard.get("owner") is token:
                if self._pool is not None:
                    self._pool.stop()  # after a KeyboardInterrupt, its thread may be running
                self._pool = None
                self._start_guard.clear()
            raise
        if self.shard.closed:  # a concurrent close() may have seen no pool
            pool.stop()

    def watch_clock_changes(self) -> None:
        self._needs_clock_watch = True  # the leader subscribes, in rearm()
        self.wakeup.request_wakeup(0)

    def rearm(self) -> int:
        pool = self._pool
        if self._needs_clock_watch and pool is not None:
            self._needs_clock_watch = False
            try:
                self.polls_wall_clock = self.polls_wall_clock and not pool.alarm.watch_clock_changes()
            except OSError as error:
                logger.warning("cannot subscribe to wall clock steps, so they are polled every second: %s", error)
        return super().rearm()

    def should_propagate(self, timer: Timer, error: BaseException) -> bool:
        return False

    def submit_to_executor(self) -> None:
        assert self._executor is not None
        try:
            self._executor.submit(self._run_executor_job).add_done_callback(self._run_job_if_cancelled)
        except Exception as error:
            if not self._has_logged_rejection:
                logger.error("the executor refused a timer, which runs on the scheduler's thread instead: %s", error)
            self._has_logged_rejection = True
            self._run_executor_job()

    def _run_job_if_cancelled(self, future: Future[None]) -> None:
        if future.cancelled():  # by executor.shutdown(cancel_futures=True)
            self._run_executor_job()

    def _run_executor_job(self) -> None:
        job_locks = self._job_locks  # the attribute is replaced if the callback forks
        job_lock = threading.Lock()
        with job_lock:
            job_locks[threading.get_ident()] = job_lock
            try:
                self.run_from_executor_queue()
            finally:
                job_locks.pop(threading.get_ident(), None)

    def close(self) -> int:
        cancelled_count = super().close()
        if self._pool is not None:
            self._pool.stop()
        return cancelled_count

    def join(self, deadline_seconds: float) -> bool:
        """Wait for running callbacks. False, without waiting, if there is no pool or waiting could deadlock."""

        def get_remaining_timeout_seconds() -> float:
            return min(max(deadline_seconds - time.monotonic(), 0), threading.TIMEOUT_MAX)

        pool = self._pool
        if pool is None or in_critical_section() or sys.is_finalizing():
            return False
        if threading.current_thread() in pool.threads or threading.get_ident() in self._job_locks:
            return False
        pool.join(get_remaining_timeout_seconds)
        for job_lock in self._job_locks.copy().values():
            if job_lock.acquire(timeout=get_remaining_timeout_seconds()):
                job_lock.release()
        return True

    def release_pool(self) -> None:
        """The pool's descriptors close with its last reference, and so never while a thread is in `set_alarm`."""
        self._pool = None

    def stop_when_empty(self) -> None:
        """The finalizer of the `Scheduler`. No timer can be added any more, but the pending ones still run."""
        if self._pool is not None:
            self._pool.stop_when_empty()

    def reset_after_fork(self) -> None:
        self.reset_locks_after_fork()
        if self._pool is not None:
            self._pool.reset_after_fork()
        if not self.shard.closed:
            # Keep the parent's timers alive: freeing them would run their finalizers here, and copy their pages.
            self._inherited_shards.append(self.shards)
            for shard in self.shards:
                shard.abandon_after_fork()
            self.reset_state(None, self.shard.max_pending, self.wakeup.slack_ns, len(self.shards))
        self.uses_executor = False  # the executor's threads exist only in the parent
        self._reset_thread_state()

    def stop_at_exit(self, deadline_seconds: float) -> None:
        """Wait for callbacks: a daemon thread frozen inside one may hold a lock that interpreter shutdown needs."""
        if self._pool is not None:
            self._pool.stop()
            self.join(deadline_seconds)


class Scheduler(ClosableScheduler):
    """A thread-safe scheduler whose callbacks run on a background thread, which starts on first use.

    slack: the maximum time by which a timer may be delayed to share a wakeup with others.
    threads: the maximum thread count. Above 1, another thread takes over while a callback blocks.
    executor: a thread pool that runs the callbacks. The caller remains responsible for shutting it down.
    cpus: the CPUs to which the scheduler's own threads are pinned.
    """

    def __init__(
        self,
        tick: Duration = DEFAULT_TICK_SECONDS,
        slots: Sequence[int] = DEFAULT_SLOTS,
        clock: ManualClock | None = None,
        max_pending: int | None = None,
        on_error: OnError | None = None,
        *,
        slack: Duration = DEFAULT_SLACK_SECONDS,
        threads: int = 1,
        executor: Executor | None = None,
        cpus: Iterable[int] | None = None,
    ) -> None:
        check_clock(clock)
        _check_executor(executor)
        if type(threads) is not int or threads < 1:
            raise ArgumentValueError("threads", f"threads must be a positive integer, not {reprlib.repr(threads)}")
        cpu_set = None if cpus is None else _parse_cpus(cpus)
        slack_ns = parse_non_negative_ns(slack, "slack")
        geometry = parse_geometry(tick, slots)
        if clock is not None:
            self._driver = TimerDriver(geometry, clock, max_pending, on_error)
            register_driver(clock, self._driver)
            return
        shard_count = _choose_shard_count(max_pending)
        self._driver = driver = _ThreadedDriver(geometry, None, max_pending, on_error, slack_ns, shard_count)
        driver.configure(threads, executor, cpu_set)
        weakref.finalize(self, driver.stop_when_empty).atexit = False

    def close(self) -> int:
        """Cancel the pending timers, and return the count. Waits for running callbacks, unless called from one."""
        cancelled_count = super().close()
        if isinstance(self._driver, _ThreadedDriver) and self._driver.join(math.inf):
            self._driver.release_pool()
        return cancelled_count


def _choose_shard_count(max_pending: int | None) -> int:
    """Sharding helps only compiled code without a GIL. `max_pending` is per shard, so a limit needs one shard."""
    is_gil_enabled = getattr(sys, "_is_gil_enabled", lambda: True)()
    if not COMPILED or is_gil_enabled or max_pending is not None:
        return 1
    return min(os.cpu_count() or 1, _MAX_SHARDS)


def _check_executor(executor: Executor | None) -> None:
    if executor is None:
        return
    from concurrent.futures import ProcessPoolExecutor

    if not hasattr(executor, "submit") or isinstance(executor, ProcessPoolExecutor):
        raise ArgumentTypeError(
            "executor",
            f"executor must run callbacks on threads of this process, as ThreadPoolExecutor does, not {executor!r}",
        )


def _parse_cpus(cpus: Iterable[int]) -> frozenset[int]:
    if not hasattr(os, "sched_setaffinity"):
        raise ArgumentValueError("cpus", "cpus is not supported on this platform, which has no os.sched_setaffinity")
    cpu_set = frozenset(cpus)
    if not cpu_set or not cpu_set <= set(range(os.cpu_count() or 1)) | os.sched_getaffinity(0):
        raise ArgumentValueError(
            "cpus",
            f"cpus must be a non-empty subset of this machine's {os.cpu_count()} CPUs, numbered from 0, "
            f"not {reprlib.repr(set(cpu_set))}",
        )
    return cpu_set


_live_drivers: weakref.WeakSet[_ThreadedDriver] = weakref.WeakSet()


def _reset_drivers_after_fork() -> None:
    for driver in list(_live_drivers):
        driver.reset_after_fork()


@atexit.register
def _stop_drivers_at_exit() -> None:
    deadline_seconds = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for driver in list(_live_drivers):
        driver.stop_at_exit(deadline_seconds)


register_fork_handlers(ForkStage.SCHEDULERS, after_in_child=_reset_drivers_after_fork)
