"""Unmodified third-party libraries on tickwheel's event loops, with loopback sockets and timeouts that expire."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import anyio
import pytest
from aiohttp import web
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tickwheel import aio

parametrize_loop_type = pytest.mark.parametrize("uvloop", [False, True], ids=["asyncio", "uvloop"])


@parametrize_loop_type
def test_aiohttp_request_completes_or_times_out(uvloop):
    async def handle_request(request):
        await asyncio.sleep(float(request.query["delay_seconds"]))
        return web.Response(text="done")

    async def main():
        app = web.Application()
        app.router.add_get("/", handle_request)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:
            assert await (await session.get("/?delay_seconds=0.01")).text() == "done"
            with pytest.raises(TimeoutError):
                await session.get("/?delay_seconds=60", timeout=aiohttp.ClientTimeout(total=0.05))
        await runner.cleanup()
        return aio.stats().fired

    assert aio.run(main(), uvloop=uvloop) >= 2


@parametrize_loop_type
def test_anyio_cancel_scopes_and_websockets_pings_use_the_wheel(uvloop):
    async def main():
        async with serve(lambda peer: peer.wait_closed(), "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with connect(url, ping_interval=0.005, proxy=None) as client:
                while not client.latency:
                    with anyio.move_on_after(0.01) as scope:
                        await client.recv()
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await aio.sleep(60)
        assert scope.cancelled_caught
        return aio.stats().fired

    assert aio.run(main(), uvloop=uvloop) >= 3


async def application(scope, receive, send):
    try:
        await asyncio.wait_for(asyncio.Event().wait(), 0.01)
    except TimeoutError:
        await send({"type": "http.response.start", "status": 504})
        await send({"type": "http.response.body", "body": b"wheel_fired=%d" % (aio.stats().fired > 0)})


@pytest.mark.parametrize("loop_factory_name", ["new_event_loop", "new_uvloop"])
def test_uvicorn_times_out_a_handler_and_an_idle_connection(loop_factory_name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "test_libraries:application"]
        command += ["--loop", f"tickwheel.aio:{loop_factory_name}", "--fd", str(listener.fileno())]
        command += ["--timeout-keep-alive", "1", "--lifespan", "off"]
        with subprocess.Popen(command, cwd=Path(__file__).parent, pass_fds=[listener.fileno()]) as server:
            try:
                with socket.create_connection(listener.getsockname(), 30) as client, client.makefile("rb") as stream:
                    client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                    response = stream.read()  # ends when the keep-alive timer closes the connection
            finally:
                server.terminate()
    assert response.startswith(b"HTTP/1.1 504")
    assert b"wheel_fired=1" in response
