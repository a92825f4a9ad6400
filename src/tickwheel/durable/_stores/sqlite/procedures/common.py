"""How a procedure is defined, and the SQL fragments that procedures share."""

from typing import NamedTuple

from tickwheel.durable._stores.sqlite.schema import NO_LEASE_TOKEN
from tickwheel.durable._stores.sqlite.sql import (
    EARLIEST_AVAILABLE,
    select_topic_id,
)


class Procedure(NamedTuple):
    definition: str
    # Each takes calls, call_count, now_us and input_blob. It returns the results, each notification's topic and time,
    # and the calls' output blobs, concatenated.
    invocation: str
    single_invocation: str  # faster, for a call_count of 1
    has_output_blob: bool  # if so, each result ends with the lengths of its parts of that blob


def define_procedure(name: str, parameters: str, body: str) -> Procedure:
    """In `body`, the arguments are NEW.topic and NEW.<parameter>. It also has NEW.now_us and NEW.call_index.

    Large values are several times faster outside JSON: as a part of NEW.input_blob, or in the call's `output_blob`.
    """
    columns = ["topic", *parameters.split()]
    arguments = ", ".join([f"jsonb_extract(value, '$[{index}]')" for index in range(len(columns))])
    first_arguments = ", ".join([f"jsonb_extract(:calls, '$[0][{index}]')" for index in range(len(columns))])
    definition = f"""
        CREATE TEMP TABLE IF NOT EXISTS results (
            call_index INTEGER PRIMARY KEY, state, notification, result, output_blob);
        CREATE TEMP VIEW IF NOT EXISTS {name} (call_index, now_us, input_blob, {", ".join(columns)})
            AS VALUES (0, 0, 0{", 0" * len(columns)});
        CREATE TEMP TRIGGER IF NOT EXISTS run_{name} INSTEAD OF INSERT ON {name} BEGIN {body} END"""
    select_results = """
        SELECT
            concat('[', group_concat(coalesce(result, 'null')), ']'),
            concat('[', group_concat(notification), ']'),
            CAST(group_concat(output_blob, '') AS BLOB)
        FROM results WHERE call_index < :call_count"""
    return Procedure(
        definition,
        f"INSERT INTO {name} SELECT key, :now_us, :input_blob, {arguments} FROM jsonb_each(:calls); {select_results}",
        f"INSERT INTO {name} VALUES (0, :now_us, :input_blob, {first_arguments}); {select_results}",
        has_output_blob="output_blob" in body,
    )


def set_result(result: str = "NULL", available_at_us: str | None = None, state: str = "NULL") -> str:
    """Set the call's RESULT, and its STATE, which is a local variable.

    Listeners are notified if a row will become available at `available_at_us`, and no other row is available by then.
    """
    notification = f"""(
        SELECT json_array(name, {available_at_us}) FROM topics
        WHERE name = NEW.topic AND NOT paused AND {available_at_us} < {EARLIEST_AVAILABLE})"""
    values = f"NEW.call_index, {state}, {notification if available_at_us else 'NULL'}, {result}"
    return f"REPLACE INTO results VALUES ({values}, NULL)"


def increment_counter(column: str, condition: str) -> str:
    return f"UPDATE topics SET {column} = {column} + 1 WHERE {condition} AND name = NEW.topic"


def add_to_counter(column: str, delta: str) -> str:
    return f"UPDATE topics SET {column} = {column} + ({delta}) WHERE ({delta}) AND name = NEW.topic"


def unpack_row(array: str) -> str:
    """The values of ROW_COLUMNS, from a JSON array."""
    return ", ".join([f"{array} ->> {index}" for index in range(6)]) + f", unhex({array} ->> 6), unhex({array} ->> 7)"


THIS_CALL = "call_index = NEW.call_index"
RESULT = f"(SELECT result FROM results WHERE {THIS_CALL})"
STATE = f"(SELECT state FROM results WHERE {THIS_CALL})"

TOPIC_ID = select_topic_id("NEW.topic")
CREATE_TOPIC = f"INSERT INTO topics (name) SELECT NEW.topic WHERE {TOPIC_ID} IS NULL"
HAS_KEY = f"topic = {TOPIC_ID} AND key = NEW.key"
IS_LIVE_ROW = f"{HAS_KEY} AND body NOT NULL"
HAS_NO_ROW = f"NOT EXISTS (SELECT 1 FROM timers WHERE {HAS_KEY})"
HAS_DEAD_LETTER = f"EXISTS (SELECT 1 FROM dead WHERE {HAS_KEY})"
ROW_VALUES = ("timers.key", "due", "shift", "stamp", "rhythm", "attempt", "hex(note)", "hex(body)")
CLEAR_LEASE = f"UPDATE timers SET holder = {NO_LEASE_TOKEN}, wake = due"

# A lease survives the replacement of its row, as a superseded lease.
REPLACE_ON_CONFLICT = """
    ON CONFLICT DO UPDATE SET
        wake = iif(holder > 0, wake, excluded.due), due = excluded.due, shift = excluded.shift,
        stamp = excluded.stamp, rhythm = excluded.rhythm, attempt = iif(holder > 0, 0, excluded.attempt),
        note = iif(holder > 0, x'', excluded.note), body = excluded.body"""
