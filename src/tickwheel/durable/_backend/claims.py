"""One claim: divides its limit among the due topics and shards, and turns the leased rows into deliveries."""

import time
from functools import partial
from random import uniform
from typing import NamedTuple

from tickwheel._time.units import NEVER
from tickwheel.durable._errors import StoreError
from tickwheel.durable._lifecycle import build_release_transition, evaluate_claimed_row
from tickwheel.durable._models import Delivery
from tickwheel.durable._receipt import format_receipt_prefix
from tickwheel.durable._rows import LeaseStatus, LeaseTransition
from tickwheel.durable._serialization import lease_tokens
from tickwheel.durable._stores.protocol import MAX_RESULT_BYTES, ClaimBatch, DueTimes, Session, ShardClaim

MAX_CLAIM_ROUNDS = 16

# A suspect timer in excess of a claim's `max_suspects` is postponed by a random delay in this range.
MIN_SUSPECT_DELAY_US = 20_000
MAX_SUSPECT_DELAY_US = 500_000


class ClaimLimits(NamedTuple):
    by_topic: dict[str, int]
    total: int
    max_suspects: int


class ClaimResult(NamedTuple):
    deliveries: list[Delivery]
    due_times_by_topic: dict[str, DueTimes]  # after the claim


async def claim_deliveries(
    limits: ClaimLimits, lease_us: int, cached_due_times: dict[str, DueTimes] | None, session: Session
) -> ClaimResult:
    """`cached_due_times` is set after a notification. Rounds repeat until a limit is met or no shard is due."""
    claim = _Claim(limits, await _find_due_times(session, list(limits.by_topic), cached_due_times))
    try:
        for _ in range(MAX_CLAIM_ROUNDS):
            shard_claims = claim.plan_round()
            if not shard_claims:
                break
            await claim.apply_round(session, shard_claims, await session.claim_timers(shard_claims, lease_us))
    except StoreError:
        if not claim.get_deliveries():  # otherwise they are leased, and the next call will meet the error
            raise
    return ClaimResult(claim.get_deliveries(), claim.due_times_by_topic)


async def _find_due_times(
    session: Session, topics: list[str], cached_due_times: dict[str, DueTimes] | None
) -> dict[str, DueTimes]:
    if session.shard_count == 1 and (cached_due_times is not None or len(topics) == 1):
        return {topic: {0: 0} for topic in topics}  # claiming costs the same one round trip as a query
    now_ns = time.monotonic_ns()
    due_times_by_topic = {
        topic: dict(due_times)
        for topic, due_times in (cached_due_times or {}).items()
        if due_times and min(due_times.values()) <= now_ns and max(due_times) < session.shard_count
    }
    if unknown_topics := [topic for topic in topics if topic not in due_times_by_topic]:
        due_times_by_topic.update(zip(unknown_topics, await session.get_next_due_times(unknown_topics), strict=True))
    return due_times_by_topic


