"""The commands that schedule, inspect and modify timers and topics."""

import sys
from itertools import islice
from typing import Any

import click
import msgspec

from tickwheel import Retry
from tickwheel.cli._base import EXIT_NO_MATCH, store_command
from tickwheel.cli._output import (
    LINES_PER_WRITE,
    RECORD_COLUMNS,
    format_record_cells,
    print_json_lines,
    print_record,
    print_result,
    print_table,
)
from tickwheel.durable import Timers, TopicStats
from tickwheel.durable._internal import STATES, encode_json, get_backend, run_sync

MAX_TABLE_TEXT_LENGTH = 60
STATS_COLUMNS = ("TOPIC", "PENDING", "RUNNING", "DEAD", "OVERDUE", "PAUSED")
NOT_FOUND_MESSAGE = "no timer has that key"
CANCEL_MESSAGES = {
    "cancelled": "cancelled",
    "not_found": NOT_FOUND_MESSAGE,
    "running": "the timer is already running; it will not be retried",
    "dead": "the timer was a dead letter; it has been removed",
}

topic_argument = click.argument("topic")
delay_option = click.option("--in", "--delay", "delay", metavar="DURATION", help="Delay from now, such as 30m.")
at_option = click.option("--at", metavar="INSTANT", help="Due time, such as 2030-01-31T09:00:00Z.")
tz_option = click.option("--tz", metavar="ZONE", help="Time zone of a cron expression, or of --at without an offset.")


def add_key_parameters(function: Any) -> Any:
    """Accept the key as an argument after the topic (`key`), or as --key, like `schedule` (`key_option`)."""
    function = click.option("--key", "key_option", metavar="KEY")(function)
    return click.argument("key", required=False)(function)


def resolve_key(key: str | None, key_option: str | None) -> str:
    if (key is None) == (key_option is None):
        raise click.UsageError("specify exactly one key, as an argument or with --key")
    return key or key_option or ""


def exit_with_result(succeeded: bool, as_json: bool, json_value: object, text: str) -> None:
    print_result(as_json, json_value, text)
    sys.exit(0 if succeeded else EXIT_NO_MATCH)


