"""Closed-loop load on a loopback server: each connection resends its request as soon as it receives a response.

Arguments: PORT CONNECTION_COUNT REQUEST
"""

import asyncio
import sys

import uvloop

MAX_DURATION_SECONDS = 120


class ClientProtocol(asyncio.Protocol):
    def __init__(self, request, disconnected):
        self.request = request
        self.disconnected = disconnected

    def connection_made(self, transport):
        self.write = transport.write
        self.write(self.request)

    def data_received(self, data):
        self.write(self.request)

    def connection_lost(self, error):
        self.disconnected.set()


async def main(port, connection_count, request):
    loop = asyncio.get_running_loop()
    disconnected = asyncio.Event()
    for _ in range(connection_count):
        await loop.create_connection(lambda: ClientProtocol(request, disconnected), "127.0.0.1", port)
    await asyncio.wait_for(disconnected.wait(), MAX_DURATION_SECONDS)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].encode()))
