"""Routes requests to a store's connections: one for each purpose, server and event loop, as the store requires."""

import threading
import time
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from tickwheel.durable._backend import protocol
from tickwheel.durable._backend.batching import BatchFunction, ItemT, ResultT, StoreRequest
from tickwheel.durable._backend.group_commit import LoopCommitter, ThreadCommitter
from tickwheel.durable._concurrency import CrossThreadFuture
from tickwheel.durable._errors import CLIENT_CLOSED_MESSAGE
from tickwheel.durable._loop_local import LoopLocal
from tickwheel.durable._stores.protocol import Operation, Purpose, Store, TransactionMode

Committer: TypeAlias = ThreadCommitter | LoopCommitter


class TopicItems(NamedTuple):
    topic: str
    keys: Sequence[str]
    items: list[Any]  # one for each key


def create_request(mode: TransactionMode, operations: Sequence[Operation]) -> StoreRequest:
    return StoreRequest(mode, time.monotonic() + protocol.STORE_TIMEOUT_SECONDS, operations)


class ConnectionPool:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._connection_ids = [store.select_connection(purpose) for purpose in Purpose]
        self._loop_committers: LoopLocal[dict[Hashable, LoopCommitter]] = LoopLocal(dict, _close_loop_committers)
        self.is_closed = False
        self._reset_thread_committers()

    def _reset_thread_committers(self) -> None:
        self._lock = threading.Lock()
        self._thread_committers: dict[Hashable, ThreadCommitter] = {}

    def reset_after_fork(self) -> None:
        self._reset_thread_committers()
        self._loop_committers.reset_after_fork()

    def get_committer(self, purpose: Purpose, server: Hashable, blocking: bool) -> Committer:
        """`server` comes from `Store.locate_keys`, and is None for a request that may involve any server."""
        connection_id = (self._connection_ids[purpose], server)
        if not blocking and self.store.supports_asyncio:
            committers = self._loop_committers.get_value()
            if connection_id not in committers:
                committers[connection_id] = LoopCommitter(self.store.create_connection(False))
            return committers[connection_id]
        if connection_id not in self._thread_committers:
            with self._lock:
                if self.is_closed:
                    raise RuntimeError(CLIENT_CLOSED_MESSAGE)
                if connection_id not in self._thread_committers:
                    self._thread_committers[connection_id] = ThreadCommitter(self.store.create_connection(True))
        return self._thread_committers[connection_id]

    def execute_for_key(
        self, purpose: Purpose, mode: TransactionMode, operation: Operation, key: str, blocking: bool
    ) -> Awaitable[list[Any]]:
        """Run an operation on one item, possibly merged with other callers'. The result is `[[item_result]]`."""
        servers = self.store.locate_keys((key,))
        request = StoreRequest(mode, time.monotonic() + protocol.STORE_TIMEOUT_SECONDS, (operation,), key)
        return self.get_committer(purpose, servers and servers[0], blocking).execute(request, blocking)

    async def execute_for_items(
        self,
        purpose: Purpose,
        mode: TransactionMode,
        function: BatchFunction[ItemT, ResultT],
        batches: Sequence[TopicItems],
        blocking: bool,
    ) -> list[ResultT]:
        """Return the result of `function` for each item of `batches`, in order. Each server has one session."""
        keys = _flatten([batch.keys for batch in batches])
        if len(keys) == 1 and len(batches) == 1:
            operation = partial(function, batches[0].topic, batches[0].items)
            result: list[ResultT] = (await self.execute_for_key(purpose, mode, operation, keys[0], blocking))[0]
            return result

        servers = self.store.locate_keys(keys)
        if servers is None and all(len(set(batch.keys)) == len(batch.keys) for batch in batches):
            request = create_request(mode, [partial(function, topic, items) for topic, _, items in batches])
            return _flatten(await self.get_committer(purpose, None, blocking).execute(request, blocking))

        operations_by_server: dict[Hashable, list[Operation]] = {}
        indexes_by_server: dict[Hashable, list[int]] = {}  # for each result of a server, its index in `keys`
        start = 0
        for topic, batch_keys, items in batches:
            batch_servers = None if servers is None else servers[start : start + len(items)]
            for server, indexes in _partition_items(batch_keys, batch_servers):
                operation = partial(function, topic, [items[index] for index in indexes])
                operations_by_server.setdefault(server, []).append(operation)
                indexes_by_server.setdefault(server, []).extend([start + index for index in indexes])
            start += len(items)

        requests = {server: create_request(mode, operations) for server, operations in operations_by_server.items()}
        if len(requests) == 1:
            ((server, request),) = requests.items()
            server_results = [await self.get_committer(purpose, server, blocking).execute(request, blocking)]
        else:
            server_results = [await future.wait() for future in self.enqueue_requests(purpose, requests, blocking)]

        results: list[Any] = [None] * len(keys)
        for result_indexes, operation_results in zip(indexes_by_server.values(), server_results, strict=True):
            for index, item_result in zip(result_indexes, _flatten(operation_results), strict=True):
                results[index] = item_result
        return results

    def enqueue_requests(
        self, purpose: Purpose, requests_by_server: dict[Hashable, StoreRequest], blocking: bool
    ) -> list[CrossThreadFuture[list[Any]]]:
        """Start all the requests at once, so that an unavailable server delays no other."""
        futures: list[CrossThreadFuture[list[Any]]] = []
        for server, request in requests_by_server.items():
            futures.append(CrossThreadFuture(blocking))
            self.get_committer(purpose, server, blocking).enqueue(request, futures[-1])
        return futures

    def is_in_use_by_this_thread(self) -> bool:
        return any(committer.is_owned_by_this_thread() for committer in list(self._thread_committers.values()))

    async def close_loop_connections(self) -> None:
        """Wait for the running loop's requests, and close its connections."""
        with self._lock:
            self.is_closed = True
        await self._loop_committers.close_current()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self._loop_committers.close()
        for committer in self._thread_committers.values():
            committer.close()


async def _close_loop_committers(committers: dict[Hashable, LoopCommitter]) -> None:
    try:
        for committer in committers.values():
            await committer.wait_until_idle()
    finally:
        for committer in committers.values():
            committer.connection.close()


def _flatten(lists: Iterable[Iterable[ItemT]]) -> list[ItemT]:
    return list(chain.from_iterable(lists))


def _partition_items(
    keys: Sequence[str], servers: Sequence[Hashable] | None
) -> Iterable[tuple[Hashable, Sequence[int]]]:
    """Return (server, indexes) for each operation. Its keys must be distinct, so a key's nth item is in the nth."""
    indexes_by_operation: dict[tuple[Hashable, int], list[int]] = {}
    count_by_key: dict[str, int] = {}
    for index, key in enumerate(keys):
        count = count_by_key[key] = count_by_key.get(key, 0) + 1
        indexes_by_operation.setdefault((None if servers is None else servers[index], count), []).append(index)
    return [(server, indexes) for (server, _), indexes in indexes_by_operation.items()]
