"""Implements `Store` and `Connection` for Redis."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tickwheel._fork import ForkDetector, keep_inherited
from tickwheel.durable._stores.protocol import OnDue, Operation, Purpose, TransactionMode
from tickwheel.durable._stores.redis.config import parse_url
from tickwheel.durable._stores.redis.errors import LayoutChangedError
from tickwheel.durable._stores.redis.layout import LayoutLoader
from tickwheel.durable._stores.redis.notifications import listen_for_notifications
from tickwheel.durable._stores.redis.pipeline import PipelineExecutor
from tickwheel.durable._stores.redis.schema import get_shard_indexes
from tickwheel.durable._stores.redis.script_runner import ScriptRunner
from tickwheel.durable._stores.redis.session import RedisSession
from tickwheel.durable._stores.redis.topology import Topology, get_primary


class RedisStore:
    supports_asyncio = True
    prefers_sorted_keys = False

    def __init__(self, url: str, create: bool) -> None:
        config = parse_url(url)
        self._topology = Topology(config)
        self._layout_loader = LayoutLoader(config, create)

    def select_connection(self, purpose: Purpose) -> Hashable:
        return purpose

    def locate_keys(self, keys: Sequence[str]) -> Sequence[Hashable] | None:
        slot_map = self._topology.slot_map
        if len(slot_map.range_primaries) < 2:
            return None
        shards = self._layout_loader.layout.shards
        shard_indexes = get_shard_indexes(keys, len(shards))
        primary_by_shard = {index: get_primary(slot_map, shards[index].slot) for index in set(shard_indexes)}
        return [primary_by_shard[index] for index in shard_indexes]

    def create_connection(self, blocking: bool) -> "RedisConnection":
        return RedisConnection(self._topology, self._layout_loader, blocking)

    async def listen(self, on_due: OnDue, request_poll: Callable[[], None]) -> None:
        await listen_for_notifications(self._topology, self._layout_loader, on_due, request_poll)


class RedisConnection:
    """Has a socket for each primary that it has used. A session is not a transaction: each script is atomic."""

    def __init__(self, topology: Topology, layout_loader: LayoutLoader, blocking: bool) -> None:
        self._topology = topology
        self._layout_loader = layout_loader
        self._blocking = blocking
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        """Create what a forked child must not share with its parent."""
        self._fork_detector = ForkDetector()
        self._executor = PipelineExecutor(self._topology, self._blocking)
        self._runner = ScriptRunner(self._executor, self._layout_loader)
        self._session = RedisSession(self._runner)

    async def run_in_session(
        self, mode: TransactionMode, deadline_seconds: float, operations: Sequence[Operation]
    ) -> list[Any]:
        if self._fork_detector.has_forked():
            keep_inherited(self._executor)
            self._reset_process_state()
        if not self._layout_loader.layout.marker:
            await self._layout_loader.load(self._executor, deadline_seconds)
        runner = self._runner
        runner.begin_session(deadline_seconds)
        results = await runner.run_operations(operations, self._session)
        while self._layout_loader.layout.marker != runner.layout.marker:
            runner.begin_session(deadline_seconds)
            indexes = [index for index, result in enumerate(results) if isinstance(result, LayoutChangedError)]
            new_results = await runner.run_operations([operations[index] for index in indexes], self._session)
            for index, result in zip(indexes, new_results, strict=True):
                results[index] = result
        return results

    def close(self) -> None:
        self._executor.close()
