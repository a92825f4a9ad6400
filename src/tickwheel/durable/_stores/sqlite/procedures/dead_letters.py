"""The procedures that insert and replay dead letters."""

from tickwheel.durable._stores.sqlite.procedures.common import (
    CREATE_TOPIC,
    HAS_DEAD_LETTER,
    HAS_KEY,
    HAS_NO_ROW,
    IS_LIVE_ROW,
    REPLACE_ON_CONFLICT,
    RESULT,
    TOPIC_ID,
    add_to_counter,
    define_procedure,
    increment_counter,
    set_result,
    unpack_row,
)

INSERT_DEAD_LETTER = define_procedure(
    "insert_dead_letter",
    "row",
    f"""
    {CREATE_TOPIC};
    INSERT OR IGNORE INTO dead VALUES ({TOPIC_ID}, {unpack_row("NEW.row")});
    {set_result("changes()")};
    {increment_counter("dead", RESULT)};""",
)

REPLAY_DEAD_LETTER = define_procedure(
    "replay_dead_letter",
    "key",
    f"""
    {set_result(f"{HAS_DEAD_LETTER} AND NOT EXISTS (SELECT 1 FROM timers WHERE {IS_LIVE_ROW})", "NEW.now_us")};
    {increment_counter("timers", f"{RESULT} AND {HAS_NO_ROW}")};
    INSERT INTO timers (topic, key, wake, due, shift, stamp, body)
        SELECT topic, key, NEW.now_us, NEW.now_us, NEW.now_us - due, stamp, body
        FROM dead WHERE {RESULT} AND {HAS_KEY} {REPLACE_ON_CONFLICT};
    DELETE FROM dead WHERE {RESULT} AND {HAS_KEY};
    {add_to_counter("dead", "-changes()")};""",
)
