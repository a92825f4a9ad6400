"""The root command, the --store and --json options, and the mapping from exceptions to exit codes."""

import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from tickwheel import __version__
from tickwheel.cli._output import escape_control_characters
from tickwheel.durable import StoreError, Timers

EXIT_NO_MATCH = 1
EXIT_INVALID_INPUT = 2
EXIT_STORE_ERROR = 3

store_option = click.option(
    "--store", metavar="URL", envvar="TICKWHEEL_STORE", show_envvar=True, help="Path or URL of the store."
)


class _ErrorReportingGroup(click.Group):
    """Reports an expected error as a one-line message and an exit code, instead of a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except (StoreError, ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            click.echo(f"Error: {escape_control_characters(str(error))}", err=True)
            sys.exit(EXIT_STORE_ERROR if isinstance(error, StoreError) else EXIT_INVALID_INPUT)


@click.group(
    "tickwheel",
    cls=_ErrorReportingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.option("--store", metavar="URL", help="Path or URL of the store, for the command that follows.")
@click.pass_context
def root_command(context: click.Context, store: str | None) -> None:
    """Manage durable timers. Exit codes: 1 if no timer matched, 2 for invalid input, 3 for a store error."""
    context.obj = store
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def resolve_store_location(store: str | None) -> str | None:
    """Apply the precedence: --store after the command name, then --store before it, then TICKWHEEL_STORE.

    `store` is the value of the subcommand's option, which click may have read from TICKWHEEL_STORE.
    """
    context = click.get_current_context()
    if context.get_parameter_source("store") is click.core.ParameterSource.COMMANDLINE:
        return store
    return context.obj or store


def store_command(name: str, create_store: bool = False) -> Callable[[Callable[..., None]], click.Command]:
    """Register a subcommand with --store and --json. The decorated function receives `timers` and `as_json`."""

    def register_command(function: Callable[..., None]) -> click.Command:
        @root_command.command(name)
        @store_option
        @click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
        @wraps(function)
        def run_with_store(store: str | None, **arguments: Any) -> None:
            location = resolve_store_location(store)
            if not location:
                raise click.UsageError("specify the store with --store or TICKWHEEL_STORE")
            if location.strip().endswith(":memory:"):
                raise click.UsageError("a :memory: store would be discarded when this command exits; specify a file")
            with Timers(location, create=create_store) as timers:
                function(timers, **arguments)

        return run_with_store

    return register_command
