"""The backup file format: JSON Lines, with one `BackupLine` on each line.

{"tickwheel":1}                      header, with FORMAT_VERSION
{"topic":"reports","paused":true}    a paused topic
{"topic":"orders","timer":{...}}     a timer, as a BackupRecord
{"end":1}                            trailer, with the number of timers, so that truncation is detected
"""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TypeAlias

import msgspec

from tickwheel.durable._backup_records import from_backup_record
from tickwheel.durable._client import Timers, get_backend
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._models import BackupRecord, StrictStruct, TopicStats
from tickwheel.durable._serialization import encode_json
from tickwheel.durable._validation import MAX_BATCH_SIZE, check_topic

FORMAT_VERSION = 1
BACKUP_FILE_PREFIX = b'{"tickwheel":'
MAX_LINE_LENGTH = 2 * 2**20
MAX_BATCH_TEXT_LENGTH = 8 * 2**20

ProgressCallback: TypeAlias = Callable[[int], object]


class BackupLine(StrictStruct):
    """Exactly one of `tickwheel`, `paused`, `timer` and `end` is set. The field names are part of the file format."""

    tickwheel: int | None = None
    topic: str | None = None
    paused: bool | None = None
    timer: BackupRecord | None = None
    end: int | None = None


_decode_line = msgspec.json.Decoder(BackupLine).decode


def write_backup(
    timers: Timers, stats_by_topic: Mapping[str, TopicStats], file: IO[bytes], on_progress: ProgressCallback
) -> int:
    """Export the topics in `stats_by_topic`, and return the number of timers. `on_progress` counts timers."""
    timer_count = 0
    file.write(_encode_line(BackupLine(tickwheel=FORMAT_VERSION)))
    for topic, stats in stats_by_topic.items():
        if stats.paused:
            file.write(_encode_line(BackupLine(topic=topic, paused=True)))
        cursor: str | None = ""
        while cursor is not None:
            page = run_sync(get_backend(timers).export(topic, cursor))
            file.write(b"".join([_encode_line(BackupLine(topic=topic, timer=record)) for record in page.timers]))
            timer_count += len(page.timers)
            cursor = page.cursor
            on_progress(len(page.timers))
    file.write(_encode_line(BackupLine(end=timer_count)))
    return timer_count


def validate_backup(file: IO[str], on_progress: ProgressCallback) -> int:
    """Read the whole file, and return the number of timers. `on_progress` counts characters.

    Raises a ValueError that names the first invalid line.
    """
    timer_count = 0
    has_header = False
    has_trailer = False
    now_ns = time.time_ns()
    for line_number, text in _read_nonblank_lines(file):
        on_progress(len(text))
        try:
            line = _parse_line(text)
            is_header = line.tickwheel is not None
            expects_header = not has_header
            if has_trailer or is_header != expects_header:
                raise ValueError('a backup must be a single export, from {"tickwheel":1} to {"end":N}')
            if is_header and line.tickwheel != FORMAT_VERSION:
                raise ValueError(
                    f"the backup has format {line.tickwheel}, but this version of tickwheel reads format"
                    f" {FORMAT_VERSION}; upgrade tickwheel"
                )
            if line.end not in (None, timer_count):
                raise ValueError(f"end={line.end}, but the backup contains {timer_count} timers")
            if line.timer is not None:
                from_backup_record(line.timer, now_ns)
                timer_count += 1
            has_header = True
            has_trailer = line.end is not None
        except (ValueError, TypeError, RecursionError) as error:
            hint = "" if has_header else " The input must be the output of `tickwheel export`."
            raise ValueError(f"line {line_number}: {error}. Nothing was imported.{hint}") from None
    if not has_trailer:
        raise ValueError('the file is empty or truncated: the last line, {"end":N}, is missing. Nothing was imported.')
    return timer_count


def import_backup(timers: Timers, file: IO[str], on_progress: ProgressCallback) -> tuple[int, list[str]]:
    """Import a file that passed `validate_backup`. `on_progress` counts timers.

    Returns the number of timers whose key did not exist yet, and the topics that were paused.
    """
    imported_count = 0
    paused_topics = []
    batch_by_topic: dict[str, list[BackupRecord]] = {}
    batch_size = batch_text_length = 0
    for _, text in _read_nonblank_lines(file):
        line = _decode_line(text.strip())
        if line.paused and line.topic:
            timers.pause(line.topic)
            paused_topics.append(line.topic)
        if line.timer is not None and line.topic:
            batch_by_topic.setdefault(line.topic, []).append(line.timer)
            batch_size += 1
            batch_text_length += len(text)
        if line.end is not None or batch_size == MAX_BATCH_SIZE or batch_text_length > MAX_BATCH_TEXT_LENGTH:
            for topic, records in batch_by_topic.items():
                imported_count += run_sync(get_backend(timers).restore(topic, records))
            on_progress(batch_size)
            batch_by_topic = {}
            batch_size = batch_text_length = 0
    return imported_count, paused_topics


def _encode_line(line: BackupLine) -> bytes:
    return encode_json(line) + b"\n"


def _read_nonblank_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, text)` from the start of `file`, reading at most MAX_LINE_LENGTH characters at a time."""
    file.seek(0)
    for line_number, text in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH), ""), 1):
        if text.strip():
            yield line_number, text


def _parse_line(text: str) -> BackupLine:
    if len(text) >= MAX_LINE_LENGTH:
        raise ValueError(f"the line is longer than {MAX_LINE_LENGTH >> 20} MiB")
    try:
        line = _decode_line(text.strip())
    except UnicodeError:
        raise ValueError("the line is not UTF-8 text; save the file as UTF-8") from None
    if sum(value is not None for value in (line.tickwheel, line.paused, line.timer, line.end)) != 1:
        raise ValueError("the line must have exactly one of the fields tickwheel, paused, timer and end")
    if line.paused is not None or line.timer is not None:
        check_topic(line.topic)
    return line
