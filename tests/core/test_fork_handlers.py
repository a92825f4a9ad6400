"""The registry of fork handlers. Registrations are permanent, so each test runs in a subprocess."""

import textwrap

from tests.support.subprocesses import assert_script_succeeds, run_python_source


def run_fork_script(registration_source):
    """Run `registration_source`, fork, and print the child's and then the parent's list of handler calls."""
    prologue = """
        import os
        from functools import partial
        from tickwheel._fork import ForkStage, register_fork_handlers
        calls = []

        def register_recording_handlers(stage, name):
            register_fork_handlers(
                stage,
                before=partial(calls.append, f"before:{name}"),
                after_in_parent=partial(calls.append, f"parent:{name}"),
                after_in_child=partial(calls.append, f"child:{name}"),
            )
    """
    epilogue = """
        if os.fork() == 0:
            print(*calls, flush=True)
            os._exit(0)
        os.wait()
        print(*calls)
    """
    process = run_python_source("".join(map(textwrap.dedent, [prologue, registration_source, epilogue])))
    assert process.returncode == 0, process.stderr
    return process


def test_handlers_run_in_stage_order_after_a_fork_and_in_reverse_before_it():
    process = run_fork_script("""
        register_recording_handlers(ForkStage.SCHEDULERS, "2")
        register_recording_handlers(ForkStage.SQLITE, "3")
        register_recording_handlers(ForkStage.ALARMS, "1")
    """)
    child_calls, parent_calls = process.stdout.splitlines()
    assert child_calls == "before:3 before:2 before:1 child:1 child:2 child:3"
    assert parent_calls == "before:3 before:2 before:1 parent:1 parent:2 parent:3"
    assert process.stderr == ""


def test_handler_error_is_reported_and_does_not_skip_other_handlers():
    process = run_fork_script("""
        def raise_error(phase):
            raise RuntimeError(f"{phase} handler failed")

        register_recording_handlers(ForkStage.ALARMS, "1")
        register_fork_handlers(
            ForkStage.SCHEDULERS,
            before=partial(raise_error, "before"),
            after_in_parent=partial(raise_error, "parent"),
            after_in_child=partial(raise_error, "child"),
        )
        register_recording_handlers(ForkStage.SQLITE, "3")
    """)
    child_calls, parent_calls = process.stdout.splitlines()
    assert child_calls == "before:3 before:1 child:1 child:3"
    assert parent_calls == "before:3 before:1 parent:1 parent:3"
    for phase in ("before", "parent", "child"):
        assert f"{phase} handler failed" in process.stderr


def test_no_python_frame_precedes_a_handler_that_releases_a_lock():
    """A signal handler can raise at the start of any Python frame, which would skip the release."""
    assert_script_succeeds("""
        import os, sys, threading
        from tickwheel._fork import ForkStage, register_fork_handlers

        lock = threading.Lock()
        register_fork_handlers(
            ForkStage.CRITICAL_SECTION, before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

        def raise_while_locked(frame, event, argument):
            if event == "call" and lock.locked() and frame.f_globals["__name__"].startswith("tickwheel"):
                raise KeyboardInterrupt

        sys.setprofile(raise_while_locked)
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        assert not lock.locked()
    """)
