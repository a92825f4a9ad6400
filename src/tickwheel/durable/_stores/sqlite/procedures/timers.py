"""The procedures that insert, replace, reschedule and delete timers."""

from tickwheel.durable._stores.sqlite.procedures.common import (
    CREATE_TOPIC,
    HAS_NO_ROW,
    IS_LIVE_ROW,
    REPLACE_ON_CONFLICT,
    RESULT,
    ROW_VALUES,
    STATE,
    THIS_CALL,
    TOPIC_ID,
    Procedure,
    add_to_counter,
    define_procedure,
    increment_counter,
    set_result,
    unpack_row,
)
from tickwheel.durable._stores.sqlite.sql import (
    EARLIEST_AVAILABLE,
    LIVE_STATE,
    ROW_COLUMNS,
)

# An inserted row gets max(id) + 1 and an updated row keeps its id, so max(id) grows by the number inserted.
MAX_ID = "coalesce((SELECT max(id) FROM timers), 0)"


def _define_one_shot_upsert(name: str, body: str) -> Procedure:
    """`rows` has [key, due_us, generation_id, ...] for each new one-shot, from which `body` is evaluated."""
    return define_procedure(
        name,
        "earliest_due_us rows",
        f"""
        {CREATE_TOPIC};
        {set_result(available_at_us="NEW.earliest_due_us", state=MAX_ID)};
        INSERT INTO timers (topic, key, wake, due, stamp, body)
            SELECT
                {TOPIC_ID}, jsonb_extract(value, '$[0]'), jsonb_extract(value, '$[1]'), jsonb_extract(value, '$[1]'),
                jsonb_extract(value, '$[2]'), {body}
            FROM jsonb_each(NEW.rows) WHERE true {REPLACE_ON_CONFLICT};
        {add_to_counter("timers", f"{MAX_ID} - {STATE}")};""",
    )


# A row ends with its body, which is UTF-8, as text; or with its one-based position and length in the input blob.
UPSERT_ONE_SHOTS = _define_one_shot_upsert("upsert_one_shots", "CAST(jsonb_extract(value, '$[3]') AS BLOB)")
UPSERT_LARGE_ONE_SHOTS = _define_one_shot_upsert(
    "upsert_large_one_shots", "substr(NEW.input_blob, value ->> 3, value ->> 4)"
)

# The usual single `schedule`: a new one-shot that needs no notification. It has no result to encode or read, and it
# changes no row in any other case.
DEFINE_UPSERT_SILENTLY = f"""
    CREATE TEMP VIEW IF NOT EXISTS upsert_silently (topic, key, due_us, generation_id, body) AS VALUES (0, 0, 0, 0, 0);
    CREATE TEMP TRIGGER IF NOT EXISTS run_upsert_silently INSTEAD OF INSERT ON upsert_silently
    WHEN (SELECT NEW.due_us >= {EARLIEST_AVAILABLE} FROM topics WHERE name = NEW.topic) BEGIN
        {increment_counter("timers", HAS_NO_ROW)};
        INSERT INTO timers (topic, key, wake, due, stamp, body)
            VALUES ({TOPIC_ID}, NEW.key, NEW.due_us, NEW.due_us, NEW.generation_id, NEW.body) {REPLACE_ON_CONFLICT};
    END"""
UPSERT_SILENTLY = "INSERT INTO upsert_silently VALUES (?, ?, ?, ?, ?)"

HAS_SAME_SCHEDULE = "NEW.schedule_hash AND rhythm = NEW.schedule_hash"
SELECT_KEPT_ROW = f"""
    SELECT json_array({", ".join(ROW_VALUES)}, {LIVE_STATE}) FROM timers
    WHERE {IS_LIVE_ROW} AND (NEW.if_absent OR {HAS_SAME_SCHEDULE})"""

# Returns the existing row if it was kept. For one row it is faster than UPSERT_TIMERS, which builds transient tables.
UPSERT_TIMER = define_procedure(
    "upsert_timer",
    "if_absent key due_us due_offset_us generation_id schedule_hash attempt attempt_metadata body",
    f"""
    {CREATE_TOPIC};
    UPDATE timers SET body = unhex(NEW.body) WHERE NOT NEW.if_absent AND {IS_LIVE_ROW} AND {HAS_SAME_SCHEDULE};
    {set_result(f"({SELECT_KEPT_ROW})", "NEW.due_us")};
    {increment_counter("timers", HAS_NO_ROW)};
    INSERT INTO timers (topic, wake, {ROW_COLUMNS}) VALUES (
        {TOPIC_ID}, NEW.due_us, NEW.key, NEW.due_us, NEW.due_offset_us, NEW.generation_id, NEW.schedule_hash,
        NEW.attempt, unhex(NEW.attempt_metadata), unhex(NEW.body)
    ) {REPLACE_ON_CONFLICT} WHERE {RESULT} IS NULL;""",
)

