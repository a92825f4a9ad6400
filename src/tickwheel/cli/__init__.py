"""The `tickwheel` command."""

import sys

from tickwheel._extras import needs_extra


def main() -> None:
    try:
        with needs_extra("durable"):
            from tickwheel.cli._commands import root_command
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    root_command(prog_name="tickwheel")
