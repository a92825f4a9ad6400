"""Writes the fixtures of a stored format with the installed tickwheel, which must be the release that has the format.

    python -m tests.compatibility.write_fixtures tests/compatibility/fixtures/format-1

Each store gets every kind of timer in every state. Beside it go its backup, and what that release reads from it.
Leases and pending due times are 100 years long, so that the fixtures mean the same on any date.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import apsw
import msgspec

from tests.compatibility.snapshots import REPEAT_DECLARATIONS, claim_due_timers, dump_redis, read_store
from tests.support import servers
from tickwheel import GiveUp, Retry, RetryAfter
from tickwheel.durable import Timers

CENTURY = "36500d"
PAYLOAD = {"é": [1.5, None, True, 2**53, "line\nbreak"], "empty": {}}


def claim_one(timers, topic, lease=CENTURY, **options):
    timers.schedule(topic, PAYLOAD, **options)
    (delivery,) = timers.claim(topic, wait=5, lease=lease)
    return delivery


def populate_store(timers):
    """Returns the deliveries whose leases stay open."""
    timers.schedule("pending", PAYLOAD, key="delay", delay=CENTURY)
    timers.schedule("pending", "text", key="at", at="2130-01-31T09:00:00.123456", tz="Asia/Kolkata")
    timers.schedule("pending", 1, key="retry", delay=CENTURY, retry=Retry(3, "2s", 1.5, "1m", "1s"))
    timers.schedule("pending", key="ключ /:{a}\n🙂", delay=CENTURY)
    timers.schedule("pending", "generated key", delay=CENTURY)
    timers.schedule_many("repeats", REPEAT_DECLARATIONS)
    timers.schedule("paused", key="overdue", delay=0)
    timers.pause("paused")
    timers.pause("paused.empty")

    running = []
    for kind, options in {"one-shot": {"delay": 0}, "repeat": {"every": "36600d", "first": 0}}.items():
        running.append(claim_one(timers, "running", key=kind, **options))
        running.append(claim_one(timers, "running", key=f"replaced {kind}", **options))
        timers.schedule("running", "replacement", key=f"replaced {kind}", delay=0)
        running.append(claim_one(timers, "running", key=f"cancelled {kind}", **options))
        timers.cancel("running", f"cancelled {kind}")
        timers.fail(claim_one(timers, "retrying", key=kind, **options), RetryAfter(CENTURY))
        timers.fail(claim_one(timers, "dead", key=kind, **options), GiveUp("no such plan"))
    timers.fail(claim_one(timers, "dead", key="exhausted", delay=0, retry=Retry(1)), "last attempt")
    timers.fail(claim_one(timers, "dead", key="scheduled again", delay=0), GiveUp())
    timers.schedule("dead", "live", key="scheduled again", delay=CENTURY)

    timers.schedule("missed", key="repeat", every="10ms")
    time.sleep(0.1)
    running += timers.claim("missed", lease=CENTURY)

    timers.fail(claim_one(timers, "due.retry", key="one-shot", delay=0), RetryAfter(0))
    claim_one(timers, "due.expired", lease="1ms", key="one-shot", delay=0)
    timers.fail(claim_one(timers, "due.replayed", key="one-shot", delay=0), GiveUp())
    timers.replay("due.replayed")
    timers.schedule("due.overdue", PAYLOAD, key="one-shot", at="2020-01-01T00:00Z")
    timers.schedule("due.overdue", PAYLOAD, key="repeat", every=CENTURY, first=0)
    timers.schedule("unreadable", key="damaged", delay=CENTURY)
    return running


def write_fixture(directory, name, location, damage_record, save_store):
    with Timers(location) as timers:
        running = populate_store(timers)
    damage_record()
    save_store()
    command = [sys.executable, "-m", "tickwheel", "export", "--store", location]
    (directory / f"{name}.backup.jsonl").write_bytes(subprocess.check_output(command))
    with Timers(location) as timers:
        expected = read_store(timers) | {"running": running, "due": claim_due_timers(timers)}
    (directory / f"{name}.expected.json").write_bytes(msgspec.json.format(msgspec.json.encode(expected), indent=1))


def write_sqlite_fixture(directory, path):
    def damage_record():
        with closing(apsw.Connection(str(path))) as connection:
            connection.execute("UPDATE timers SET body = x'5b7bff' WHERE key = 'damaged'")

    write_fixture(
        directory,
        "sqlite",
        str(path),
        damage_record,
        lambda: (directory / "store.sqlite").write_bytes(path.read_bytes()),
    )


def write_redis_fixture(directory, server, name, shard_count):
    def damage_record():
        for key in server.client.keys("*:unreadable:rows"):
            server.client.hset(key, "damaged", server.client.hget(key, "damaged")[:-1] + b"\xff")

    def save_store():
        (directory / f"{name}.keys.json").write_text(json.dumps(dump_redis(server.client), indent=1))

    server.client.flushall()
    write_fixture(directory, name, f"{server.url}?shards={shard_count}", damage_record, save_store)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch_directory, servers.RedisServer(scratch_directory) as redis_server:
        write_sqlite_fixture(output_directory, Path(scratch_directory, "timers.db"))
        write_redis_fixture(output_directory, redis_server, "redis", 1)
        write_redis_fixture(output_directory, redis_server, "redis-sharded", 4)
