"""Renewing and ending leases. `_lifecycle` makes the decisions, and this module applies them."""

import time
from collections.abc import Hashable
from functools import partial

from tickwheel.durable._backend.batching import StoreRequest
from tickwheel.durable._backend.connection_pool import ConnectionPool, TopicItems
from tickwheel.durable._backend.protocol import ReceiptsByTopic, get_renewal_timeout_seconds
from tickwheel.durable._errors import StoreUnavailable
from tickwheel.durable._lifecycle import AttemptResult, evaluate_attempt_result
from tickwheel.durable._receipt import Lease, parse_receipts
from tickwheel.durable._rows import LeaseStatus
from tickwheel.durable._stores.protocol import Purpose, Session, TransactionMode
from tickwheel.durable._validation import MAX_BATCH_SIZE, check_topic

# The lease, the result of its attempt, and whether to keep it if it is that of a superseded one-shot.
LeaseResult = tuple[Lease, AttemptResult, bool]


async def renew_leases(pool: ConnectionPool, receipts: ReceiptsByTopic, lease_us: int, blocking: bool) -> list[str]:
    """Return the stale receipts."""
    leases = []
    for topic, topic_receipts in receipts.items():
        topic = check_topic(topic)
        leases += [(topic, key, lease_token) for key, lease_token, _ in parse_receipts(topic_receipts)]
    servers = pool.store.locate_keys([key for _, key, _ in leases])
    leases_by_server: dict[Hashable, list[tuple[str, str, int]]] = {}
    for index, lease in enumerate(leases):
        leases_by_server.setdefault(None if servers is None else servers[index], []).append(lease)

    timeout_seconds = get_renewal_timeout_seconds(lease_us)
    deadline_seconds = time.monotonic() + timeout_seconds
    requests = {
        server: StoreRequest(
            TransactionMode.AUTOCOMMIT, deadline_seconds, [partial(_find_stale_leases, server_leases, lease_us)]
        )
        for server, server_leases in leases_by_server.items()
    }
    stale_leases = set()
    if None in requests:
        (stale_leases,) = await pool.get_committer(Purpose.RENEWAL, None, blocking).execute(requests[None], blocking)
    else:
        # Stop waiting at the deadline, so that an unavailable server cannot delay the next renewal on the others.
        for future in pool.enqueue_requests(Purpose.RENEWAL, requests, blocking):
            if not await future.wait_until_resolved(deadline_seconds - time.monotonic()):
                raise StoreUnavailable(f"a server did not renew its leases within {timeout_seconds:g} s")
            stale_leases |= future.get_result()[0]
    return [
        receipt
        for receipt, lease in zip(_flatten_receipts(receipts), leases, strict=True)
        if stale_leases and lease in stale_leases
    ]


async def _find_stale_leases(
    leases: list[tuple[str, str, int]], lease_us: int, session: Session
) -> set[tuple[str, str, int]]:
    """Renew `leases`, and return those that were no longer held."""
    held_flags = await session.renew_leases(leases, lease_us)
    return {lease for lease, was_held in zip(leases, held_flags, strict=True) if not was_held}


async def end_leases(
    pool: ConnectionPool, receipts: ReceiptsByTopic, result: AttemptResult, reported_status: LeaseStatus, blocking: bool
) -> list[str]:
    """Return the receipts with `reported_status`. If that is KEPT, the leases of superseded one-shots are kept."""
    statuses: list[LeaseStatus] = []
    for batches in split_lease_results(receipts, result, reported_status is LeaseStatus.KEPT):
        statuses += await pool.execute_for_items(
            Purpose.COMPLETION, TransactionMode.WRITE, apply_attempt_results, batches, blocking
        )
    if reported_status not in statuses:
        return []
    return [
        receipt
        for receipt, status in zip(_flatten_receipts(receipts), statuses, strict=True)
        if status == reported_status
    ]


def split_lease_results(
    receipts: ReceiptsByTopic, result: AttemptResult, keep_superseded: bool
) -> list[list[TopicItems]]:
    """Validate all of `receipts`, and return the batches of each session, which has at most MAX_BATCH_SIZE items."""
    sessions: list[list[TopicItems]] = []
    item_count = MAX_BATCH_SIZE
    for topic, topic_receipts in receipts.items():
        topic = check_topic(topic)
        for start in range(0, len(topic_receipts), MAX_BATCH_SIZE):
            leases = parse_receipts(topic_receipts[start : start + MAX_BATCH_SIZE])
            item_count += len(leases)
            if item_count > MAX_BATCH_SIZE:
                sessions.append([])
                item_count = len(leases)
            items = [(lease, result, keep_superseded) for lease in leases]
            sessions[-1].append(TopicItems(topic, [lease[0] for lease in leases], items))
    return sessions


def _flatten_receipts(receipts: ReceiptsByTopic) -> list[str]:
    return [receipt for topic_receipts in receipts.values() for receipt in topic_receipts]


async def apply_attempt_results(topic: str, results: list[LeaseResult], session: Session) -> list[LeaseStatus]:
    # A one-shot that succeeded is deleted without being read. Every other result needs the row.
    completed_keys_by_token: dict[int, list[str]] = {}
    remaining: list[tuple[str, int, AttemptResult, bool]] = []  # key, lease_token, result, keep_superseded
    for (key, lease_token, is_repeat), result, keep_superseded in results:
        if result == "done" and not is_repeat:
            completed_keys_by_token.setdefault(lease_token, []).append(key)
        else:
            remaining.append((key, lease_token, result, keep_superseded and not is_repeat))
    if len(completed_keys_by_token) == 1:  # the usual case, which needs no concurrency
        ((lease_token, keys),) = completed_keys_by_token.items()
        other_keys_by_token = [await session.delete_completed(topic, lease_token, keys)]
    else:
        other_keys_by_token = await session.run_concurrently(
            [partial(_delete_completed, topic, token, keys) for token, keys in completed_keys_by_token.items()]
        )
    for lease_token, other_keys in zip(completed_keys_by_token, other_keys_by_token, strict=True):
        remaining += [(key, lease_token, "done", False) for key in other_keys]
    if not remaining:
        return [LeaseStatus.ENDED] * len(results)

    keys = [entry[0] for entry in remaining]
    rows = await session.get_rows(topic, keys)
    now_us = await session.now_us(keys[0])
    transitions = []
    for row, (key, lease_token, result, keep_superseded) in zip(rows, remaining, strict=True):
        transition = evaluate_attempt_result(topic, row, key, lease_token, result, now_us)
        transitions.append(transition._replace(keep_superseded=True) if keep_superseded else transition)
    status_by_key = dict(zip(keys, await session.end_leases(topic, transitions), strict=True))
    return [status_by_key.get(lease[0], LeaseStatus.ENDED) for lease, _, _ in results]


async def _delete_completed(topic: str, lease_token: int, keys: list[str], session: Session) -> list[str]:
    return await session.delete_completed(topic, lease_token, keys)
