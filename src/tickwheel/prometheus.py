"""A Prometheus collector for the schedulers of this process."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tickwheel._core.scheduler_base import SchedulerBase
from tickwheel._core.stats import Stats
from tickwheel._extras import needs_extra

with needs_extra("prometheus"):
    from prometheus_client import Metric, registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

__all__ = ["Collector"]

_SCHEDULER_LABEL = "host"

# Help text, by field of Stats and of LevelStats.
_COUNTERS = {
    "fired": "Runs started.",
    "cancelled": "Timers cancelled or replaced.",
    "failed": "Runs that raised an exception.",
    "wakeups": "Times that the scheduler checked for due timers.",
}
_LEVEL_GAUGES = {
    "timers": "Timers in a level of the timing wheel.",
    "occupied": "Slots of a level that hold at least one timer.",
    "fullest": "Timers in the fullest slot of a level.",
}


class HasStats(Protocol):
    @property
    def stats(self) -> Callable[[], Stats]: ...


def _bind_stats_method(scheduler: HasStats) -> Callable[[], Stats]:
    """`tickwheel.aio.stats` looks up the running loop on every call. Bind it to the loop that is running now."""
    instance = getattr(scheduler.stats, "__self__", None)
    return instance._bind_current_driver().stats if isinstance(instance, SchedulerBase) else scheduler.stats


class Collector(registry.Collector):
    """Exports each scheduler with its keyword as the `host` label: `Collector(shared=tickwheel, io=wheel)`.

    To export `tickwheel.aio`, create the collector inside the event loop. It then reports on that loop from any thread.
    """

    def __init__(self, **schedulers: HasStats) -> None:
        self._stats_methods = {name: _bind_stats_method(scheduler) for name, scheduler in schedulers.items()}

    def collect(self) -> Iterator[Metric]:
        stats_by_name = {name: get_stats() for name, get_stats in self._stats_methods.items()}
        labels = [_SCHEDULER_LABEL]
        pending = GaugeMetricFamily("tickwheel_pending", "Active timers.", labels=labels)
        lateness = HistogramMetricFamily("tickwheel_lateness_seconds", "Time from deadline to start.", labels=labels)
        for name, stats in stats_by_name.items():
            pending.add_metric([name], stats.pending)
            buckets = [(repr(upper_bound), count) for upper_bound, count in stats.lateness.buckets]
            lateness.add_metric([name], [*buckets, ("+Inf", stats.lateness.count)], stats.lateness.total)
        yield pending
        yield lateness
        for field, help_text in _COUNTERS.items():
            counter = CounterMetricFamily(f"tickwheel_{field}", help_text, labels=labels)
            for name, stats in stats_by_name.items():
                counter.add_metric([name], getattr(stats, field))
            yield counter
        for field, help_text in _LEVEL_GAUGES.items():
            gauge = GaugeMetricFamily(f"tickwheel_level_{field}", help_text, labels=[*labels, "level"])
            for name, stats in stats_by_name.items():
                for level_index, level in enumerate(stats.levels):
                    gauge.add_metric([name, str(level_index)], getattr(level, field))
            yield gauge
