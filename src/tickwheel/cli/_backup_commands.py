"""The `export` and `import` commands."""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import click

from tickwheel.cli._base import store_command
from tickwheel.cli._output import escape_control_characters, print_result
from tickwheel.durable import Timers
from tickwheel.durable._internal import BACKUP_FILE_PREFIX, import_backup, validate_backup, write_backup

MAX_PROGRESS_UPDATES = 200


@store_command("export")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-")
def export_timers(timers: Timers, as_json: bool, file: Path) -> None:
    """Write a backup as JSON Lines, to FILE or to standard output."""
    stats_by_topic = timers.stats()
    expected_count = sum(stats.pending + stats.running + stats.dead for stats in stats_by_topic.values())
    with _create_progress_bar(expected_count, "exporting") as progress_bar:
        if str(file) == "-":
            write_backup(timers, stats_by_topic, sys.stdout.buffer, progress_bar.update)
            return
        if not file.parent.is_dir():
            raise ValueError(f"the directory {file.parent} does not exist")
        if file.exists() and not _is_backup_or_empty_file(file):
            raise ValueError(f"{file} exists and is not a backup, so it was not overwritten; specify another path")
        with _replace_file_atomically(file) as output_file:
            count = write_backup(timers, stats_by_topic, output_file, progress_bar.update)
    print_result(as_json, {"count": count}, f"{count:,} exported to {escape_control_characters(str(file))}")


@store_command("import", create_store=True)
@click.argument("file", type=click.File("rb"))
def import_timers(timers: Timers, as_json: bool, file: IO[bytes]) -> None:
    """Import the timers of a backup. Existing keys are not overwritten."""
    with ExitStack() as stack:
        # The input is read twice, so that nothing is stored unless every line is valid. A pipe needs a copy for that.
        if not file.seekable():
            seekable_copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, seekable_copy)
            file = seekable_copy
        size_bytes = file.seek(0, os.SEEK_END)
        text_file = stack.enter_context(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"))
        with _create_progress_bar(size_bytes, "validating") as progress_bar:
            total_count = validate_backup(text_file, progress_bar.update)
        timers.ping()  # opens the store even if the backup has no timers
        with _create_progress_bar(total_count, "importing") as progress_bar:
            imported_count, paused_topics = import_backup(timers, text_file, progress_bar.update)
    existing_count = total_count - imported_count
    lines = [f"{imported_count:,} imported, {existing_count:,} already existed"]
    lines += [f"{topic} is paused" for topic in paused_topics]
    json_value = {"count": imported_count, "existing": existing_count, "paused": paused_topics}
    print_result(as_json, json_value, "\n".join(lines))


def _create_progress_bar(length: int, label: str) -> Any:
    return click.progressbar(
        length=length,
        label=label,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        update_min_steps=max(length // MAX_PROGRESS_UPDATES, 1),
    )


def _is_backup_or_empty_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(BACKUP_FILE_PREFIX)) in (b"", BACKUP_FILE_PREFIX)


@contextmanager
def _replace_file_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file with mode 0600, and rename it to `path`. After an exception, `path` is unchanged."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        with tempfile.NamedTemporaryFile(dir=temporary_directory, delete=False) as temporary_file:
            yield temporary_file
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
        os.replace(temporary_file.name, path)
