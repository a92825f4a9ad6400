"""A client stays consistent when a signal handler raises `KeyboardInterrupt`, or closes it, at any point in a call."""

import gc
import itertools
import threading
from contextlib import suppress

import pytest

from tests.support.signals import inject_keyboard_interrupt_at, inject_signal_at
from tests.support.subprocesses import assert_script_succeeds
from tests.support.waiting import wait_until
from tickwheel import Retry
from tickwheel.durable import Timers, Worker

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _collect_interrupted_coroutines():
    """Finalize them while this module's warning filters apply."""
    yield
    gc.collect()


def test_client_is_usable_after_keyboard_interrupt_at_any_point_in_a_call(timers):
    def schedule_claim_and_ack():
        timers.schedule("t", key="k", delay=0)
        timers.ack(timers.claim("t", wait=0.001))

    schedule_claim_and_ack()
    for injection_index in itertools.count():
        if not inject_keyboard_interrupt_at(injection_index, schedule_claim_and_ack):
            break
        timers.schedule("u", key="k", payload=injection_index, delay=99)
        assert timers.get("u", "k").payload == injection_index
    assert injection_index > 30


def test_keyboard_interrupt_does_not_block_calls_from_another_thread(timers):
    stop_event = threading.Event()
    results = []

    def call_repeatedly():
        while not stop_event.is_set():
            results.append(timers.get("t", "k"))

    thread = threading.Thread(target=call_repeatedly, daemon=True)
    thread.start()
    for injection_index in range(150):
        inject_keyboard_interrupt_at(injection_index, lambda: timers.get("t", "k"))
        wait_until(lambda previous_count=len(results): len(results) > previous_count + 1)  # noqa: B008
    stop_event.set()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize("store", ["sqlite", "http"], indirect=True)
def test_signal_handler_can_close_the_client_at_any_point_in_a_call(store):
    def is_closed():
        try:
            timers.ping()
        except RuntimeError as error:
            return "closed" in str(error)

    def claim_until_timeout():
        with suppress(RuntimeError):
            timers.claim("t", wait=0.002)

    for injection_index in itertools.count():
        with Timers(store) as timers:
            claim_until_timeout()
            if not inject_signal_at(injection_index, timers.close, claim_until_timeout):
                break
            wait_until(is_closed)
    assert injection_index > 15  # there are fewer injection points where more modules are compiled


def test_store_call_does_not_swallow_the_timeout_of_a_def_handler(timers):
    errors = []
    worker = Worker(timers, on_error=lambda delivery, error: errors.append(repr(error)))

    @worker.handler("t", timeout=0.02)
    def call_store_forever(delivery):
        while True:
            timers.schedule("u", key="k", delay=9)

    timers.schedule_many("t", [{"delay": 0, "retry": Retry(max_attempts=1)}] * 10)
    assert worker.run_due() == 10
    assert set(errors) == {"TimeoutError('handler exceeded timeout=0.02 s')"}


def test_real_signals_leave_no_lock_held():
    """Injection cannot reach the point inside `with lock:` at which Python 3.14 runs signal handlers."""
    assert_script_succeeds("""
        import signal, sys, tickwheel, warnings
        from contextlib import suppress
        from tickwheel.durable import Timers

        def call_forever():
            while True:
                timers.get("t", "k")
                if tickwheel.compiled:  # waiting uses the wheel, which is interrupt-safe only when compiled
                    timers.claim("t", wait=1e-6)

        warnings.simplefilter("ignore")  # an interrupted coroutine may never be awaited
        timers = Timers(":memory:")
        timers.claim("t", wait=0.01)  # starts the threads

        def rearm_if_suppressed(unraisable):
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

        sys.unraisablehook = rearm_if_suppressed  # an exception in a finalizer does not propagate
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for iteration in range(3000):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + iteration * 1e-7)
                call_forever()
        timers.close()
    """)
