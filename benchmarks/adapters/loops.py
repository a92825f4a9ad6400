"""The asyncio event loops, by the name that the tables show."""

import asyncio
from importlib import import_module

from tickwheel import aio

PEER_LOOPS = ["asyncio", "uvloop", "rloop", "zuvloop"]  # module names
TICKWHEEL_LOOPS = {"aio.new_event_loop": aio.new_event_loop, "aio.new_uvloop": aio.new_uvloop}


def run_on_loop(loop_name, coroutine):
    """Run `coroutine` on a new loop. The loop is left open, since its pending timers would take long to free."""
    create_loop = TICKWHEEL_LOOPS.get(loop_name) or import_module(loop_name).new_event_loop
    loop = create_loop()
    asyncio.set_event_loop(loop)
    return loop.run_until_complete(coroutine)
