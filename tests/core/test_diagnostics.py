"""Statistics, Prometheus metrics, lag warnings and error logging."""

import pytest
from prometheus_client import CollectorRegistry

from tickwheel import Wheel
from tickwheel.prometheus import Collector
from tickwheel.testing import ManualClock


def test_stats_is_an_immutable_snapshot_of_counters_lateness_and_levels(scheduler):
    for delay_ms in range(1, 101):
        scheduler.call_later(delay_ms / 1000, int)
    scheduler.call_later(0.1, lambda: 1 / 0, priority=-1)
    scheduler.call_later(5, int).cancel()
    scheduler.call_at(-100, int)  # scheduled in the past, so excluded from lateness
    for delay_seconds in (60, 60, 60, 100):
        scheduler.call_later(delay_seconds, int)
    scheduler.stall(0.101)

    stats = scheduler.stats()
    assert stats.pending == 4
    assert stats.fired == 102
    assert stats.cancelled == 1
    assert stats.failed == 1
    assert stats.wakeups == 1
    assert stats.lateness.count == 101
    assert stats.lateness.max == 0.1
    assert 0.05 <= stats.lateness.p50 <= 0.05 * 1.125
    assert 0.09 <= stats.lateness.p90 <= stats.lateness.p99 <= 0.1
    (occupied_level,) = [level for level in stats.levels if level.timers]
    assert occupied_level.timers == 4
    assert occupied_level.occupied == 2
    assert occupied_level.fullest == 3
    with pytest.raises(AttributeError):
        stats.pending = 0


def test_collector_exports_metrics_for_each_scheduler():
    def get_sample(name, **labels):
        return registry.get_sample_value(f"tickwheel_{name}", {"host": "io", **labels})

    clock = ManualClock()
    wheel = Wheel(clock=clock)
    registry = CollectorRegistry()
    registry.register(Collector(io=wheel, other=Wheel()))
    wheel.call_later(1, int)
    wheel.call_later(60, int)
    clock.stall(1.002)
    assert get_sample("pending") == 1
    assert get_sample("fired_total") == 1
    assert get_sample("level_timers", level="2") == 1
    assert get_sample("lateness_seconds_bucket", le="0.001048576") == 0
    assert get_sample("lateness_seconds_bucket", le="0.002097152") == 1
    assert get_sample("pending", host="other") == 0


def test_lag_warning_names_the_slow_callback_at_most_once_a_minute(scheduler, warning_log):
    def build_report():
        scheduler.stall(2)

    for idle_seconds, expected_warning_count in [(0, 1), (5, 1), (60, 2)]:
        scheduler.advance(idle_seconds)
        scheduler.call_later(1, build_report)
        scheduler.call_later(1.5, int)
        scheduler.advance(2)
        assert len(warning_log.messages) == expected_warning_count
    assert "1.500 s behind" in warning_log.messages[0]
    assert "build_report took 2.000 s" in warning_log.messages[0]


def test_lag_warning_names_the_overloaded_slot(scheduler, warning_log):
    for _ in range(500):
        scheduler.call_later(7, scheduler.stall, 0.001)
    scheduler.advance(7)
    (message,) = warning_log.messages
    assert "the slot at 7.000 is overloaded" in message


def test_callback_error_is_logged_if_on_error_is_unset_or_raises(warning_log):
    async def coroutine_function():
        pass

    def raise_index_error(timer, error):
        raise IndexError

    for on_error in (None, raise_index_error):
        wheel = Wheel(on_error=on_error)
        wheel.call_later(0, lambda: coroutine_function(), key="line\nbreak")  # returning a coroutine is a TypeError
        assert wheel.run_due() == 1
    assert [record.exc_info[0] for record in warning_log.records] == [TypeError, IndexError]
    assert r"key='line\nbreak'" in warning_log.messages[0]
