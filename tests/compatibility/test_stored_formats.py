"""Stores and backups that a released version wrote open with the same meaning. `write_fixtures.py` wrote them."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.compatibility.snapshots import REPEAT_DECLARATIONS, claim_due_timers, load_redis, read_store
from tests.support import servers
from tests.support.subprocesses import run_python
from tickwheel.durable import Delivery, Timers

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


def run_cli(*arguments):
    process = run_python("-m", "tickwheel", *arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def parse_backup(text):
    """The lines in a canonical order, since stores list keys in different orders."""
    return sorted(json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines())


@pytest.fixture(params=["sqlite", "redis", "redis-sharded"])
def fixture_name(request):
    return request.param


@pytest.fixture
def expected(fixture_name):
    return json.loads((FIXTURES / f"{fixture_name}.expected.json").read_bytes())


@pytest.fixture
def backup_path(fixture_name):
    return FIXTURES / f"{fixture_name}.backup.jsonl"


@pytest.fixture
def released_store(fixture_name, tmp_path):
    if fixture_name == "sqlite":
        yield str(shutil.copy(FIXTURES / "store.sqlite", tmp_path))
        return
    with servers.RedisServer(tmp_path) as server:
        load_redis(server.client, json.loads((FIXTURES / f"{fixture_name}.keys.json").read_bytes()))
        yield server.url


@pytest.fixture
def released_timers(released_store):
    with Timers(released_store, create=False) as timers:
        yield timers


def test_records_and_counters_match_the_release(released_timers, expected):
    snapshot = read_store(released_timers)
    assert snapshot["stats"] == expected["stats"]
    for record, expected_record in zip(snapshot["records"], expected["records"], strict=True):
        if record["topic"] == "unreadable":  # this error is generated on each read, not stored
            assert record.pop("error").startswith("the stored record cannot be read")
            del expected_record["error"]
        assert record == expected_record


def test_due_timers_keep_their_delivery_id_and_attempt(released_timers, expected):
    assert claim_due_timers(released_timers) == expected["due"]


def test_redeclaring_a_stored_repeat_changes_nothing(released_timers):
    records = read_store(released_timers)["records"]
    released_timers.schedule_many("repeats", REPEAT_DECLARATIONS)
    assert read_store(released_timers)["records"] == records


def test_open_leases_block_replacements_until_acknowledged(released_timers, expected):
    assert released_timers.claim("running") == []
    assert released_timers.ack(msgspec.convert(expected["running"], list[Delivery])) == []
    assert sorted(each.key for each in released_timers.claim("running")) == ["replaced one-shot", "replaced repeat"]
    assert released_timers.get("running", "one-shot") is None
    assert released_timers.get("running", "repeat").state == "pending"


def test_dead_letters_with_a_free_key_are_replayed(released_timers):
    assert released_timers.replay("dead") == 2
    assert sorted(each.key for each in released_timers.claim("dead")) == ["exhausted", "one-shot"]


def test_export_matches_the_released_backup(released_store, backup_path):
    assert parse_backup(run_cli("export", "--store", released_store)) == parse_backup(backup_path.read_text())


def test_released_backup_imports_without_loss(backup_path, tmp_path):
    run_cli("import", backup_path, "--store", tmp_path / "new.db")
    assert parse_backup(run_cli("export", "--store", tmp_path / "new.db")) == parse_backup(backup_path.read_text())
