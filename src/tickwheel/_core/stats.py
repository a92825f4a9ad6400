"""Immutable snapshots of a scheduler's counters."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from tickwheel._core.histogram import get_upper_bound_ns
from tickwheel._time.units import NS_PER_SECOND

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tickwheel._core.histogram import Histogram
    from tickwheel._core.shard import TimerShard
    from tickwheel._core.timing_wheel import Level, TimingWheel

_EXPORTED_BUCKETS = range(15, 192, 8)  # one per power of two, from 16 µs to about a minute


@dataclass(frozen=True, slots=True)
class Lateness:
    """Seconds from deadline to start, over all runs. A percentile overestimates by at most 12.5%, or by 1 µs."""

    count: int
    total: float
    p50: float
    p90: float
    p99: float
    p999: float
    max: float
    buckets: tuple[tuple[float, int], ...] = field(repr=False)  # (upper bound, cumulative run count)


@dataclass(frozen=True, slots=True)
class LevelStats:
    """The occupancy of one level of the timing wheel."""

    width: float  # of one slot, in seconds
    slots: int
    occupied: int  # slots that hold at least one timer
    timers: int
    fullest: int  # the largest timer count of any slot


@dataclass(frozen=True, slots=True)
class Stats:
    """The result of `stats()`."""

    pending: int
    fired: int
    cancelled: int
    failed: int
    wakeups: int
    lateness: Lateness
    levels: tuple[LevelStats, ...]


def collect_stats(shards: Sequence[TimerShard], wakeup_count: int) -> Stats:
    wheels = [shard.queue.wheel for shard in shards]
    return Stats(
        pending=sum(shard.pending_count for shard in shards),
        fired=sum(shard.fired_count for shard in shards),
        cancelled=sum(shard.cancelled_count for shard in shards),
        failed=sum(shard.failed_count for shard in shards),
        wakeups=wakeup_count,
        lateness=_summarize_lateness([shard.lateness for shard in shards]),
        levels=tuple(_summarize_level(level, wheels) for level in wheels[0].levels),
    )


def _summarize_lateness(histograms: Sequence[Histogram]) -> Lateness:
    bucket_counts = map(sum, zip(*(histogram.counts for histogram in histograms), strict=True))
    cumulative_counts = list(accumulate(bucket_counts))
    run_count = cumulative_counts[-1]
    max_ns = max(histogram.max_ns for histogram in histograms)

    def get_quantile_seconds(quantile: float) -> float:
        bucket = bisect_left(cumulative_counts, quantile * run_count)
        return min(get_upper_bound_ns(bucket), max_ns) / NS_PER_SECOND

    return Lateness(
        count=run_count,
        total=sum(histogram.total_ns for histogram in histograms) / NS_PER_SECOND,
        p50=get_quantile_seconds(0.5),
        p90=get_quantile_seconds(0.9),
        p99=get_quantile_seconds(0.99),
        p999=get_quantile_seconds(0.999),
        max=max_ns / NS_PER_SECOND,
        buckets=tuple(
            (get_upper_bound_ns(bucket) / NS_PER_SECOND, cumulative_counts[bucket]) for bucket in _EXPORTED_BUCKETS
        ),
    )


def _summarize_level(level: Level, wheels: Sequence[TimingWheel]) -> LevelStats:
    """Combine one level across `wheels`, which all have the same geometry."""
    slot_range = slice(level.offset, level.offset + level.slot_count)
    timer_counts = [slot.count for wheel in wheels for slot in wheel.slots[slot_range] if slot and slot.count]
    return LevelStats(
        width=2**level.shift / NS_PER_SECOND,
        slots=level.slot_count * len(wheels),
        occupied=len(timer_counts),
        timers=sum(timer_counts),
        fullest=max(timer_counts, default=0),
    )
