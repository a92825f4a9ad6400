"""The latest result of each client's slot, so that a request that is resent with the same id takes effect once."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tickwheel._errors import ArgumentValueError
from tickwheel.durable._internal import schemas

RETENTION_SECONDS = 10  # longer than the Python client resends a request
MAX_CACHE_BYTES = 64 * 2**20
ENTRY_OVERHEAD_BYTES = 1024


@dataclass(slots=True)
class CacheEntry:
    sequence: int
    result: bytes = b""  # JSON; empty until the request has been executed
    on_discard: Callable[[bytes], object] | None = None  # receives `result`

    def discard(self) -> None:
        if self.on_discard is not None:
            self.on_discard(self.result)


class ResultCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[CacheEntry, asyncio.TimerHandle]] = OrderedDict()  # oldest first
        self._unlock_events: dict[str, asyncio.Event] = {}  # for the locked slots, which are not in `_entries`
        self._byte_count = 0

    @asynccontextmanager
    async def lock_entry(self, request_id: schemas.RequestId | None) -> AsyncIterator[CacheEntry]:
        """Wait for the slot's request in flight, and yield the entry of `request_id`. For None, it is not kept."""
        if request_id is None:
            entry = CacheEntry(0)
            try:
                yield entry
            finally:
                entry.discard()
            return
        slot = request_id.slot
        while unlock_event := self._unlock_events.get(slot):
            await unlock_event.wait()
        entry = self._take_entry(slot, request_id.sequence)
        self._unlock_events[slot] = asyncio.Event()
        try:
            yield entry
        finally:
            self._unlock_events.pop(slot).set()
            self._insert_entry(slot, entry)

    def clear(self) -> None:
        for slot in list(self._entries):
            self._discard_entry(slot)

    def _take_entry(self, slot: str, sequence: int) -> CacheEntry:
        if slot in self._entries:
            latest_sequence = self._entries[slot][0].sequence
            if sequence == latest_sequence:
                return self._remove_entry(slot)
            if sequence < latest_sequence:
                raise ArgumentValueError(
                    "request_id.sequence", f"sequence must be at least {latest_sequence} in this slot, not {sequence}"
                )
            self._discard_entry(slot)
        return CacheEntry(sequence)

    def _insert_entry(self, slot: str, entry: CacheEntry) -> None:
        self._entries[slot] = entry, asyncio.get_running_loop().call_later(RETENTION_SECONDS, self._discard_entry, slot)
        self._byte_count += len(entry.result) + ENTRY_OVERHEAD_BYTES
        if len(entry.result) + ENTRY_OVERHEAD_BYTES > MAX_CACHE_BYTES:  # evicting the others would not make it fit
            self._discard_entry(slot)
        while self._byte_count > MAX_CACHE_BYTES:
            self._discard_entry(next(iter(self._entries)))

    def _remove_entry(self, slot: str) -> CacheEntry:
        entry, expiry_timer = self._entries.pop(slot)
        expiry_timer.cancel()
        self._byte_count -= len(entry.result) + ENTRY_OVERHEAD_BYTES
        return entry

    def _discard_entry(self, slot: str) -> None:
        self._remove_entry(slot).discard()
