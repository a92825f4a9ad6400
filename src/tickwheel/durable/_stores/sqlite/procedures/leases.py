"""The procedures that begin and end leases."""

from tickwheel.durable._rows import LeaseStatus, RowAction
from tickwheel.durable._stores.protocol import MAX_RESULT_BYTES
from tickwheel.durable._stores.sqlite.procedures.common import (
    CLEAR_LEASE,
    HAS_DEAD_LETTER,
    HAS_KEY,
    RESULT,
    ROW_VALUES,
    STATE,
    THIS_CALL,
    TOPIC_ID,
    add_to_counter,
    define_procedure,
    increment_counter,
    set_result,
    unpack_row,
)
from tickwheel.durable._stores.sqlite.schema import NO_LEASE_TOKEN
from tickwheel.durable._stores.sqlite.sql import (
    select_next_available,
)

UNPAUSED_TOPIC_ID = "(SELECT id FROM topics WHERE name = NEW.topic AND NOT paused)"
IS_EXPIRED = f"topic = {UNPAUSED_TOPIC_ID} AND (holder > 0) = 1 AND wake <= NEW.now_us"
IS_DUE = f"topic = {UNPAUSED_TOPIC_ID} AND (holder > 0) = 0 AND wake <= NEW.now_us"
SELECT_SIZES = "SELECT id, length(body) AS size FROM timers INDEXED BY timers_by_wake"

# The STATE of a claim is [bytes claimed by it and by the earlier calls, ids].
CLAIMED_BYTES = "coalesce((SELECT state ->> 0 FROM results WHERE call_index = NEW.call_index - 1), 0)"
FROM_CLAIMABLE = f"""FROM (
    SELECT * FROM ({SELECT_SIZES} WHERE {IS_EXPIRED} ORDER BY wake LIMIT NEW.row_limit)
    UNION ALL SELECT * FROM ({SELECT_SIZES} WHERE {IS_DUE} ORDER BY wake LIMIT NEW.row_limit)
    LIMIT NEW.row_limit)"""
CLAIM_STATE = f"jsonb_array({CLAIMED_BYTES} + total(size), jsonb_group_array(id))"
# A running total is slow, so it is computed only if the rows exceed MAX_RESULT_BYTES.
SELECT_CLAIM_STATE = f"""(
    SELECT iif({CLAIMED_BYTES} + total(size) <= {MAX_RESULT_BYTES}, {CLAIM_STATE}, (
        SELECT {CLAIM_STATE}
        FROM (SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS preceding_size {FROM_CLAIMABLE})
        WHERE {CLAIMED_BYTES} + preceding_size <= {MAX_RESULT_BYTES}))
    {FROM_CLAIMABLE})"""
CLAIMED_IDS = f"jsonb_each({STATE}, '$[1]') AS ids"
FROM_CLAIMED = f"FROM {CLAIMED_IDS} CROSS JOIN timers ON timers.id = ids.value"
COLUMN_ARRAYS = ", ".join([f"json_group_array({value})" for value in (*ROW_VALUES[:-1], "length(body)")])

# Returns now_us, the next available_at_us, and an array for each of ROW_VALUES, with lengths in place of the bodies.
# Those are in the output blob.
CLAIM_TIMERS = define_procedure(
    "claim_timers",
    "row_limit lease_token lease_us",
    f"""
    DELETE FROM timers WHERE {IS_EXPIRED} AND body IS NULL;
    {add_to_counter("timers", "-changes()")};
    {CLEAR_LEASE} WHERE {IS_EXPIRED} AND attempt = 0;
    {set_result(state=SELECT_CLAIM_STATE)};
    UPDATE timers SET holder = NEW.lease_token, wake = NEW.now_us + NEW.lease_us, attempt = attempt + 1
        WHERE id IN (SELECT value FROM {CLAIMED_IDS});
    UPDATE topics
        SET claims = claims + changes(), lateness = lateness + (SELECT total(NEW.now_us - due) / 1e6 {FROM_CLAIMED})
        WHERE changes() AND name = NEW.topic;
    UPDATE results SET (result, output_blob) = (
        SELECT json_array(NEW.now_us, {select_next_available("NEW.topic")}, {COLUMN_ARRAYS}), group_concat(body, '')
        {FROM_CLAIMED}
    ) WHERE {THIS_CALL};""",
)

