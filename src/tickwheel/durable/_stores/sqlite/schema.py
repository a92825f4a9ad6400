"""The stored format of a SQLite store.

Column names are part of the format, so some differ from the names that Python uses:

    Column           Python name       Meaning
    timers.topic     topic_id          `topics.id`
    timers.wake      available_at_us   when the row can next be claimed: its lease's expiry if leased, or else `due`
    timers.holder    lease_token       positive while leased, or else NO_LEASE_TOKEN
    timers.due       due_us            this and the following columns are the fields of `Row`, also in table `dead`
    timers.shift     due_offset_us
    timers.stamp     generation_id
    timers.rhythm    schedule_hash
    timers.note      attempt_metadata
    topics.timers    timer_count       rows in table `timers`, including tombstones
    topics.dead      dead_count        rows in table `dead`, which holds the dead letters
    topics.claims    claim_count       rows claimed so far
    topics.lateness  lateness_seconds  the sum, over those rows, of the claim time minus `due`

The state of a row in `timers` is derived from three columns:

    holder > 0  attempt  body      State
    no          any      not NULL  pending
    yes         > 0      not NULL  running
    yes         0        not NULL  pending, with a superseded lease
    yes         0        NULL      tombstone: the timer was deleted, and only its superseded lease remains
"""

from tickwheel.durable._stores.protocol import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"tkwl")

# SQLite encodes this in as many bytes as a real token, so that a claim never grows a row and splits its page.
NO_LEASE_TOKEN = -(2**46)

CREATE_SCHEMA = f"""
CREATE TABLE topics (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, paused INTEGER NOT NULL DEFAULT 0,
    timers INTEGER NOT NULL DEFAULT 0, dead INTEGER NOT NULL DEFAULT 0,
    claims INTEGER NOT NULL DEFAULT 0, lateness REAL NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE timers (
    id INTEGER PRIMARY KEY, topic INTEGER NOT NULL, key TEXT NOT NULL, wake INTEGER NOT NULL,
    holder INTEGER NOT NULL DEFAULT {NO_LEASE_TOKEN}, due INTEGER NOT NULL, shift INTEGER NOT NULL DEFAULT 0,
    stamp INTEGER NOT NULL, rhythm INTEGER NOT NULL DEFAULT 0, attempt INTEGER NOT NULL DEFAULT 0,
    note BLOB NOT NULL DEFAULT x'', body BLOB
) STRICT;
CREATE UNIQUE INDEX timers_by_key ON timers (topic, key);
CREATE INDEX timers_by_wake ON timers (topic, holder > 0, wake);
CREATE TABLE dead (
    topic INTEGER, key TEXT, due INTEGER NOT NULL, shift INTEGER NOT NULL, stamp INTEGER NOT NULL,
    rhythm INTEGER NOT NULL, attempt INTEGER NOT NULL, note BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (topic, key)
) STRICT;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
"""
