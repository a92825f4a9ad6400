"""The due times and lease expiries in a format-1 SQLite store take effect as a manual clock passes them.

`manual-clock.sqlite` holds timers that were set at 2027-01-01T00:00:00Z. `write_fixtures.py` does not generate it.
"""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tickwheel.durable import Schedule, Timers
from tickwheel.testing import ManualClock

FIXTURE_PATH = Path(__file__).parent / "fixtures" / "format-1" / "manual-clock.sqlite"


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FIXTURE_PATH, tmp_path)


def test_stored_timers_are_readable_and_not_claimable_before_their_deadlines(store):
    with Timers(store, clock=ManualClock("2027-01-01T00:00:10Z")) as timers:
        records = [
            (record.key, record.state, record.payload, record.attempt, record.error) for record in timers.list("t")
        ]
        assert sorted(records) == [
            ("cron", "pending", None, 0, None),
            ("dead", "dead", 1, 1, "GiveUp: no"),
            ("every", "pending", None, 0, None),
            ("once", "pending", {"é": [1.5]}, 0, None),
            ("retrying", "pending", 2, 1, "boom"),
            ("running", "running", 3, 1, None),
            ("successor", "pending", 5, 0, None),
        ]
        assert timers.get("t", "cron").schedule == Schedule(cron="0 9 * * *", tz="Europe/Paris")
        assert timers.schedule("t", key="every", every="1h").due == datetime(2027, 1, 1, 1, tzinfo=UTC)
        assert timers.stats()["paused"].paused is True
        assert timers.claim("t") == []


def test_stored_timers_are_claimable_after_their_due_times_and_leases_pass(store):
    with Timers(store, clock=ManualClock("2027-01-01T08:00:00Z")) as timers:
        attempts_by_key = {delivery.key: delivery.attempt for delivery in timers.claim("t")}
    assert attempts_by_key == {"cron": 1, "every": 1, "once": 1, "retrying": 2, "running": 2, "successor": 1}
