"""Receives the pub/sub notifications that a script publishes when a shard's next due time moves earlier.

It subscribes at each shard's own primary, because a message relayed over the cluster bus can be 40 ms late.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress

from tickwheel._time.units import NS_PER_MICROSECOND
from tickwheel.durable._errors import StoreRefused
from tickwheel.durable._stores.protocol import OnDue
from tickwheel.durable._stores.redis.config import Node
from tickwheel.durable._stores.redis.connector import run_commands
from tickwheel.durable._stores.redis.errors import CONNECTION_ERRORS
from tickwheel.durable._stores.redis.layout import LayoutLoader
from tickwheel.durable._stores.redis.pipeline import CONNECT_TIMEOUT_SECONDS
from tickwheel.durable._stores.redis.schema import build_channel_name
from tickwheel.durable._stores.redis.topology import Topology, get_primary
from tickwheel.durable._stores.redis.transports import Transport

RESUBSCRIBE_INTERVAL_SECONDS = 0.25  # also the poll interval while a subscription is failing
IDLE_TIMEOUT_SECONDS = 600.0  # replaces a subscription that may have been lost silently


async def listen_for_notifications(
    topology: Topology, layout_loader: LayoutLoader, on_due: OnDue, request_poll: Callable[[], None]
) -> None:
    """The polls keep `topology` and the layout current, and the subscriptions follow them."""
    while True:
        slot_map = topology.slot_map
        layout = layout_loader.layout
        channels_by_node: dict[Node, list[str]] = {}
        for hash_tag, slot in layout.shards if slot_map.range_starts else ():
            channel = build_channel_name(topology.config, hash_tag)
            channels_by_node.setdefault(get_primary(slot_map, slot), []).append(channel)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(_maintain_subscription(topology, node, channels, on_due, request_poll))
                for node, channels in channels_by_node.items()
            ]
            while topology.slot_map is slot_map and layout_loader.layout.marker == layout.marker:
                await asyncio.sleep(RESUBSCRIBE_INTERVAL_SECONDS)
            for task in tasks:
                task.cancel()


async def _maintain_subscription(
    topology: Topology, node: Node, channels: list[str], on_due: OnDue, request_poll: Callable[[], None]
) -> None:
    while True:
        with suppress(*CONNECTION_ERRORS, StoreRefused):
            transport = await topology.connector.connect(node, CONNECT_TIMEOUT_SECONDS, blocking=False)
            with closing(transport):
                await run_commands(
                    transport, [("SSUBSCRIBE", channel) for channel in channels], CONNECT_TIMEOUT_SECONDS
                )
                request_poll()
                await _receive_notifications(transport, on_due)
        request_poll()
        await asyncio.sleep(RESUBSCRIBE_INTERVAL_SECONDS)


async def _receive_notifications(transport: Transport, on_due: OnDue) -> None:
    """Returns when the server ends a subscription, as it does when a slot migrates."""
    while True:
        (message,) = await transport.receive(1, IDLE_TIMEOUT_SECONDS)
        if isinstance(message, Exception) or message[0] != b"smessage":
            return
        topic, shard, delay_us = message[2].decode().split()
        on_due(topic, int(shard), time.monotonic_ns() + int(delay_us) * NS_PER_MICROSECOND)
