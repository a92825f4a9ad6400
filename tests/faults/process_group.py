"""Runs producer and worker processes on one store, and checks the delivery guarantees against their event logs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until
from tickwheel.durable import Timers

PROCESS_SCRIPT = Path(__file__).with_name("fault_test_process.py")


class ProcessGroup:
    """Kills all of its processes on exit. `fault_test_process.py` documents the roles and the events."""

    def __init__(self, store, log_directory, lease_seconds=1):
        self.store = store
        self.log_directory = log_directory
        self.lease_seconds = lease_seconds
        self.processes = []

    def start(self, role):
        command = [sys.executable, PROCESS_SCRIPT, role, self.store, self.log_directory, str(self.lease_seconds)]
        process = subprocess.Popen(command, process_group=0)
        process.role = role
        self.processes.append(process)
        return process

    def kill(self, process):
        """Send SIGKILL to `process` and to any child that it has forked."""
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def read_events(self, event_name):
        """Return the fields of every `event_name` event that any process has logged."""
        events = []
        for log_path in self.log_directory.glob("*.events"):
            complete_lines = log_path.read_text().split("\n")[:-1]
            events += [fields for name, *fields in map(str.split, complete_lines) if name == event_name]
        return events

    def wait_for_progress(self, count=150):
        """Wait for `count` more "accepted" events, and then for `count` more "ran" events."""
        self._wait_for_new_events("accepted", count)
        self._wait_for_new_events("ran", count)

    def start_load(self, worker_count=2):
        """Start the workers and one producer, wait until timers are being delivered, and return (workers, producer)."""
        workers = [self.start("worker") for _ in range(worker_count)]
        producer = self.start("producer")
        wait_until(lambda: len(self.read_events("ready")) >= worker_count)
        self.wait_for_progress(50)
        return workers, producer

    def drain_and_verify(self, *, had_failures=True):
        """Kill the producers, wait until the topic is empty, check the event logs, and return the redelivery count.

        Pass `had_failures=False` if no worker or server was killed, and no lease can have expired.
        """
        for process in self.processes:
            if process.role == "producer":
                self.kill(process)
        with Timers(self.store) as timers:
            wait_until(lambda: not list(timers.list("t")), timeout_seconds=60)
        if not had_failures:
            self._stop_workers()  # a cancelled timer is not listed, although a worker has yet to run it

        runs = self.read_events("ran")
        delivered_keys = {key for key, *_ in runs}
        # cancel() deletes a claimed timer too, although it returns False. If the worker then dies or loses its lease
        # before the handler starts, nothing redelivers that timer.
        exempt_keys = self._read_keys("cancelling")
        if not had_failures:
            exempt_keys -= self._read_keys("too_late")
        lost_keys = self._read_keys("accepted") - exempt_keys - delivered_keys
        assert not lost_keys, f"accepted but never delivered: {lost_keys}"
        early_keys = {key for key, _, was_due, _ in runs if was_due != "True"}
        assert not early_keys, f"delivered before the due time: {early_keys}"
        delivered_cancelled_keys = self._read_keys("cancelled") & delivered_keys
        assert not delivered_cancelled_keys, f"delivered although cancel() returned True: {delivered_cancelled_keys}"
        delivery_ids = {delivery_id for *_, delivery_id in runs}
        assert len(delivery_ids) == len(delivered_keys), "expected one delivery.id per key, across all attempts"
        return len(runs) - len(delivered_keys)

    def _stop_workers(self):
        workers = [process for process in self.processes if process.role == "worker"]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait(60)

    def _read_keys(self, event_name):
        return {key for (key,) in self.read_events(event_name)}

    def _wait_for_new_events(self, event_name, count):
        expected_count = len(self.read_events(event_name)) + count
        wait_until(lambda: len(self.read_events(event_name)) >= expected_count, timeout_seconds=60)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self.processes:
            self.kill(process)
