"""Claims and ends leases for clients that may disconnect, or resend a request whose response was lost."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import Request

from tickwheel.durable import Delivery, StoreError
from tickwheel.durable._internal import Backend, encode_json, group_receipts, schemas
from tickwheel.service._long_polls import LongPollRunner
from tickwheel.service._result_cache import ResultCache

_decode_deliveries = msgspec.json.Decoder(list[Delivery]).decode


class LeaseManager:
    def __init__(self, backend: Backend, long_polls: LongPollRunner) -> None:
        self._backend = backend
        self._long_polls = long_polls
        self._results = ResultCache()
        self._release_tasks: set[asyncio.Task[None]] = set()

    async def claim_timers(
        self,
        request: Request,
        params: schemas.ClaimRequest,
        limits_by_topic: Mapping[str, int],
        was_notified: bool = False,
        request_id: schemas.RequestId | None = None,
    ) -> list[Delivery]:
        """Deliveries that reach no connected client are released, once the claim can no longer be resent."""
        async with self._results.lock_entry(request_id) as entry:
            if entry.result:
                deliveries = await self._renew_deliveries(_decode_deliveries(entry.result), params.lease)
            else:
                arguments = limits_by_topic, params.limit, params.wait, params.lease, params.suspects, was_notified
                claim = partial(self._backend.claim, *arguments)
                deliveries = await self._long_polls.run_poll(request, params.wait, claim) or []
                if deliveries:
                    entry.result = encode_json(deliveries)
                    entry.on_discard = self._start_release
            if deliveries and not await request.is_disconnected():
                entry.on_discard = None
            return deliveries

    async def end_leases(
        self, request_id: schemas.RequestId | None, end_leases: Callable[[], Awaitable[list[str]]]
    ) -> list[str]:
        """Call `end_leases` once for `request_id`. A second call would report every receipt as stale."""
        async with self._results.lock_entry(request_id) as entry:
            entry.result = entry.result or encode_json(await end_leases())
            return msgspec.json.decode(entry.result, type=list[str])

    async def close(self) -> None:
        """Release the deliveries that reached no client."""
        self._results.clear()
        await asyncio.gather(*self._release_tasks)

    async def _renew_deliveries(self, deliveries: list[Delivery], lease: float | str) -> list[Delivery]:
        """Omits those whose lease was lost since the first response, because another worker may be running them."""
        stale_receipts = set(await self._backend.renew(group_receipts(deliveries), lease))
        return [delivery for delivery in deliveries if delivery.receipt not in stale_receipts]

    def _start_release(self, encoded_deliveries: bytes) -> None:
        task = asyncio.create_task(self._release_deliveries(_decode_deliveries(encoded_deliveries)))
        self._release_tasks.add(task)
        task.add_done_callback(self._release_tasks.discard)

    async def _release_deliveries(self, deliveries: list[Delivery]) -> None:
        with suppress(StoreError):  # the leases expire
            await self._backend.release(group_receipts(deliveries))
