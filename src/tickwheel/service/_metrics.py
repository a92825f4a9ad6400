"""The Prometheus metrics that /metrics serves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tickwheel.durable import TopicStats
from tickwheel.service._webhooks import WebhookSender


class _TopicMetric(NamedTuple):
    """A metric whose only label is the topic."""

    family_class: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    description: str
    get_value: Callable[[TopicStats], float]


_TOPIC_METRICS = [
    _TopicMetric(GaugeMetricFamily, "tickwheel_paused", "1 if the topic is paused.", lambda stats: stats.paused),
    _TopicMetric(
        GaugeMetricFamily,
        "tickwheel_overdue_seconds",
        "Time since the oldest unclaimed timer became due.",
        lambda stats: stats.overdue,
    ),
    _TopicMetric(
        CounterMetricFamily, "tickwheel_claims", "Timers claimed by all processes.", lambda stats: stats.claims
    ),
    _TopicMetric(
        CounterMetricFamily,
        "tickwheel_claim_lateness_seconds",
        "Total lateness of the claimed timers.",
        lambda stats: stats.lateness,
    ),
]


class SnapshotCollector(registry.Collector):
    """The metrics of one scrape. `stats_by_topic` is None if the store was unavailable."""

    def __init__(self, stats_by_topic: Mapping[str, TopicStats] | None, senders: Sequence[WebhookSender]) -> None:
        self._is_store_up = stats_by_topic is not None
        self._stats_by_topic = stats_by_topic or {}
        self._senders = senders

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tickwheel_store_up", "1 if the store is available.", self._is_store_up)
        yield self._collect_timer_counts()
        yield from map(self._collect_topic_metric, _TOPIC_METRICS)
        yield self._collect_webhook_outcomes()

    def _collect_timer_counts(self) -> Metric:
        family = GaugeMetricFamily("tickwheel_timers", "Stored timers.", labels=["topic", "state"])
        for topic, stats in self._stats_by_topic.items():
            family.add_metric([topic, "pending"], stats.pending)
            family.add_metric([topic, "running"], stats.running)
            family.add_metric([topic, "dead"], stats.dead)
        return family

    def _collect_topic_metric(self, metric: _TopicMetric) -> Metric:
        family = metric.family_class(metric.name, metric.description, labels=["topic"])
        for topic, stats in self._stats_by_topic.items():
            family.add_metric([topic], metric.get_value(stats))
        return family

    def _collect_webhook_outcomes(self) -> Metric:
        description = "Webhook attempts by this service instance."
        family = CounterMetricFamily("tickwheel_webhooks", description, labels=["topic", "outcome"])
        for sender in self._senders:
            family.add_metric([sender.topic, "delivered"], sender.delivered_count)
            family.add_metric([sender.topic, "failed"], sender.failed_count)
        return family
