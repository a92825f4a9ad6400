"""Runs `def` handlers. A thread keeps its slot while jobs are queued, so a backlog needs no thread switches."""

import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from traceback import StackSummary, extract_stack

from tickwheel.durable._client import to_failure
from tickwheel.durable._models import Delivery
from tickwheel.durable._worker.jobs import JobResult
from tickwheel.durable._worker.slots import JobSource, Slot
from tickwheel.durable._worker.supervisor import Supervisor
from tickwheel.durable._worker.thread_timeouts import ThreadTimeouts


class HandlerThreads:
    """Thread-safe. Threads are started on demand."""

    def __init__(self, pool: JobSource, supervisor: Supervisor, timeouts: ThreadTimeouts) -> None:
        self._pool = pool
        self._supervisor = supervisor
        self._timeouts = timeouts
        self._deliveries_by_thread_id: dict[int, Delivery] = {}
        self._queue: SimpleQueue[Slot | None] = SimpleQueue()  # None ends the threads
        self._lock = threading.Lock()  # guards the two counts below
        self._thread_count = 0
        self._idle_count = 0  # negative if a slot is queued for a thread that has released its own but is not yet idle

    @property
    def running_count(self) -> int:
        return len(self._deliveries_by_thread_id)

    def start(self, slot: Slot, max_thread_count: int) -> bool:
        """Pass `slot` to a thread. If none can be started, stop the worker and return False."""
        with self._lock:
            needs_thread = self._idle_count <= 0 and self._thread_count < max_thread_count
            if needs_thread:
                self._thread_count += 1
            else:
                self._idle_count -= 1
        if needs_thread:
            try:
                self._supervisor.start_thread("tickwheel-handler", self._run_thread)
            except RuntimeError as error:
                with self._lock:
                    self._thread_count -= 1
                self._supervisor.report_error(error)
                return False
        self._queue.put(slot)
        return True

    def close(self) -> None:
        self._queue.put(None)

    def get_stacks(self) -> Iterator[tuple[Delivery, StackSummary]]:
        frames = sys._current_frames()
        for thread_id, delivery in self._deliveries_by_thread_id.copy().items():
            if thread_id in frames:
                yield delivery, extract_stack(frames[thread_id])

    def _run_thread(self) -> None:
        while (slot := self._queue.get()) is not None:
            self._run_jobs(slot)
            with self._lock:
                self._idle_count += 1
        self._queue.put(None)

    def _run_jobs(self, slot: Slot) -> None:
        thread_id = threading.get_ident()
        while True:
            job = slot.job
            result: JobResult | None = None
            if self._pool.can_start(job):
                self._deliveries_by_thread_id[thread_id] = job.delivery
                try:
                    result = job.topic.handler.call(job.delivery, self._timeouts) or "done"
                except BaseException as error:  # not from the handler, whose errors `call` returns
                    self._supervisor.report_error(error)
                    result = to_failure(error)
                del self._deliveries_by_thread_id[thread_id]
            if not self._pool.finish_job(slot, result):
                return