# Each of `rows` is an array of the values of ROW_COLUMNS.
IS_REQUESTED_ROW = f"topic = {TOPIC_ID} AND timers.key = request.value ->> 0 AND body NOT NULL"
SELECT_KEPT_ROWS = f"""(
    SELECT json_group_array(json((
        SELECT json_array({", ".join(ROW_VALUES)}, {LIVE_STATE}) FROM timers
        WHERE {IS_REQUESTED_ROW} AND (NEW.if_absent OR rhythm AND rhythm = request.value ->> 4)
    ))) FROM jsonb_each(NEW.rows) AS request)"""

# Returns for each request the existing row if it was kept, with its previous body, or else null.
UPSERT_TIMERS = define_procedure(
    "upsert_timers",
    "if_absent earliest_due_us rows",
    f"""
    {CREATE_TOPIC};
    {set_result(SELECT_KEPT_ROWS, "NEW.earliest_due_us", MAX_ID)};
    INSERT INTO timers (topic, wake, {ROW_COLUMNS})
        SELECT {TOPIC_ID}, value ->> 1, {unpack_row("value")} FROM jsonb_each(NEW.rows) WHERE true
        {REPLACE_ON_CONFLICT} WHERE body IS NULL OR NOT (NEW.if_absent OR rhythm AND rhythm = excluded.rhythm);
    UPDATE timers SET body = unhex(request.value ->> 7) FROM jsonb_each(NEW.rows) AS request
        WHERE (SELECT NOT NEW.if_absent AND changes() < json_array_length(NEW.rows))
        AND timers.id = (SELECT id FROM timers WHERE {IS_REQUESTED_ROW}) AND body != unhex(request.value ->> 7);
    {add_to_counter("timers", f"{MAX_ID} - {STATE}")};""",
)

IS_PENDING_ROW = f"{IS_LIVE_ROW} AND {LIVE_STATE} = 'pending'"

RESCHEDULE_TIMER = define_procedure(
    "reschedule_timer",
    "key due_us",
    f"""
    {set_result(f"EXISTS (SELECT 1 FROM timers WHERE {IS_PENDING_ROW})", "NEW.due_us")};
    UPDATE timers SET wake = iif(holder > 0, wake, NEW.due_us), due = NEW.due_us, shift = 0, attempt = 0, note = x''
        WHERE {IS_PENDING_ROW};""",
)

IS_DELETABLE = f"body NOT NULL AND instr(NEW.states, {LIVE_STATE})"
SELECT_DELETED_STATES = f"""(
    SELECT json_group_array(coalesce(
        (SELECT {LIVE_STATE} || iif(rhythm, ' repeat', '') FROM timers
            WHERE topic = {TOPIC_ID} AND key = keys.value AND {IS_DELETABLE}),
        (SELECT 'dead' FROM dead WHERE instr(NEW.states, 'dead') AND topic = {TOPIC_ID} AND key = keys.value)
    )) FROM jsonb_each(NEW.keys) AS keys)"""


def _define_deletion(name: str, key_condition: str) -> Procedure:
    """Its result has for each key the deleted row's state, followed by " repeat" for a repeat, or else null.

    A leased row becomes a tombstone.
    """
    has_listed_key = f"topic = {TOPIC_ID} AND {key_condition}"
    return define_procedure(
        name,
        "keys states",
        f"""
        {set_result(SELECT_DELETED_STATES)};
        DELETE FROM dead WHERE (SELECT instr({RESULT}, 'dead')) AND {has_listed_key}
            AND NOT EXISTS (SELECT 1 FROM timers WHERE topic = dead.topic AND key = dead.key AND {IS_DELETABLE});
        {add_to_counter("dead", "-changes()")};
        DELETE FROM timers WHERE {has_listed_key} AND holder < 0 AND {IS_DELETABLE};
        UPDATE results SET state = changes() WHERE {THIS_CALL};
        {add_to_counter("timers", f"-{STATE}")};
        UPDATE timers SET body = NULL, attempt = 0
            WHERE (SELECT {STATE} < json_array_length(NEW.keys)) AND {has_listed_key} AND {IS_DELETABLE};""",
    )


DELETE_TIMERS = _define_deletion("delete_timers", "key IN (SELECT value FROM jsonb_each(NEW.keys))")
DELETE_TIMER = _define_deletion("delete_timer", "key = NEW.keys ->> 0")  # for one key; it builds no transient index