SELECT_COMPLETED_IDS = f"""(
    SELECT json_group_array((
        SELECT id FROM timers WHERE topic = {TOPIC_ID} AND key = keys.value AND holder = NEW.lease_token AND attempt
    )) FROM jsonb_each(NEW.keys) AS keys)"""

# Returns for each key the id of the row that was deleted, or null.
DELETE_COMPLETED = define_procedure(
    "delete_completed",
    "lease_token keys",
    f"""
    {set_result(SELECT_COMPLETED_IDS)};
    DELETE FROM timers WHERE id IN (SELECT value FROM json_each({RESULT}));
    {add_to_counter("timers", "-changes()")};""",
)

RUNNING_ID = f"""(
    SELECT id FROM timers
    WHERE topic = {TOPIC_ID} AND key = updates.value ->> 0 AND holder = updates.value ->> 1 AND attempt)"""
FROM_UPDATES = "FROM jsonb_each(NEW.updates) AS updates"

# The usual case of END_LEASE, in bulk. `updates` has [key, lease_token, due_us, due_offset_us, attempt,
# attempt_metadata] for each lease. Returns for each the id of the running row that was updated, or null.
UPDATE_RUNNING = define_procedure(
    "update_running",
    "earliest_due_us updates",
    f"""
    {set_result(f"(SELECT json_group_array({RUNNING_ID}) {FROM_UPDATES})", "NEW.earliest_due_us")};
    UPDATE timers SET
        holder = {NO_LEASE_TOKEN}, wake = value ->> 2, due = value ->> 2, shift = value ->> 3, attempt = value ->> 4,
        note = unhex(value ->> 5)
        {FROM_UPDATES} WHERE timers.id = {RUNNING_ID};""",
)

IS_HELD_ROW = f"{HAS_KEY} AND holder = NEW.lease_token"
SELECT_LEASE_STATUS = f"""coalesce((
    SELECT CASE
        WHEN attempt = 0 AND NEW.keep_superseded THEN {LeaseStatus.KEPT:d}
        WHEN attempt = 0 OR NEW.row_action != {RowAction.NONE:d} THEN {LeaseStatus.ENDED:d} END
    FROM timers WHERE {IS_HELD_ROW}), {LeaseStatus.STALE:d})"""
SELECT_NEXT_DUE = f"(SELECT iif(attempt, NEW.due_us, due) FROM timers WHERE {IS_HELD_ROW} AND body NOT NULL)"
IS_ENDED_ROW = f"{RESULT} = {LeaseStatus.ENDED:d} AND {IS_HELD_ROW}"
ADDS_DEAD_LETTER = f"NEW.dead_letter NOT NULL AND EXISTS (SELECT 1 FROM timers WHERE {IS_ENDED_ROW} AND attempt)"

# Returns a LeaseStatus. A row with `attempt = 0` has a superseded lease, so the transition does not apply to it.
END_LEASE = define_procedure(
    "end_lease",
    "key lease_token row_action keep_superseded dead_letter due_us due_offset_us attempt attempt_metadata",
    f"""
    {set_result(SELECT_LEASE_STATUS, SELECT_NEXT_DUE)};
    {increment_counter("dead", f"{ADDS_DEAD_LETTER} AND NOT {HAS_DEAD_LETTER}")};
    REPLACE INTO dead SELECT {TOPIC_ID}, {unpack_row("NEW.dead_letter")} WHERE {ADDS_DEAD_LETTER};
    DELETE FROM timers WHERE {IS_ENDED_ROW} AND iif(attempt, NEW.row_action = {RowAction.DELETE:d}, body IS NULL);
    {add_to_counter("timers", "-changes()")};
    UPDATE timers SET
        holder = {NO_LEASE_TOKEN}, wake = NEW.due_us, due = NEW.due_us, shift = NEW.due_offset_us,
        attempt = NEW.attempt, note = unhex(NEW.attempt_metadata)
        WHERE {IS_ENDED_ROW} AND attempt;
    {CLEAR_LEASE} WHERE NOT changes() AND {IS_ENDED_ROW};""",
)
