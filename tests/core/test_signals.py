"""Calls to `Scheduler` that are interrupted by, or made from, signal handlers and finalizers."""

import threading
import time
from functools import partial

import pytest

from tests.support.signals import inject_keyboard_interrupt_at
from tests.support.subprocesses import assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel import Scheduler


@pytest.mark.parametrize("thread_started", [False, True], ids=["first-call", "thread-started"])
def test_keyboard_interrupt_at_any_point_in_call_later_delays_no_timer(thread_started):
    initial_threads = set(threading.enumerate())
    point_index = 0
    # A call made while the scheduler is awake sets no alarm and has fewer interruption points, so one call that
    # does not reach `point_index` does not prove that all points have been tested.
    unreached_count = 0
    while unreached_count < 20:
        with Scheduler() as scheduler:
            fired = threading.Event()
            if thread_started:
                scheduler.call_later(0.02, fired.set)
                time.sleep(0.005)
            if not inject_keyboard_interrupt_at(point_index, partial(scheduler.call_later, 0.001, int)):
                unreached_count += 1
                continue
            scheduler.call_later(3600, int)  # must not replace the earlier alarm
            if not thread_started:
                scheduler.call_later(0.001, fired.set)
            assert fired.wait(10), f"point_index={point_index}"
        point_index += 1
        unreached_count = 0
    assert point_index > 3
    wait_until(lambda: not any(thread.is_alive() for thread in set(threading.enumerate()) - initial_threads))


def test_signal_handlers_and_finalizers_can_call_the_scheduler_at_any_point():
    assert_script_succeeds("""
        import gc, logging, random, signal, time, tickwheel
        logging.disable()
        scheduler = tickwheel.Scheduler()
        timers, finished = [], []

        def run_operations(*_):
            timers.append(scheduler.call_later(random.random() / 100, finished.append, 1))
            scheduler.call_later(1, int, key=random.randrange(3))
            random.choice(timers[-9:]).reset(random.random() / 100)
            if random.choice(timers[-9:]).cancel():
                finished.append(1)

        class CyclicGarbage:
            def __init__(self):
                self.cycle = self

            __del__ = run_operations

        def on_signal(*_):
            run_operations()
            signal.setitimer(signal.ITIMER_REAL, 0.0001)

        gc.set_threshold(5)
        signal.signal(signal.SIGALRM, on_signal)
        on_signal()
        while len(timers) < 20_000:
            run_operations(CyclicGarbage())
        signal.signal(signal.SIGALRM, lambda *_: None)  # with SIG_IGN, Python would report a signal already pending
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        assert sum(map(scheduler.cancel, [0, 1, 2] * 2)) <= 3, "a key had more than one timer"
        while len(scheduler):
            time.sleep(0.01)
        scheduler.close()
        assert len(finished) == len(timers), f"{len(finished)} of {len(timers)} timers finished"
    """)
