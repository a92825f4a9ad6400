"""Schedulers across `os.fork()`. Each test forks from a subprocess, not from pytest."""

from tests.support.subprocesses import REPOSITORY_ROOT, assert_script_succeeds


def test_forked_child_starts_empty_can_schedule_and_does_not_affect_the_parent():
    output = assert_script_succeeds("""
        import os, select, threading, tickwheel
        parent_pid = os.getpid()
        parent_timer_fired, stop_event = threading.Event(), threading.Event()

        def report_process():
            os.write(1, b"parent" if os.getpid() == parent_pid else b"child")
            parent_timer_fired.set()

        def replace_timer_until_stopped():
            while not stop_event.is_set():
                tickwheel.call_later(0.001, int, key="replaced")

        def run_child():
            assert tickwheel.stats().pending == 0
            assert tickwheel.get("k") is None
            assert not parent_timer.active
            assert not parent_timer.cancel()
            assert not parent_timer.reset(0)
            wheel_timer.cancel()
            wheel.call_later(0, int)
            wheel.run_due()  # disarms the wheel's timerfd, which must no longer be shared with the parent
            child_timer_fired = threading.Event()
            tickwheel.call_later(0.6, child_timer_fired.set)  # after the deadline of parent_timer
            os._exit(0 if child_timer_fired.wait(20) else 1)

        parent_timer = tickwheel.call_later(0.5, report_process, key="k")
        wheel = tickwheel.Wheel()
        wheel.fileno()
        wheel_timer = wheel.call_later(0.5, int)
        threading.Thread(target=replace_timer_until_stopped).start()
        child_pids = []
        for _ in range(8):
            if (child_pid := os.fork()) == 0:
                run_child()
            child_pids.append(child_pid)
        stop_event.set()
        assert [os.waitpid(child_pid, 0)[1] for child_pid in child_pids] == [0] * 8
        assert parent_timer_fired.wait(20)
        assert select.select([wheel], [], [], 20)[0], "a child disarmed the parent's timerfd"
    """)
    assert output == "parent"


def test_child_forked_under_lock_contention_inherits_no_held_lock():
    """With a GIL, this covers the uncompiled build's global lock. test_free_threading.py covers the per-shard locks."""
    script = "from tests.core import race_scenarios; race_scenarios.check_fork_under_lock_contention(fork_count=10)"
    assert_script_succeeds(script, cwd=REPOSITORY_ROOT)
