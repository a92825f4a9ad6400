"""Records what producers were told and what handlers ran, and finds the violations of the delivery guarantees.

Times are from `time.time()`, which the stores on this machine also use. The calls on one key must be sequential.
"""

import math
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from tickwheel import Retry

CLOCK_RESOLUTION_SECONDS = 2e-6  # a store truncates both its time and a delay to microseconds


class PlannedFailure(Exception):
    pass


class DueChange(NamedTuple):
    """A `schedule` or `reset`, which took effect between its start and its end. An unknown outcome has no end."""

    start_seconds: float
    end_seconds: float
    delay_seconds: float


@dataclass
class Run:
    start_seconds: float
    attempt: int
    end_seconds: float = math.inf


@dataclass
class Timer:
    """The one-shot of one `schedule` call."""

    topic: str
    key: str
    run_seconds: float = 0
    failure_count: int = 0  # its handler raises in this many runs, and then succeeds
    must_succeed: bool = False  # it was accepted, and no later call may have replaced or cancelled it
    cancel_result: bool | None = None
    cancel_end_seconds: float = math.inf
    due_changes: list[DueChange] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def has_succeeded(self):
        return len(self.runs) > self.failure_count

    def is_early(self, run):
        """The run is bound by the last change that had ended, or else by one that was in flight."""
        changes = [change for change in self.due_changes if change.start_seconds <= run.start_seconds]
        ended_count = sum(change.end_seconds <= run.start_seconds for change in changes)
        due_seconds = min(change.start_seconds + change.delay_seconds for change in changes[max(ended_count - 1, 0) :])
        return run.start_seconds < due_seconds - CLOCK_RESOLUTION_SECONDS

    def is_misreported(self):
        if self.cancel_result:
            return self.has_succeeded() or any(run.start_seconds > self.cancel_end_seconds for run in self.runs)
        return self.cancel_result is False and not self.runs


class History:
    """Each coroutine makes one call on an asyncio `client`. If that raises, its outcome is recorded as unknown."""

    def __init__(self):
        self.timers = []  # a timer's payload is its index
        self.incomplete_scans = []  # for each, the keys that existed throughout but were not returned
        self.scan_count = 0

    async def schedule(self, client, timer, delay_seconds, replaced_timer=None):
        if replaced_timer:
            replaced_timer.must_succeed = False
        self.timers.append(timer)
        payload = len(self.timers) - 1
        with self._record_due_change(timer, delay_seconds):
            await client.schedule(timer.topic, payload, key=timer.key, delay=delay_seconds, retry=Retry(delay=0.01))
        timer.must_succeed = True

    async def reset(self, client, timer, delay_seconds):
        with self._record_due_change(timer, delay_seconds):
            was_reset = await client.reset(timer.topic, timer.key, delay=delay_seconds)
        if not was_reset:
            timer.due_changes.pop()

    async def cancel(self, client, timer):
        timer.must_succeed = False
        timer.cancel_result = await client.cancel(timer.topic, timer.key)
        timer.cancel_end_seconds = time.time()

    @contextmanager
    def _record_due_change(self, timer, delay_seconds):
        timer.due_changes.append(DueChange(time.time(), math.inf, delay_seconds))
        yield
        timer.due_changes[-1] = timer.due_changes[-1]._replace(end_seconds=time.time())

    @contextmanager
    def record_run(self, delivery):
        """Wraps a handler's body, and yields how many seconds that should take."""
        run = Run(time.time(), delivery.attempt)
        timer = self.timers[delivery.payload]
        timer.runs.append(run)
        yield timer.run_seconds
        run.end_seconds = time.time()
        if not timer.has_succeeded():
            raise PlannedFailure

    def record_scan(self, scanned_keys, expected_keys):
        self.scan_count += 1
        if missing_keys := expected_keys - set(scanned_keys):
            self.incomplete_scans.append(missing_keys)

    def find_violations(self):
        """Call this once the store is drained. Returns the evidence for each type of violation that occurred."""
        violations = {
            "lost": [timer for timer in self.timers if timer.must_succeed and not timer.has_succeeded()],
            "early": [timer for timer in self.timers if any(map(timer.is_early, timer.runs))],
            "overlapping": self._find_overlapping_runs(),
            "misreported": [timer for timer in self.timers if timer.is_misreported()],
            "redelivered": [timer for timer in self.timers if len(timer.runs) > timer.failure_count + 1],
            "incomplete scan": self.incomplete_scans,
        }
        return {name: evidence for name, evidence in violations.items() if evidence}

    def _find_overlapping_runs(self):
        runs_by_key = defaultdict(list)
        for timer in self.timers:
            runs_by_key[timer.topic, timer.key] += timer.runs
        return [
            (key, earlier, later)
            for key, runs in runs_by_key.items()
            for earlier, later in pairwise(sorted(runs, key=lambda run: run.start_seconds))
            if later.start_seconds < earlier.end_seconds
        ]
