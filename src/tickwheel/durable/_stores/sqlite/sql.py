"""The SQL of reads and of lease renewal, and the fragments that `procedures` shares. `schema` describes the tables."""

from tickwheel._time.units import NEVER

IS_RUNNING = "(holder > 0 AND attempt > 0)"
LIVE_STATE = f"iif({IS_RUNNING}, 'running', 'pending')"

ROW_COLUMNS = "key, due, shift, stamp, rhythm, attempt, note, body"  # in the order of Row's fields
SELECT_LIVE = f"SELECT {ROW_COLUMNS}, {LIVE_STATE} FROM timers"
SELECT_DEAD = f"SELECT {ROW_COLUMNS}, 'dead' FROM dead"

# Correlated with a query on `topics`. SQLite uses the expression in timers_by_wake only for a comparison of the form
# `(holder > 0) = value`.
FROM_LEASED = "FROM timers INDEXED BY timers_by_wake WHERE topic = topics.id AND (holder > 0) = 1"
FROM_UNLEASED = "FROM timers INDEXED BY timers_by_wake WHERE topic = topics.id AND (holder > 0) = 0"
EARLIEST_AVAILABLE = f"""min(
    coalesce((SELECT min(wake) {FROM_UNLEASED}), {NEVER}), coalesce((SELECT min(wake) {FROM_LEASED}), {NEVER}))"""


def select_topic_id(name: str) -> str:
    return f"(SELECT id FROM topics WHERE name = {name})"


def select_next_available(name: str) -> str:
    """The time at which a row of the topic can next be claimed, or NEVER."""
    return f"coalesce((SELECT {EARLIEST_AVAILABLE} FROM topics WHERE name = {name} AND NOT paused), {NEVER})"


# Parameter: a JSON array of topics.
SELECT_NEXT_AVAILABLE = f"SELECT json_group_array({select_next_available('value')}) FROM json_each(?)"

# Parameter: now_us.
SELECT_STATS = f"""
    SELECT
        name,
        timers - (SELECT count(*) {FROM_LEASED} AND body IS NULL) AS live_count,
        (SELECT count(*) {FROM_LEASED} AND attempt) AS running_count,
        dead,
        paused,
        max(? - {EARLIEST_AVAILABLE}, 0) AS overdue_us,
        claims,
        lateness
    FROM topics ORDER BY name"""

_IN_TOPIC = f"topic = {select_topic_id('?1')}"

# Parameters: topic, key.
SELECT_ROW = f"""
    {SELECT_LIVE} WHERE {_IN_TOPIC} AND key = ?2 AND body NOT NULL
    UNION ALL {SELECT_DEAD} WHERE {_IN_TOPIC} AND key = ?2 LIMIT 1"""

# Parameters: topic, limit.
SELECT_UPCOMING = f"""
    {SELECT_LIVE} INDEXED BY timers_by_wake WHERE {_IN_TOPIC} AND (holder > 0) = 0 ORDER BY wake LIMIT ?2"""

# Parameters: topic, first key, prefix. UTF-8 never contains the byte FF, so prefix || FF sorts after every key that
# starts with the prefix.
_IN_KEY_RANGE = f"{_IN_TOPIC} AND key >= ?2 AND key < ?3 || CAST(x'ff' AS TEXT)"
_SCAN_LIVE = f"{SELECT_LIVE} WHERE body NOT NULL AND {_IN_KEY_RANGE}"
_SCAN_RUNNING = f"{SELECT_LIVE} INDEXED BY timers_by_wake WHERE (holder > 0) = 1 AND attempt AND {_IN_KEY_RANGE}"
_SCAN_DEAD = f"{SELECT_DEAD} WHERE {_IN_KEY_RANGE}"
SCAN_BY_SCOPE = {
    "all": f"{_SCAN_LIVE} UNION ALL {_SCAN_DEAD} ORDER BY key",
    "live": f"{_SCAN_LIVE} ORDER BY key",
    "running": f"{_SCAN_RUNNING} ORDER BY key",
    "dead": f"{_SCAN_DEAD} ORDER BY key",
}

# Parameter 1 is a JSON array of [topic, key, lease_token], and parameter 2 is expiry_us.
_FROM_LEASE = f"""
    FROM timers WHERE topic = {select_topic_id("lease.value ->> 0")}
    AND timers.key = lease.value ->> 1 AND holder = lease.value ->> 2"""
_SET_EXPIRIES = (
    f"UPDATE timers SET wake = ?2 WHERE id IN (SELECT (SELECT id {_FROM_LEASE}) FROM jsonb_each(?1) AS lease)"
)
EXTEND_LEASES = f"{_SET_EXPIRIES} AND wake <= ?2"
SHORTEN_LEASES = f"{_SET_EXPIRIES} AND wake > ?2"
SELECT_EXPIRIES = f"SELECT json_group_array((SELECT wake {_FROM_LEASE})) FROM jsonb_each(?1) AS lease"
