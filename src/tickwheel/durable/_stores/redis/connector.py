"""Opens authenticated connections to a store's servers."""

import ssl
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from hiredis import pack_command

from tickwheel.durable._errors import StoreRefused, raise_first_error
from tickwheel.durable._stores.redis.config import Node, RedisConfig
from tickwheel.durable._stores.redis.transports import Tls, Transport, open_transport

_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH


async def run_commands(transport: Transport, commands: Sequence[tuple[Any, ...]], timeout_seconds: float) -> list[Any]:
    """Send `commands` in one round trip, with no retry. Raises the first error reply."""
    transport.send(b"".join([pack_command(command) for command in commands]), timeout_seconds)
    return raise_first_error(await transport.receive(len(commands), timeout_seconds))


class Connector:
    def __init__(self, config: RedisConfig) -> None:
        self._config = config

    async def connect(self, node: Node, timeout_seconds: float, blocking: bool, is_sentinel: bool = False) -> Transport:
        username, password = self._config.sentinel_credentials if is_sentinel else self._config.credentials
        commands: list[tuple[Any, ...]] = []
        if username or password:
            commands.append(("AUTH", username or "default", password or ""))
        if self._config.database and not is_sentinel:
            commands.append(("SELECT", self._config.database))
        transport = await self._open_transport(node, timeout_seconds, blocking)
        try:
            if commands:
                await run_commands(transport, commands, timeout_seconds)
        except BaseException:
            transport.close()
            raise
        return transport

    async def query_node(
        self, node: Node, commands: Sequence[tuple[Any, ...]], timeout_seconds: float, blocking: bool, is_sentinel: bool
    ) -> list[Any]:
        """Run `commands` on a temporary connection."""
        with closing(await self.connect(node, timeout_seconds, blocking, is_sentinel)) as transport:
            return await run_commands(transport, commands, timeout_seconds)

    async def _open_transport(self, node: Node, timeout_seconds: float, blocking: bool) -> Transport:
        """A discovered node is usually announced by IP address, so its certificate may name a host of the URL."""
        if self._tls_context is None:
            return await open_transport(node, None, timeout_seconds, blocking)
        seed_nodes = self._config.seed_nodes
        configured_hosts = [] if node in seed_nodes else [host for host, _ in seed_nodes]
        *server_names, last_server_name = dict.fromkeys([node[0], *configured_hosts])
        for server_name in server_names:
            try:
                return await open_transport(node, Tls(self._tls_context, server_name), timeout_seconds, blocking)
            except ssl.SSLCertVerificationError as error:
                if error.verify_code not in _NAME_MISMATCH_CODES:
                    raise
        return await open_transport(node, Tls(self._tls_context, last_server_name), timeout_seconds, blocking)

    @cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        options = self._config.tls_options
        if options is None:
            return None
        context = ssl.create_default_context()
        try:
            if "ssl_ca_certs" in options:
                context.load_verify_locations(options["ssl_ca_certs"])
            if "ssl_certfile" in options:
                context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"))
        except OSError as error:
            raise StoreRefused(f"{self._config}: cannot load the TLS files ({', '.join(options)}): {error}") from None
        return context
