"""Runs each delivery of an `async def` handler in a task of its own.

A task's last step creates the next task of its slot. That costs about half as much as a done callback would.
"""

import asyncio
from collections.abc import Callable, Iterator
from traceback import StackSummary
from typing import Any

from tickwheel.durable._client import to_failure
from tickwheel.durable._models import Delivery, Failure
from tickwheel.durable._worker.jobs import JobResult
from tickwheel.durable._worker.slots import JobSource, Slot
from tickwheel.durable._worker.supervisor import Supervisor

PROGRAM_EXIT_FAILURE = Failure("the program exited while the handler was running")
CHECK_INTERVAL_SECONDS = 1.0


class HandlerTasks:
    """The public methods are thread-safe. `loop` is None only if there is no `async def` handler."""

    def __init__(self, pool: JobSource, supervisor: Supervisor, loop: asyncio.AbstractEventLoop | None) -> None:
        self._pool = pool
        self._supervisor = supervisor
        self._loop = loop
        self._tasks: dict[Slot, asyncio.Task[None] | None] = {}  # None until the loop has created the task
        self._started_slots: set[Slot] = set()

    def start(self, slots: list[Slot]) -> None:
        self._tasks.update(dict.fromkeys(slots))
        self._call_on_loop(self._create_tasks, slots)

    def cancel(self) -> None:
        if self._tasks:
            self._call_on_loop(self._cancel_started_tasks)

    def get_stacks(self) -> Iterator[tuple[Delivery, StackSummary]]:
        for slot, task in self._tasks.copy().items():
            if task is not None and slot in self._started_slots:
                yield slot.job.delivery, _extract_task_stack(task)

    async def supervise(self) -> None:
        """Run on the runtime's loop. An event loop has no hook that reports its closing, so this polls."""
        while self._loop is not None:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            self._end_orphaned_jobs()

    def _end_orphaned_jobs(self) -> None:
        """End the jobs whose loop is closed, or whose task the application cancelled before its first step."""
        assert self._loop is not None
        is_loop_closed = self._loop.is_closed()
        if is_loop_closed:
            self._supervisor.report_error(RuntimeError("the event loop of the async def handlers was closed"))
        for slot, task in self._tasks.copy().items():
            if is_loop_closed or (task is not None and task.done() and self._tasks.get(slot) is task):
                del self._tasks[slot]
                result = PROGRAM_EXIT_FAILURE if slot in self._started_slots else None
                self._started_slots.discard(slot)
                if self._pool.finish_job(slot, result):
                    self.start([slot])

    def _call_on_loop(self, function: Callable[..., None], *args: object) -> None:
        assert self._loop is not None
        try:
            self._loop.call_soon_threadsafe(function, *args)
        except RuntimeError:
            self._supervisor.call_soon_threadsafe(self._end_orphaned_jobs)

    def _create_tasks(self, slots: list[Slot]) -> None:
        try:
            for slot in slots:
                self._create_task(slot)
        except Exception as error:
            self._supervisor.report_error(error)

    def _create_task(self, slot: Slot) -> None:
        """Bypasses the loop's task factory: an eager one would make the chain of tasks a recursion."""
        context = slot.job.topic.handler.context.copy()
        self._tasks[slot] = asyncio.Task(self._run_job(slot), loop=self._loop, context=context)

    async def _run_job(self, slot: Slot) -> None:
        job = slot.job
        result: JobResult | None = None
        if self._pool.can_start(job):
            self._started_slots.add(slot)
            try:
                result = await job.topic.handler.call_async(job.delivery) or "done"
            except (SystemExit, KeyboardInterrupt):
                if task := asyncio.current_task():
                    task.add_done_callback(asyncio.Task.exception)  # the loop raises it, so it need not be logged
                self._finish_job(slot, PROGRAM_EXIT_FAILURE)
                raise
            except Exception as error:  # not from the handler, whose errors `call_async` returns
                self._supervisor.report_error(error)
                result = to_failure(error)
        self._finish_job(slot, result)

    def _finish_job(self, slot: Slot, result: JobResult | None) -> None:
        self._started_slots.discard(slot)
        del self._tasks[slot]
        try:
            if self._pool.finish_job(slot, result):
                self._create_task(slot)
        except Exception as error:
            self._supervisor.report_error(error)

    def _cancel_started_tasks(self) -> None:
        for slot in self._started_slots.copy():
            if task := self._tasks.get(slot):
                task.cancel("the worker was stopped")


def _extract_task_stack(task: asyncio.Task[None]) -> StackSummary:
    """`Task.get_stack` returns only the outermost frame of a suspended coroutine."""
    frames = []
    awaitable: Any = task.get_coro()
    while awaitable is not None:
        if (frame := getattr(awaitable, "cr_frame", None)) is not None:
            frames.append((frame, frame.f_lineno))
        awaitable = getattr(awaitable, "cr_await", None)
    return StackSummary.extract(frames)
