"""Object lifetimes and memory use of every scheduler type."""

import gc
import weakref

import pytest

import tickwheel
from tests.support.resources import measure_retained_bytes

MAX_RETAINED_BYTES = 16_000  # less than one pointer for each timer or reset in these tests


class WeakReferenceableCallable:
    def __call__(self, *args):
        pass


@pytest.mark.parametrize("operation", ["cancel", "fire", "replace"])
@pytest.mark.parametrize("options", [{}, {"retry": tickwheel.Retry()}], ids=["one-shot", "retry"])
def test_finished_timer_releases_its_callback_and_arguments_immediately(scheduler, operation, options):
    callback_and_args = [WeakReferenceableCallable() for _ in range(3)]
    weak_references = [weakref.ref(referent) for referent in callback_and_args]
    timer = scheduler.call_later(1, *callback_and_args, key="k" if operation == "replace" else None, **options)
    del callback_and_args
    assert all(reference() for reference in weak_references)
    if operation == "cancel":
        timer.cancel()
    elif operation == "fire":
        scheduler.advance(1)
    else:
        scheduler.call_later(1, id, key="k")
    assert not any(reference() for reference in weak_references)


def test_repeated_resets_keep_one_timer_and_constant_memory(scheduler):
    timer = scheduler.call_later(1, print)

    def reset_repeatedly():
        for index in range(100_000 if tickwheel.compiled else 5000):
            timer.reset(1000 - index % 997)

    assert measure_retained_bytes(reset_repeatedly) < MAX_RETAINED_BYTES
    assert scheduler.stats().pending == 1


@pytest.mark.parametrize("operation", ["cancel", "fire"])
def test_memory_is_released_after_a_burst_of_timers(scheduler, operation):
    timer_count = 5000

    def run_burst():
        scheduler.call_later(61, int)  # stays pending, so memory must shrink while the scheduler is not empty
        for key in range(timer_count):
            scheduler.call_later(60, int, key=key)
        if operation == "fire":
            scheduler.advance(60)
        cancelled_count = sum(map(scheduler.cancel, range(timer_count)))
        assert cancelled_count == (timer_count if operation == "cancel" else 0)

    assert measure_retained_bytes(run_burst) < MAX_RETAINED_BYTES


def test_unreferenced_wheel_is_collected_with_its_timers():
    wheel = tickwheel.Wheel()
    wheel.call_later(60, print, wheel)
    wheel_reference = weakref.ref(wheel)
    del wheel
    gc.collect()
    assert wheel_reference() is None
