"""Requests to a store, and how concurrent ones are merged into the operations of one session."""

import copy
from collections.abc import Callable, Coroutine, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from tickwheel.durable._concurrency import CrossThreadFuture
from tickwheel.durable._errors import StoreError
from tickwheel.durable._stores.protocol import Connection, Operation, Session, TransactionMode

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

# Called as `function(topic, items, session)` with items of distinct keys. Returns one result for each item.
BatchFunction: TypeAlias = Callable[[str, list[ItemT], Session], Coroutine[Any, Any, list[ResultT]]]


class StoreRequest(Struct):
    """One caller's operations. Its result is the list of their results.

    If `key` is set, `operations` is one `partial(batch_function, topic, [item])`, and can be merged with others.
    """

    mode: TransactionMode
    deadline_seconds: float
    operations: Sequence[Operation]
    key: str | None = None


QueuedRequest: TypeAlias = tuple[StoreRequest, CrossThreadFuture[list[Any]]]


async def run_requests(connection: Connection, queued_requests: list[QueuedRequest]) -> None:
    """Run the requests in one session, and set the value or the error of each future, without resolving it."""
    groups = _group_requests(queued_requests)
    operations: list[Operation] = []
    for group in groups:
        if len(group) == 1:
            operations += group[0][0].operations
        else:
            batches: list[Any] = [request.operations[0] for request, _ in group]
            items = [batch.args[1][0] for batch in batches]
            operations.append(partial(batches[0].func, batches[0].args[0], items))
    strongest_mode = max([request.mode for request, _ in queued_requests])
    results = await connection.run_in_session(strongest_mode, queued_requests[0][0].deadline_seconds, operations)

    start = 0
    for group in groups:
        end = start + len(group[0][0].operations)
        errors = [result for result in results[start:end] if isinstance(result, Exception)]
        if errors:
            fail_requests(group, errors[0])
        elif len(group) == 1:
            group[0][1].value = results[start:end]
        else:
            for (_, future), item_result in zip(group, results[start], strict=True):
                future.value = [[item_result]]
        start = end


def fail_requests(queued_requests: list[QueuedRequest], error: BaseException) -> None:
    for _, future in queued_requests:
        # A copy gives each caller its own traceback.
        future.error = copy.copy(error) if isinstance(error, StoreError) else error


def _group_requests(queued_requests: list[QueuedRequest]) -> list[list[QueuedRequest]]:
    """Return the groups to merge, in execution order.

    A request goes into the stage after the last one that has its key, so each key's requests keep their order, and the
    keys of a group are distinct. A request without a key may involve any, so nothing is moved across it.
    """
    stages: list[dict[Hashable, list[QueuedRequest]]] = []
    last_stage_by_key: dict[str, int] = {}
    barrier_index = -1
    for queued_request in queued_requests:
        request = queued_request[0]
        if request.key is None:
            barrier_index = len(stages)
            stages.append({None: [queued_request]})
            last_stage_by_key.clear()
            continue
        stage_index = last_stage_by_key[request.key] = last_stage_by_key.get(request.key, barrier_index) + 1
        if stage_index == len(stages):
            stages.append({})
        batch: Any = request.operations[0]
        stages[stage_index].setdefault((batch.func, batch.args[0]), []).append(queued_request)
    return [group for stage in stages for group in stage.values()]
