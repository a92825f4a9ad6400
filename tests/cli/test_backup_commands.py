"""The `export` and `import` commands."""

import os
import subprocess
import sys
from codecs import BOM_UTF8

import pytest
from click.testing import CliRunner

from tickwheel import GiveUp, Retry
from tickwheel.cli._commands import root_command
from tickwheel.durable import Timers

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

TIMER_COUNT = 2504


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    return tmp_path_factory.mktemp("source") / "timers.db"


@pytest.fixture(scope="module")
def source_timers(source_path):
    """A store with TIMER_COUNT timers of every type and state, on several export pages, and a paused topic."""
    with Timers(source_path) as timers:
        for key, error in (("dead", GiveUp("permanent error")), ("retrying", "transient error")):
            timers.schedule("t", [key], key=key, delay=0, retry=Retry(5, delay=60))
            timers.fail(timers.claim("t"), error)
        timers.schedule("t", key="dead", every="1h", jitter=5)
        timers.schedule("t", "\u2028é", key="cron", cron="0 9 * * *", tz="Europe/Paris")
        timers.schedule_many("many", [{"delay": delay_seconds} for delay_seconds in range(2500)])
        timers.pause("paused")
        yield timers


@pytest.fixture(scope="module")
def backup_path(source_timers, source_path):
    path = source_path.with_name("backup")
    result = CliRunner().invoke(root_command, ["--store", str(source_path), "export", str(path)])
    assert result.exit_code == 0, result.output
    return path


def list_records_by_topic(timers):
    return {topic: sorted(timers.list(topic), key=str) for topic in timers.stats()}


def assert_stores_are_equal(actual_timers, expected_timers):
    assert list_records_by_topic(actual_timers) == list_records_by_topic(expected_timers)
    assert actual_timers.stats()["paused"].paused == expected_timers.stats()["paused"].paused


def replace_in_line(lines, line_number, old, new):
    return [line.replace(old, new) if index + 1 == line_number else line for index, line in enumerate(lines)]


def test_import_restores_everything_and_is_idempotent(run_cli, timers, source_timers, backup_path):
    for expected_count in (TIMER_COUNT, 0):
        result = run_cli("import", backup_path, "--json")
        assert result == {"count": expected_count, "existing": TIMER_COUNT - expected_count, "paused": ["paused"]}
        assert_stores_are_equal(timers, source_timers)
    assert sorted(run_cli("export").split("\n")) == sorted(backup_path.read_text().split("\n"))
    # Declaring the same interval again keeps the imported due time.
    assert timers.schedule("t", key="dead", every="1h").due == source_timers.get("t", "dead").due


def test_exported_file_is_accessible_only_to_its_owner(backup_path):
    assert backup_path.stat().st_mode & 0o077 == 0


@sqlite_only
def test_import_accepts_piped_input_with_bom_crlf_and_blank_lines(store, timers, source_timers, backup_path):
    content = BOM_UTF8 + backup_path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip()
    command = [sys.executable, "-m", "tickwheel", "import", "-"]
    subprocess.run(command, input=content, check=True, env={**os.environ, "TICKWHEEL_STORE": store})
    assert_stores_are_equal(timers, source_timers)


@sqlite_only
@pytest.mark.parametrize(
    ("corrupt_lines", "expected_message"),
    [
        pytest.param(lambda lines: lines[:-1], "truncated", id="missing trailer"),
        pytest.param(lambda lines: [], "truncated", id="empty file"),
        pytest.param(lambda lines: [*lines[:-2], lines[-2][:30]], "line 2506", id="partial line"),
        pytest.param(lambda lines: lines[:5] + lines[6:], "end=2504, but the backup contains 2503", id="missing timer"),
        pytest.param(lambda lines: lines[1:], "line 1: a backup must be a single export", id="missing header"),
        pytest.param(lambda lines: [b'{"tickwheel":2}', *lines[1:]], "format 2", id="newer format"),
        pytest.param(lambda lines: replace_in_line(lines, 8, b"many", b"a b"), "line 8: topic", id="invalid topic"),
        pytest.param(lambda lines: replace_in_line(lines, 8, b"Z", b""), "line 8: due", id="no UTC offset"),
        pytest.param(lambda lines: [*lines[:7], b"[" * 3_000_000], "line 8: the line is longer", id="oversized line"),
        pytest.param(
            lambda lines: [b"\n".join(lines).decode().encode("utf-16")], "line 1: the line is not UTF-8", id="UTF-16"
        ),
    ],
)
def test_corrupt_backup_imports_nothing(run_cli, store, backup_path, tmp_path, corrupt_lines, expected_message):
    corrupt_path = tmp_path / "corrupt"
    corrupt_path.write_bytes(b"\n".join(corrupt_lines(backup_path.read_bytes().splitlines())))
    assert expected_message in run_cli("import", corrupt_path, expected_exit_code=2)
    assert not os.path.exists(store)


@sqlite_only
def test_export_does_not_overwrite_file_that_is_not_a_backup(run_cli, timers, store):
    timers.schedule("t", delay=9)
    assert "is not a backup" in run_cli("export", store, expected_exit_code=2)
    assert timers.stats()["t"].pending == 1
