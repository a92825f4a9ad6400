"""Sends a claim so that it leaves nothing leased if its caller is cancelled or interrupted."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from msgspec import structs

from tickwheel._errors import ArgumentError
from tickwheel.durable._concurrency import run_sync
from tickwheel.durable._errors import StoreError
from tickwheel.durable._http.client import ServiceClient
from tickwheel.durable._http.receipts import split_receipts
from tickwheel.durable._http.schemas import ClaimResponse, StaleReceiptsResponse
from tickwheel.durable._http.transport import Call, HttpRequest
from tickwheel.durable._models import Delivery
from tickwheel.durable._receipt import group_receipts
from tickwheel.durable._serialization import encode_json

CLEANUP_TIMEOUT_SECONDS = 3.0  # for each request; short, because `close` and the interpreter's exit wait for it


async def send_claim(client: ServiceClient, request: HttpRequest, blocking: bool) -> list[Delivery]:
    """`request` has a request id and no `wait`."""
    if blocking:
        try:
            return (await client.send(request, ClaimResponse, blocking)).deliveries
        except (StoreError, ArgumentError, RuntimeError):
            raise
        except BaseException:  # an interruption, such as KeyboardInterrupt
            _start_release(client, request, None)
            raise
    task = asyncio.create_task(client.send(request, ClaimResponse, blocking))
    try:
        await asyncio.wait([task])  # cancelling this does not cancel `task`
    except asyncio.CancelledError:
        placeholder_call = Call(request, task.get_loop())  # keeps `close` waiting until the release has started
        client.calls_in_flight.add(placeholder_call)
        task.add_done_callback(partial(_release_task_result, client, request))
        task.add_done_callback(lambda _: client.calls_in_flight.discard(placeholder_call))
        raise
    return task.result().deliveries


def _release_task_result(client: ServiceClient, request: HttpRequest, task: asyncio.Task[ClaimResponse]) -> None:
    if task.cancelled():  # the loop is shutting down
        _start_release(client, request, None)
    elif task.exception() is None and task.result().deliveries:
        _start_release(client, request, task.result().deliveries)


def _start_release(client: ServiceClient, claim_request: HttpRequest, deliveries: list[Delivery] | None) -> None:
    """Release `deliveries` on a thread, which outlives the caller's loop. If None, resend the claim to get them."""
    claim_call = Call(structs.replace(claim_request, timeout_seconds=CLEANUP_TIMEOUT_SECONDS), None)
    placeholder_call = Call(claim_request, None)
    placeholder_call.thread_id = 0  # no thread is exempt from waiting for it

    def release_deliveries() -> None:
        try:
            with suppress(StoreError):  # the leases expire
                claimed = deliveries or run_sync(client.run_call(claim_call, ClaimResponse)).deliveries
                for request in _build_release_requests(claimed):
                    run_sync(client.run_call(Call(request, None), StaleReceiptsResponse))
        finally:
            client.close_idle_blocking_connections()  # an asyncio client's loop would not close them
            client.calls_in_flight.discard(placeholder_call)

    client.calls_in_flight.add(placeholder_call)
    threading.Thread(target=release_deliveries, name="tickwheel-release", daemon=False).start()


def _build_release_requests(deliveries: list[Delivery]) -> Iterator[HttpRequest]:
    for receipts in split_receipts(group_receipts(deliveries)):
        body = encode_json({"receipts": receipts})
        yield HttpRequest("POST", "/v1/release", body, is_idempotent=True, timeout_seconds=CLEANUP_TIMEOUT_SECONDS)
