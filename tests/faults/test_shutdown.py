"""SIGTERM and SIGINT stop a worker or the service gracefully, whenever they arrive and on whichever thread."""

import signal

import pytest

from tests.support import servers
from tests.support.subprocesses import run_python_source
from tickwheel.durable import Timers

pytestmark = [
    pytest.mark.parametrize("store", ["sqlite"], indirect=True),
    pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=lambda member: member.name),
]

# Indented like the scripts that follow it. SIGALRM kills a script that does not stop.
WORKER_SETUP = """
        import signal, threading, time
        from tickwheel.durable import Timers, Worker
        timers = Timers({store!r})
        timers.schedule("t", key="k", delay=0)
        worker = Worker(timers)
        signal.alarm(20)
"""


def run_worker_script(store, script):
    """Check that `script` exits successfully, and return the record of its timer, or None if that completed."""
    process = run_python_source(WORKER_SETUP.format(store=store) + script)
    assert process.returncode == 0, process.stderr
    with Timers(store) as timers:
        return timers.get("t", "k")


def test_signal_delivered_to_a_handler_thread_stops_the_worker(store, signal_number):
    script = f"""
        @worker.handler("t")
        def handle(delivery):
            time.sleep(0.2)  # until the main thread is blocked
            signal.raise_signal({signal_number})
        worker.run()
    """
    assert run_worker_script(store, script) is None


def test_second_signal_delivered_to_a_handler_thread_ends_the_grace_period(store, signal_number):
    script = f"""
        @worker.handler("t")
        def handle(delivery):
            while True:
                time.sleep(0.2)
                signal.raise_signal({signal_number})
        worker.run(grace="1h")
    """
    assert run_worker_script(store, script).state == "running"


def test_signal_during_worker_startup_lets_the_running_handler_finish(store, signal_number):
    script = f"""
        handler_started = threading.Event()
        @worker.handler("t")
        def handle(delivery):
            handler_started.set()
            time.sleep(0.3)
        start_thread = worker._start_thread
        def start_thread_and_raise_signal(handler_loop):
            started = start_thread(handler_loop)
            handler_started.wait()
            signal.raise_signal({signal_number})
            return started
        worker._start_thread = start_thread_and_raise_signal
        worker.run()
    """
    assert run_worker_script(store, script) is None


def test_signal_during_the_startup_ping_stops_the_service(store, signal_number, monkeypatch):
    monkeypatch.setenv("TICKWHEEL_TOKEN", servers.TOKEN)
    process = run_python_source(f"""
        import signal
        from tickwheel.durable import AsyncTimers
        from tickwheel.service._config import Config
        from tickwheel.service._server import serve
        async def ping(timers):
            signal.raise_signal({signal_number})
        AsyncTimers.ping = ping
        signal.alarm(20)
        serve({store!r}, Config(port=0), print)
    """)
    assert process.stderr == ""
    assert process.returncode == 0
