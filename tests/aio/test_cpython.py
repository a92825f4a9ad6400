"""CPython's own tests of timeouts, wait_for, task groups and tasks, run against `tickwheel.aio`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# These tests depend on implementation details of asyncio's functions.
EXPECTED_DROP_IN_FAILURES = {
    "test_sleep_cancel",  # patches loop.call_later, which aio.sleep does not call
    "test_stop_while_run_in_complete",  # its time generator advances the clock past the loop's next timer
}


def check_suite(replaced_parts):
    command = [sys.executable, Path(__file__).with_name("cpython_suite.py"), *replaced_parts]
    process = subprocess.run(command, capture_output=True, text=True, timeout=110)
    failure_message = f"replaced_parts={replaced_parts}:\n{process.stderr[-5000:]}"
    assert process.returncode == 0, failure_message
    summary = json.loads(process.stdout.splitlines()[-1])
    assert summary["test_count"] > 900, failure_message
    expected_failures = EXPECTED_DROP_IN_FAILURES if "drop-ins" in replaced_parts else set()
    assert set(summary["failed_tests"]) == expected_failures, failure_message


@pytest.mark.cpython
def test_cpython_asyncio_suite_passes_with_the_drop_ins_the_loop_and_both():
    """The three runs are concurrent, because each spends most of its time asleep."""
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(check_suite, [["drop-ins"], ["loop"], ["loop", "drop-ins"]]))
