"""Starts the HTTP server and the webhook senders, and shuts them down gracefully."""

import asyncio
import gc
import os
import shlex
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn

from tickwheel import aio
from tickwheel.durable import AsyncTimers, StoreUnavailable
from tickwheel.durable._internal import get_backend, handle_stop_signals
from tickwheel.service._app import create_app
from tickwheel.service._auth import TokenAuthenticator
from tickwheel.service._config import Config, WebhookConfig
from tickwheel.service._long_polls import LongPollRunner
from tickwheel.service._secrets import (
    generate_token,
    generate_webhook_secret,
    load_or_create_secret,
    read_environment_secret,
)
from tickwheel.service._webhooks import WebhookSender

STARTUP_PING_TIMEOUT_SECONDS = 1
REQUEST_GRACE_SECONDS = 10
KEEPALIVE_TIMEOUT_SECONDS = 75  # longer than the idle timeouts of clients and proxies, so that they close first
LISTEN_BACKLOG = 2048
GC_THRESHOLD = 50_000


class _Server(uvicorn.Server):
    """A uvicorn server that calls `on_started` once it accepts connections, and `on_shutdown` before it drains them."""

    def __init__(
        self, config: uvicorn.Config, on_started: Callable[[], object], on_shutdown: Callable[[], object]
    ) -> None:
        super().__init__(config)
        self._on_started = on_started
        self._on_shutdown = on_shutdown

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # At the default threshold, the collector would repeatedly scan the requests that are waiting for a commit.
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        self._on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        await super().shutdown(sockets)


def serve(store: str, config: Config, print_banner: Callable[[str], object]) -> None:
    """Run the service until SIGTERM or SIGINT. The text passed to `print_banner` contains no secret."""
    _check_unique_topics(config.webhook)
    authenticator, token_path = _create_authenticator()
    webhook_secret_path = _assign_default_webhook_secret(config.webhook)
    timers = AsyncTimers(store)
    senders = [WebhookSender(timers, webhook) for webhook in config.webhook]
    with _create_listener(config.host, config.port) as listener:
        url = _format_url(config.host, listener.getsockname()[1])
        banner = _format_banner(url, token_path, webhook_secret_path, config.webhook)
        main = _run_service(timers, senders, authenticator, listener, lambda: print_banner(banner))
        aio.run(main, uvloop=sys.platform != "win32")


def _check_unique_topics(webhooks: list[WebhookConfig]) -> None:
    topics = [webhook.topic for webhook in webhooks]
    for topic in topics:
        if topics.count(topic) > 1:
            raise ValueError(f"topic {topic} has two webhooks, but each timer goes to one receiver; remove one of them")


def _create_authenticator() -> tuple[TokenAuthenticator, Path | None]:
    """Also return the path of the token file, or None if TICKWHEEL_TOKEN is set."""
    token = read_environment_secret("TICKWHEEL_TOKEN")
    read_token = read_environment_secret("TICKWHEEL_READ_TOKEN")
    token_path = None
    if token is None:
        token, token_path = load_or_create_secret("token", generate_token())
    if read_token == token:
        raise ValueError("TICKWHEEL_READ_TOKEN must differ from the read-write token")
    return TokenAuthenticator(token, read_token), token_path


def _assign_default_webhook_secret(webhooks: list[WebhookConfig]) -> Path | None:
    """Set `secrets` on each webhook that has none. Return the path of the secret file, if one was used."""
    webhooks_without_secret = [webhook for webhook in webhooks if not webhook.secrets]
    if not webhooks_without_secret:
        return None
    secret = read_environment_secret("TICKWHEEL_WEBHOOK_SECRET")
    secret_path = None
    if secret is None:
        secret, secret_path = load_or_create_secret("webhook-secret", generate_webhook_secret())
    for webhook in webhooks_without_secret:
        webhook.secrets = [secret]
    return secret_path


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ValueError(f"cannot listen on {host} port {port}: {cause}") from None


def _format_url(bind_host: str, port: int) -> str:
    """A wildcard `bind_host` is replaced by the loopback address, to which a client can connect."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind_host, bind_host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _format_banner(
    url: str, token_path: Path | None, webhook_secret_path: Path | None, webhooks: list[WebhookConfig]
) -> str:
    lines = [f"tickwheel is serving its API and dashboard at {url}/"]
    token_expression = "$TICKWHEEL_TOKEN"
    if token_path is not None:
        lines.append(f"The token is in {token_path}")
        token_expression = f"$(cat {shlex.quote(str(token_path))})"
    if webhook_secret_path is not None:
        lines.append(f"Webhooks are signed with the secret in {webhook_secret_path}")
    lines += [f"The topic {webhook.topic} is delivered by webhook" for webhook in webhooks]
    lines.append(
        f'curl -X PUT {url}/v1/topics/demo/timers/hello -H "Authorization: Bearer {token_expression}"'
        """ -d '{"delay": "30s"}'"""
    )
    return "\n".join(lines)


async def _run_service(
    timers: AsyncTimers,
    senders: list[WebhookSender],
    authenticator: TokenAuthenticator,
    listener: socket.socket,
    on_started: Callable[[], object],
) -> None:
    long_polls = LongPollRunner()
    shutdown_event = asyncio.Event()

    def begin_shutdown() -> None:
        long_polls.shut_down()
        shutdown_event.set()

    # Each sender runs in its own task, so that the senders and the HTTP server drain concurrently.
    async def run_sender(sender: WebhookSender, started_event: asyncio.Event) -> None:
        async with sender.run_worker():
            started_event.set()
            await shutdown_event.wait()

    uvicorn_config = uvicorn.Config(
        create_app(get_backend(timers), long_polls, authenticator, senders),
        lifespan="on",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEPALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=REQUEST_GRACE_SECONDS,
    )
    server = _Server(uvicorn_config, on_started, begin_shutdown)
    # uvicorn handles the stop signals only inside serve(), and re-raises them when it returns. This handler covers
    # startup, and the time that the senders need to drain afterwards.
    with handle_stop_signals(lambda signal_number: server.handle_exit(signal_number, None)):
        async with timers:
            # A misconfigured store (StoreRefused) aborts startup. An unavailable one does not.
            with suppress(StoreUnavailable, TimeoutError):
                await asyncio.wait_for(timers.ping(), STARTUP_PING_TIMEOUT_SECONDS)
            async with asyncio.TaskGroup() as task_group:
                for sender in senders:
                    started_event = asyncio.Event()
                    task_group.create_task(run_sender(sender, started_event))
                    await started_event.wait()
                await server.serve([listener])
                shutdown_event.set()  # serve() may return without calling shutdown() if startup was interrupted
