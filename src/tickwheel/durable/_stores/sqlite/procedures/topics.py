"""The procedures that pause and delete topics."""

from tickwheel.durable._stores.sqlite.procedures.common import (
    CREATE_TOPIC,
    THIS_CALL,
    define_procedure,
    set_result,
)
from tickwheel.durable._stores.sqlite.sql import (
    select_next_available,
)

SET_PAUSED = define_procedure(
    "set_paused",
    "paused",
    f"""
    {CREATE_TOPIC} AND NEW.paused;
    UPDATE topics SET paused = NEW.paused WHERE name = NEW.topic;
    {set_result()};
    UPDATE results SET notification = json_array(NEW.topic, {select_next_available("NEW.topic")}) WHERE {THIS_CALL};""",
)

DELETE_EMPTY_TOPIC = define_procedure(
    "delete_empty_topic",
    "",
    f"""
    DELETE FROM topics WHERE name = NEW.topic AND NOT (paused OR timers OR dead);
    {set_result()};""",
)
