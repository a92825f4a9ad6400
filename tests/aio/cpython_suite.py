"""Runs CPython's asyncio tests against `tickwheel.aio`, and prints a JSON summary.

Usage: python cpython_suite.py [loop] [drop-ins]

`loop` replaces asyncio's event loop, and `drop-ins` replaces the names in DROP_IN_NAMES.
"""

import asyncio
import gc
import importlib
import json
import sys
import unittest

from tickwheel import aio
from tickwheel.aio._loops import EventLoop

DROP_IN_NAMES = {"timeout", "timeout_at", "Timeout", "wait_for", "sleep"}


class AsyncioProxy:
    """Replaces the `asyncio` global of a test module."""

    def __getattr__(self, name):
        return getattr(aio if name in DROP_IN_NAMES else asyncio, name)


def iterate_test_cases(suite):
    for test in suite:
        yield from iterate_test_cases(test) if isinstance(test, unittest.TestSuite) else [test]


def patch_test_loop():
    """Make CPython's `TestLoop` advance its clock to the next timer, and ignore each test's time generator.

    A generator expects one `loop.call_at` for every timer, but the wheel makes one only for its earliest deadline.
    """
    from test.test_asyncio.utils import TestLoop

    def run_once(loop):
        if not loop._ready and not loop._stopping:
            loop._time = max(loop._time, min(handle.when() for handle in loop._scheduled if not handle.cancelled()))
        asyncio.BaseEventLoop._run_once(loop)

    original_init = TestLoop.__init__
    TestLoop.__init__ = lambda loop, time_generator=None: original_init(loop)
    TestLoop._run_once = run_once


def main(replaced_parts):
    if "loop" in replaced_parts:
        asyncio.SelectorEventLoop = asyncio.EventLoop = EventLoop
        asyncio.new_event_loop = asyncio.events.new_event_loop = EventLoop
    if "drop-ins" in replaced_parts:
        patch_test_loop()
    suite = unittest.TestSuite()
    for module_name in ("test_timeouts", "test_waitfor", "test_taskgroups", "test_tasks"):
        module = importlib.import_module(f"test.test_asyncio.{module_name}")
        if "drop-ins" in replaced_parts:
            module.asyncio = AsyncioProxy()
        suite.addTests(iterate_test_cases(unittest.defaultTestLoader.loadTestsFromModule(module)))
    gc.freeze()  # the suite runs many full collections, which then skip the objects loaded so far
    result = unittest.TextTestRunner().run(suite)
    failed_tests = sorted({test.id().split()[0].rpartition(".")[2] for test, _ in result.failures + result.errors})
    print(json.dumps({"test_count": result.testsRun, "failed_tests": failed_tests}))


if __name__ == "__main__":
    main(sys.argv[1:])
