"""Text, table and JSON output. Control characters in stored data are escaped, so a terminal never interprets them."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice

import click

from tickwheel.durable import Record, Schedule
from tickwheel.durable._internal import encode_json

RECORD_COLUMNS = ("KEY", "STATE", "DUE", "REPEATS", "ATTEMPT", "PAYLOAD", "ERROR")
LINES_PER_WRITE = 1000

# U+0080 to U+009F in UTF-8. The JSON encoder escapes only the C0 control characters.
_C1_CONTROL_PATTERN = re.compile(rb"\xc2([\x80-\x9f])")


def escape_control_characters(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_json_lines(encoded_values: Iterable[bytes]) -> None:
    output = b"".join(encoded_value + b"\n" for encoded_value in encoded_values)
    sys.stdout.buffer.write(_C1_CONTROL_PATTERN.sub(lambda match: b"\\u%04x" % match[1][0], output))
    sys.stdout.buffer.flush()


def print_result(as_json: bool, json_value: object, text: str) -> None:
    if as_json:
        print_json_lines([encode_json(json_value)])
    else:
        click.echo(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the first LINES_PER_WRITE rows determine the column widths, so that a long table is streamed."""
    escaped_rows = ([escape_control_characters(str(cell)) for cell in row] for row in rows)
    batch = [list(header), *islice(escaped_rows, LINES_PER_WRITE)]
    widths = [max(map(len, column)) for column in zip(*batch, strict=True)]
    while batch:
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in batch))
        batch = list(islice(escaped_rows, LINES_PER_WRITE))


def print_record(record: Record, as_json: bool) -> None:
    fields = [("TOPIC", record.topic), *zip(RECORD_COLUMNS, format_record_cells(record), strict=True)]
    lines = [f"{name.lower():<8} {escape_control_characters(str(value))}" for name, value in fields]
    print_result(as_json, record, "\n".join(lines))


def format_record_cells(record: Record, max_text_length: int | None = None) -> list[object]:
    """Return a cell for each of RECORD_COLUMNS. The payload and the error are truncated to `max_text_length`."""
    return [
        record.key,
        record.state,
        record.due.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        _format_schedule(record.schedule),
        record.attempt,
        _truncate_text(encode_json(record.payload).decode(), max_text_length),
        _truncate_text(record.error or "-", max_text_length),
    ]


def _format_schedule(schedule: Schedule | None) -> str:
    if schedule is None:
        return "-"
    return f"every {schedule.every:.10g}s" if schedule.cron is None else f"{schedule.cron} {schedule.tz}"


def _truncate_text(text: str, max_length: int | None) -> str:
    return text if max_length is None or len(text) <= max_length else text[: max_length - 3] + "..."
