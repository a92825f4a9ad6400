"""The commands that run until SIGTERM or SIGINT: `worker`, `consume` and `serve`."""

import importlib
import os
import sys
import time
import traceback
from pathlib import Path

import click

from tickwheel._extras import needs_extra
from tickwheel._logging import logger
from tickwheel.cli._base import EXIT_INVALID_INPUT, resolve_store_location, root_command, store_command, store_option
from tickwheel.cli._output import print_json_lines
from tickwheel.durable import Delivery, StoreUnavailable, Timers, Worker
from tickwheel.durable._internal import encode_delivery, handle_stop_signals

CONSUME_BATCH_SIZE = 500
CONSUME_WAIT_SECONDS = 0.5  # `consume` checks for a stop signal between claims
STORE_RETRY_DELAY_SECONDS = 0.5


@root_command.command("worker")
@click.argument("target", metavar="MODULE:NAME")
@store_option
@click.option("--grace", default="25s", show_default=True, help="How long shutdown waits for running handlers.")
def run_worker(target: str, store: str | None, grace: str) -> None:
    """Run a Worker until SIGTERM or SIGINT. The module can read --store from TICKWHEEL_STORE."""
    module_name, _, attribute_name = target.strip().replace(".py:", ":").partition(":")
    if not (module_name and attribute_name) or module_name.startswith("."):
        raise click.UsageError(f"specify the worker as MODULE:NAME, such as shop.timers:worker, not {target!r}")
    if location := resolve_store_location(store):
        os.environ["TICKWHEEL_STORE"] = location
    worker = _import_attribute(module_name, attribute_name)
    if not isinstance(worker, Worker):
        raise ValueError(f"the module {module_name} has no tickwheel.durable.Worker named {attribute_name}")
    click.echo(f"{target} is consuming {', '.join(worker.topics) or 'no topics'}", err=True)
    try:
        worker.run(grace)
    except RuntimeError as error:
        raise ValueError(error) from None


def _import_attribute(module_name: str, attribute_name: str) -> object:
    sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module_name), attribute_name, None)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module or one of its parent packages does not exist, which needs no traceback
        traceback.print_exc()  # the module's own code raised
        sys.exit(EXIT_INVALID_INPUT)


@store_command("consume", create_store=True)
@click.argument("topic")
@click.option("--count", "--limit", type=click.IntRange(1), help="Exit after this many deliveries.")
@click.option("--drain", is_flag=True, help="Exit when no timer is due.")
def consume_deliveries(timers: Timers, as_json: bool, topic: str, count: int | None, drain: bool) -> None:
    """Print deliveries as JSON Lines. Each is acknowledged after it is written."""
    stop_requested = False

    def request_stop(signal_number: int) -> None:
        """The first signal lets the current batch finish. The second exits immediately."""
        nonlocal stop_requested
        if stop_requested:
            sys.exit(1)
        stop_requested = True

    remaining_count = count or sys.maxsize
    wait_seconds = 0 if drain else CONSUME_WAIT_SECONDS
    with handle_stop_signals(request_stop):
        while remaining_count and not stop_requested:
            try:
                deliveries = timers.claim(topic, min(remaining_count, CONSUME_BATCH_SIZE), wait=wait_seconds)
                if drain and not deliveries:
                    return
                _print_or_release_deliveries(timers, deliveries)
                remaining_count -= len(deliveries)
                timers.ack(deliveries)
            except StoreUnavailable as error:
                if drain:
                    raise
                logger.warning("the store is unavailable; retrying: %s", error)
                time.sleep(STORE_RETRY_DELAY_SECONDS)


def _print_or_release_deliveries(timers: Timers, deliveries: list[Delivery]) -> None:
    try:
        print_json_lines(map(encode_delivery, deliveries))
    except BaseException:
        timers.release(deliveries)
        raise


@root_command.command("serve")
@store_option
@click.option("--host", help="[default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="[default: 8474]")
@click.option(
    "--webhook", "webhook_options", metavar="TOPIC=URL", multiple=True, help="POST the topic's deliveries to URL."
)
@click.option(
    "--config", "config_path", metavar="FILE.toml", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def run_service(
    store: str | None, host: str | None, port: int | None, webhook_options: tuple[str, ...], config_path: Path | None
) -> None:
    """Serve the HTTP API, webhooks and the dashboard."""
    with needs_extra("service"):
        from tickwheel.service._config import Config, WebhookConfig, read_config
        from tickwheel.service._server import serve

    config = Config() if config_path is None else read_config(config_path)
    if host:
        config.host = host
    if port is not None:
        config.port = port

    webhook_urls = set()
    for option in webhook_options:
        topic, separator, url = option.partition("=")
        if not separator or "/" in topic:  # the message omits the value, because a URL may contain a secret
            raise click.UsageError("specify --webhook as TOPIC=URL")
        config.webhook.append(WebhookConfig(topic, url))
        webhook_urls.add(url.strip())
    if len(webhook_urls) > 1:
        raise ValueError(
            "all --webhook options share one secret, so they must have the same URL;"
            " use --config to give each receiver its own secret"
        )

    location = resolve_store_location(store) or config.store
    if not location:
        raise click.UsageError("specify the store with --store, TICKWHEEL_STORE or the config file")
    serve(location, config, click.echo)
