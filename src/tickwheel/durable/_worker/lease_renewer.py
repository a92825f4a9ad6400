"""Renews the lease of each claimed delivery, so that a handler may run for longer than one lease.

It has its own thread and makes one blocking call for each renewal. Behind CPU-bound handlers, every acquisition of the
GIL takes a switch interval for each of them, and an event loop would need many more acquisitions.
"""

import threading
from contextlib import suppress
from time import monotonic

from tickwheel.durable._backend.protocol import Backend
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._errors import StoreError
from tickwheel.durable._receipt import ONE_SHOT_FLAG, format_receipt_prefix, group_receipts
from tickwheel.durable._worker.health import RETRY_INTERVAL_SECONDS, StoreHealth
from tickwheel.durable._worker.jobs import Job
from tickwheel.durable._worker.supervisor import Supervisor

RENEWALS_PER_LEASE = 3
# Well-formed, but not that of any lease. Unlike an empty renewal, it does all the setup of a real one on every backend:
# on SQLite, configuring the connection for writes and preparing the statement take many acquisitions of the GIL.
PLACEHOLDER_RECEIPTS = {"tickwheel": [format_receipt_prefix(1 << 46) + ONE_SHOT_FLAG + "placeholder"]}


class LeaseRenewer:
    def __init__(self, backend: Backend, supervisor: Supervisor, health: StoreHealth, lease_seconds: float) -> None:
        self.jobs: dict[str, Job] = {}  # by receipt. Only the runtime's event loop adds and removes them.
        self.lease_seconds = lease_seconds
        self._interval_seconds = lease_seconds / RENEWALS_PER_LEASE
        self._async_backend = backend
        self._blocking_backend = backend.with_blocking_mode(blocking=True)
        self._supervisor = supervisor
        self._health = health
        self._stop_requested = threading.Event()

    def run(self) -> None:
        """The interval is measured between the starts of renewals, so a slow one does not postpone the next."""
        next_renewal_seconds = monotonic() + self._interval_seconds
        # Connect before handlers compete for the GIL. If the cause of an error persists, a renewal will report it.
        with suppress(Exception):
            run_sync(self._blocking_backend.renew(PLACEHOLDER_RECEIPTS, self.lease_seconds))
        while not self._stop_requested.wait(next_renewal_seconds - monotonic()):
            next_renewal_seconds = monotonic() + self._interval_seconds
            try:
                run_sync(self._renew_leases(self._blocking_backend, self.jobs.copy()))
            except StoreError as error:
                self._health.record_failure("renew", error)
                next_renewal_seconds = min(next_renewal_seconds, monotonic() + RETRY_INTERVAL_SECONDS)
            except Exception as error:
                if not self._stop_requested.is_set():  # afterwards, the application may close the client
                    self._supervisor.report_error(error)  # running handlers need their leases until the worker stops
            else:
                self._health.record_success("renew")

    def stop(self) -> None:
        self._stop_requested.set()

    async def renew_if_expiring(self, receipts: list[str]) -> None:
        """Renew the leases that may not last until the next periodic renewal. Call it on the runtime's event loop."""
        cutoff_seconds = monotonic() + self._interval_seconds
        jobs = {
            receipt: job for receipt in receipts if (job := self.jobs[receipt]).lease_deadline_seconds < cutoff_seconds
        }
        await self._renew_leases(self._async_backend, jobs)

    async def _renew_leases(self, backend: Backend, jobs: dict[str, Job]) -> None:
        if jobs:
            lease_deadline_seconds = monotonic() + self.lease_seconds
            receipts = group_receipts([job.delivery for job in jobs.values()])
            stale_receipts = set(await backend.renew(receipts, self.lease_seconds))
            for receipt, job in jobs.items():
                job.lease_deadline_seconds = 0.0 if receipt in stale_receipts else lease_deadline_seconds
