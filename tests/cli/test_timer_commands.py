"""The commands that schedule, inspect and modify timers."""

import os
from datetime import UTC, datetime

import pytest

from tickwheel import GiveUp

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def test_timer_lifecycle_from_schedule_to_purge(run_cli, timers):
    record = run_cli("schedule", "t", "--key", "k", "--in", "30 MIN", "--payload", '{"order": 42}', "--json")
    assert record["payload"] == {"order": 42}
    assert record["state"] == "pending"
    assert run_cli("get", "t", "k", "--json") == record
    assert run_cli("list", "t", "--state", "PENDING", "--json") == record

    assert run_cli("reset", "t", "--key", "k", "--at", "2020-01-01 01:00", "--tz", "Europe/Paris") == "rescheduled\n"
    assert timers.get("t", "k").due == datetime(2020, 1, 1, tzinfo=UTC)

    run_cli("pause", "t")
    assert run_cli("stats", "--json")["t"]["paused"] is True
    _header, stats_row = run_cli("stats").splitlines()
    assert stats_row.split()[:2] == ["t", "1"]
    run_cli("resume", "t")

    timers.fail(timers.claim("t"), GiveUp("reason"))
    assert "GiveUp: reason" in run_cli("list", "t", "--state", "dead")
    assert run_cli("replay", "t", "--json") == {"count": 1}
    assert run_cli("cancel", "t", "k", "--json") == {"cancelled": True}
    assert run_cli("cancel", "t", "k", "--json", expected_exit_code=1) == {"cancelled": False, "reason": "not_found"}

    assert "0 9 * * * Asia/Tokyo" in run_cli("schedule", "t", "--cron", "0 9 * * *", "--tz", "asia/tokyo")
    assert run_cli("purge", "t", "--state", "all") == "1 removed\n"
    assert run_cli("get", "t", "k", "--json", expected_exit_code=1) is None


@sqlite_only
def test_output_escapes_control_characters(run_cli, timers):
    key = "a\x1b[31m\nb\u202e"
    payload = "\x1b[2J\x9b2J"
    timers.schedule("t", payload, key=key, delay=0)
    timers.fail(timers.claim("t"), "\x1b]0;title\x07")
    table = run_cli("list", "t")
    for output in (table, run_cli("get", "t", key), run_cli("get", "\x1b", "k", expected_exit_code=2)):
        assert output.replace("\n", "").isprintable()
    assert len(table.splitlines()) == 2
    assert run_cli("list", "t", "--json")["payload"] == payload


@sqlite_only
@pytest.mark.parametrize("command", ["stats", "list t", "get t k", "export", "cancel t k"])
def test_missing_store_exits_with_3_and_is_not_created(run_cli, store, command):
    assert "there is no store at" in run_cli(*command.split(), expected_exit_code=3)
    assert not os.path.exists(store)


@sqlite_only
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--in 1:30", "colon"),
        ("--at 2030-01-01", "no UTC offset"),
        ("--in 1 --payload hello", "--payload is not JSON"),
        ("--in 1 --payload NaN", "--payload is not JSON"),
        ("--in 1 --every 1", "exactly one"),
    ],
)
def test_invalid_schedule_options_exit_with_2_and_create_no_store(run_cli, store, options, expected_message):
    assert expected_message in run_cli("schedule", "t", *options.split(), expected_exit_code=2)
    assert not os.path.exists(store)
