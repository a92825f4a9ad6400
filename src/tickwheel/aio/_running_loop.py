"""Looks up the running loop's driver and task. On Python 3.11, it relies on two private names of asyncio."""

from __future__ import annotations

import asyncio
import sys
import weakref
from asyncio import current_task, get_running_loop
from typing import TYPE_CHECKING, Any

from tickwheel._fork import ForkStage, register_fork_handlers
from tickwheel.aio._driver import LoopDriver

if TYPE_CHECKING:
    import cython

    from tickwheel._core.shard import TimerShard
else:
    from tickwheel._core import cython_shim as cython

if not cython.compiled:
    from tickwheel._core.scheduler_base import SchedulerBase

# In 3.11, get_running_loop() makes a system call and current_task() is Python code. Each costs more than a timer.
IS_PYTHON_311 = sys.version_info < (3, 12)
_tasks_by_loop: Any = getattr(asyncio.tasks, "_current_tasks", None)
_cached_driver_ref: Any = None


def get_running_driver() -> LoopDriver:
    """Return the driver of the running loop, creating it on first use. Raises RuntimeError if no loop is running."""
    global _cached_driver_ref
    if not (cython.compiled and IS_PYTHON_311):
        loop: Any = get_running_loop()
        try:
            return loop._tickwheel  # type: ignore[no-any-return]
        except AttributeError:
            return attach_driver(loop, loop)
    # 3.11 stores a new object in the thread state whenever a loop starts or stops. While that object is the cached
    # driver's run_token, its loop is still the running one.
    token = cython.cast(dict, PyThreadState_GetDict()).get("__asyncio_running_event_loop__")  # type: ignore[name-defined]  # noqa: F821
    driver: Any = None if _cached_driver_ref is None else _cached_driver_ref()
    if driver is None or driver.run_token is not token:
        loop = get_running_loop()
        if driver is not None:
            driver.run_token = False  # the token references its loop, and the garbage collector cannot traverse it
        driver = getattr(loop, "_tickwheel", None) or attach_driver(loop, loop)
        driver.run_token = token
        _cached_driver_ref = weakref.ref(driver)
    return driver  # type: ignore[no-any-return]


def attach_driver(loop: Any, native_timers: object) -> LoopDriver:
    """Create a driver and store it on `loop`, so that the two are freed together."""
    loop._tickwheel = driver = LoopDriver(loop, native_timers)
    return driver


def get_running_task(loop: asyncio.AbstractEventLoop) -> Any:
    return _tasks_by_loop.get(loop) if IS_PYTHON_311 else current_task(loop)


def _clear_cached_driver() -> None:
    global _cached_driver_ref
    _cached_driver_ref = None


register_fork_handlers(ForkStage.RUNNING_LOOP, after_in_child=_clear_cached_driver)


class RunningLoopScheduler(SchedulerBase):
    """Schedules on whichever event loop is running when a method is called."""

    def _get_driver(self) -> LoopDriver:
        return get_running_driver()

    def _get_thread_shard(self) -> TimerShard:
        return get_running_driver().shard