class _Claim:
    def __init__(self, limits: ClaimLimits, due_times_by_topic: dict[str, DueTimes]) -> None:
        self.due_times_by_topic = due_times_by_topic
        self._limits = limits
        self._remaining_suspects = limits.max_suspects
        self._remaining_bytes = MAX_RESULT_BYTES
        # By topic and key. A key is leased again if its lease expires during the claim; the later delivery is valid.
        self._deliveries: dict[str, dict[str, Delivery]] = {topic: {} for topic in due_times_by_topic}

    def get_deliveries(self) -> list[Delivery]:
        return [delivery for deliveries in self._deliveries.values() for delivery in deliveries.values()]

    def plan_round(self) -> list[ShardClaim]:
        """Divide the remaining limits among the due shards. If there are too many, the most overdue come first."""
        remaining_count = self._limits.total - sum(map(len, self._deliveries.values()))
        if not remaining_count or self._remaining_bytes <= 0:
            return []
        now_ns = time.monotonic_ns()
        due_shards = [
            (due_ns, topic, shard)
            for topic, due_times in self.due_times_by_topic.items()
            if len(self._deliveries[topic]) < self._limits.by_topic[topic]
            for shard, due_ns in due_times.items()
            if due_ns <= now_ns
        ]
        shards_by_topic: dict[str, list[int]] = {}
        for _, topic, shard in sorted(due_shards):
            shards_by_topic.setdefault(topic, []).append(shard)
        # Dividing what the due topics will have in total, not only what remains, evens out the earlier rounds.
        claimed_counts = [len(self._deliveries[topic]) for topic in shards_by_topic]
        topic_limits = [self._limits.by_topic[topic] for topic in shards_by_topic]
        totals = _divide_evenly(remaining_count + sum(claimed_counts), topic_limits)
        shortfalls = [max(total - count, 0) for total, count in zip(totals, claimed_counts, strict=True)]
        topic_shares = _divide_evenly(remaining_count, shortfalls)
        return [
            ShardClaim(topic, shard, shard_share, lease_tokens.next_id())
            for (topic, shards), topic_share in zip(shards_by_topic.items(), topic_shares, strict=True)
            for shard, shard_share in zip(shards, _divide_evenly(topic_share, [topic_share] * len(shards)), strict=True)
            if shard_share
        ]

    async def apply_round(self, session: Session, shard_claims: list[ShardClaim], batches: list[ClaimBatch]) -> None:
        """A leased row may need a transition instead of a run, as when it has no attempts left."""
        lease_endings = []
        for shard_claim, batch in zip(shard_claims, batches, strict=True):
            due_times = self.due_times_by_topic[shard_claim.topic]
            if batch.next_due_ns == NEVER:
                del due_times[shard_claim.shard]
            else:
                due_times[shard_claim.shard] = batch.next_due_ns
            if transitions := self._evaluate_batch(shard_claim, batch):
                due_times[shard_claim.shard] = 0  # a transition can make its row due again
                lease_endings.append(partial(self._apply_transitions, shard_claim.topic, transitions))
        if lease_endings:
            await session.run_concurrently(lease_endings)

    def _evaluate_batch(
        self, shard_claim: ShardClaim, batch: ClaimBatch
    ) -> list[tuple[LeaseTransition, Delivery | None]]:
        """Record the deliveries. Return each transition, with the delivery that it postpones, if any."""
        topic, _, _, lease_token = shard_claim
        now_us = batch.now_us
        receipt_prefix = format_receipt_prefix(lease_token)
        deliveries = self._deliveries[topic]
        transitions: dict[str, tuple[LeaseTransition, Delivery | None]] = {}
        byte_count = 0
        for row in batch.rows:
            byte_count += len(row.body)
            decision = evaluate_claimed_row(topic, row, now_us, lease_token, receipt_prefix)
            if isinstance(decision, Delivery) and (not decision.suspect or self._remaining_suspects):
                self._remaining_suspects -= decision.suspect
                deliveries[row.key] = decision
                transitions.pop(row.key, None)
                continue
            deliveries.pop(row.key, None)
            if isinstance(decision, Delivery):
                due_us = now_us + int(uniform(MIN_SUSPECT_DELAY_US, MAX_SUSPECT_DELAY_US))
                release = build_release_transition(row, lease_token, due_us)
                transitions[row.key] = release._replace(keep_superseded=not row.schedule_hash), decision
            else:
                transitions[row.key] = decision, None
        self._remaining_bytes -= byte_count
        return list(transitions.values())

    async def _apply_transitions(
        self, topic: str, transitions: list[tuple[LeaseTransition, Delivery | None]], session: Session
    ) -> None:
        statuses = await session.end_leases(topic, [transition for transition, _ in transitions])
        for (transition, postponed_delivery), status in zip(transitions, statuses, strict=True):
            if postponed_delivery is not None and status == LeaseStatus.KEPT:  # `cancel` has reported it as running
                self._deliveries[topic][transition.key] = postponed_delivery


def _divide_evenly(total: int, limits: list[int]) -> list[int]:
    """Return a share of `total` within each limit. If there are more limits than `total`, the last ones get 0."""
    if sum(limits) <= total:
        return limits
    shares = [0] * len(limits)
    indexes = sorted([index for index, limit in enumerate(limits) if limit][:total], key=limits.__getitem__)
    for position, index in enumerate(indexes):
        shares[index] = min(limits[index], -(-total // (len(indexes) - position)))
        total -= shares[index]
    return shares