@store_command("schedule", create_store=True)
@topic_argument
@click.option("--key", help="Generated if omitted.")
@delay_option
@at_option
@click.option("--every", metavar="DURATION")
@click.option("--cron", metavar="EXPRESSION")
@tz_option
@click.option("--payload", "payload_json", metavar="JSON", default="null")
@click.option("--first", metavar="DURATION", help="Delay before the first run of a recurring timer.")
@click.option("--align", is_flag=True, help="Measure --every from the Unix epoch.")
@click.option("--fixed-delay", is_flag=True, help="Measure --every from the end of each run.")
@click.option("--jitter", metavar="DURATION")
@click.option("--on-missed", type=click.Choice(["once", "all", "skip"], case_sensitive=False), default="once")
@click.option("--max-attempts", type=int)
@click.option("--replace/--no-replace", default=True, help="Whether to replace an existing timer with the same key.")
def schedule_timer(
    timers: Timers,
    as_json: bool,
    topic: str,
    payload_json: str,
    jitter: str | None,
    max_attempts: int | None,
    **options: Any,
) -> None:
    """Schedule a timer, with one of --in, --at, --every and --cron."""
    if sum(options[name] is not None for name in ("delay", "at", "every", "cron")) != 1:
        raise click.UsageError("specify exactly one of --in, --at, --every and --cron")
    try:
        payload = msgspec.json.decode(payload_json.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--payload is not JSON ({error}); enclose a string in double quotes") from None
    retry = None if max_attempts is None else Retry(max_attempts)
    print_record(timers.schedule(topic, payload, jitter=jitter or 0, retry=retry, **options), as_json)


@store_command("reset")
@topic_argument
@add_key_parameters
@delay_option
@at_option
@tz_option
def reset_timer(
    timers: Timers, as_json: bool, topic: str, key: str | None, key_option: str | None, **due_options: Any
) -> None:
    """Change the due time of a pending timer."""
    if (due_options["delay"] is None) == (due_options["at"] is None):
        raise click.UsageError("specify exactly one of --in and --at")
    was_reset = timers.reset(topic, resolve_key(key, key_option), **due_options)
    text = "rescheduled" if was_reset else "no pending timer has that key"
    exit_with_result(was_reset, as_json, {"reset": was_reset}, text)


@store_command("cancel")
@topic_argument
@add_key_parameters
def cancel_timer(timers: Timers, as_json: bool, topic: str, key: str | None, key_option: str | None) -> None:
    """Delete a timer or a dead letter."""
    (result,) = run_sync(get_backend(timers).cancel(topic, [resolve_key(key, key_option)]))
    was_cancelled = result == "cancelled"
    json_value = {"cancelled": True} if was_cancelled else {"cancelled": False, "reason": result}
    exit_with_result(was_cancelled, as_json, json_value, CANCEL_MESSAGES[result])


@store_command("get")
@topic_argument
@add_key_parameters
def get_timer(timers: Timers, as_json: bool, topic: str, key: str | None, key_option: str | None) -> None:
    """Show a timer."""
    record = timers.get(topic, resolve_key(key, key_option))
    if record is None:
        exit_with_result(False, as_json, None, NOT_FOUND_MESSAGE)
    else:
        print_record(record, as_json)


@store_command("list")
@topic_argument
@click.option("--state", type=click.Choice(STATES, case_sensitive=False))
@click.option("--prefix", help="List only the keys that start with this prefix.")
@click.option("--limit", type=click.IntRange(0, sys.maxsize))
def list_timers(timers: Timers, as_json: bool, topic: str, limit: int | None, **filters: Any) -> None:
    """List a topic's timers. With --json, print one per line."""
    records = islice(timers.list(topic, **filters), limit)
    if as_json:
        while encoded_records := [encode_json(record) for record in islice(records, LINES_PER_WRITE)]:
            print_json_lines(encoded_records)
    else:
        print_table(RECORD_COLUMNS, (format_record_cells(record, MAX_TABLE_TEXT_LENGTH) for record in records))


@store_command("stats")
def print_stats(timers: Timers, as_json: bool) -> None:
    """Show the statistics of each topic."""
    stats_by_topic = timers.stats()
    if as_json:
        print_json_lines([encode_json(stats_by_topic)])
    else:
        print_table(STATS_COLUMNS, [_format_stats_cells(topic, stats) for topic, stats in stats_by_topic.items()])


def _format_stats_cells(topic: str, stats: TopicStats) -> list[str]:
    counts = [f"{count:,}" for count in (stats.pending, stats.running, stats.dead)]
    return [topic, *counts, f"{stats.overdue:.3f}s", "yes" if stats.paused else "no"]


@store_command("pause")
@topic_argument
def pause_topic(timers: Timers, as_json: bool, topic: str) -> None:
    """Pause a topic's deliveries."""
    timers.pause(topic)
    print_result(as_json, {"paused": True}, f"{topic} is paused")


@store_command("resume")
@topic_argument
def resume_topic(timers: Timers, as_json: bool, topic: str) -> None:
    """Resume a paused topic."""
    timers.resume(topic)
    print_result(as_json, {"paused": False}, f"{topic} is running")


@store_command("replay")
@topic_argument
@add_key_parameters
def replay_dead_letters(timers: Timers, as_json: bool, topic: str, key: str | None, key_option: str | None) -> None:
    """Reschedule all dead letters, or one. Those whose key has a live timer are skipped."""
    replay_all = key is None and key_option is None
    count = timers.replay(topic, None if replay_all else resolve_key(key, key_option))
    exit_with_result(replay_all or count > 0, as_json, {"count": count}, f"{count:,} replayed")


@store_command("purge")
@topic_argument
@click.option("--state", type=click.Choice([*STATES, "all"], case_sensitive=False), required=True)
def purge_timers(timers: Timers, as_json: bool, topic: str, state: Any) -> None:
    """Delete a topic's timers that are in --state."""
    count = timers.purge(topic, state)
    print_result(as_json, {"count": count}, f"{count:,} removed")
