import logging
import os

import pytest
from hypothesis import HealthCheck, settings

import tickwheel

pytest_plugins = ["tests.support.store_fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# On free-threaded Python, apsw and hiredis enable the GIL with a warning. Tests expect an empty stderr.
os.environ["PYTHONWARNINGS"] = "ignore:The global interpreter lock"


def pytest_sessionstart():
    """Check that the intended build is under test: a stale extension module shadows the source file beside it."""
    no_compile = os.environ.get("TICKWHEEL_NO_COMPILE")
    if tickwheel.compiled != (no_compile != "1"):
        pytest.exit(f"tickwheel.compiled={tickwheel.compiled} contradicts TICKWHEEL_NO_COMPILE={no_compile!r}", 1)


def pytest_report_header():
    return f"tickwheel: {'compiled' if tickwheel.compiled else 'uncompiled'}, at {tickwheel.__path__[0]}"


@pytest.fixture
def warning_log(caplog):
    """`caplog`, capturing the `tickwheel` logger at level WARNING and above."""
    caplog.set_level(logging.WARNING, "tickwheel")
    return caplog
