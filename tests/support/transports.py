"""Gives `AsyncTimers` the interface of `Timers`, so that one test covers the blocking and the asyncio transport."""

import asyncio
import threading
from contextlib import closing, contextmanager

from tickwheel.durable import AsyncTimers, Timers


class AsyncTimersAdapter:
    """Runs each call as a task on `loop`, which is running in another thread, and blocks until it is done."""

    def __init__(self, client, loop):
        self._client = client
        self._loop = loop

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **kwargs: self._run(method(*args, **kwargs))

    def list(self, *args, **kwargs):
        async def collect_records():
            return [record async for record in self._client.list(*args, **kwargs)]

        return iter(self._run(collect_records()))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def _run_on_new_loop(client):
    # Leaving the Runner shuts the loop down as `asyncio.run` does.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        stopped = runner.get_loop().create_future()
        thread = threading.Thread(target=runner.get_loop().run_until_complete, args=[stopped])
        thread.start()
        try:
            with closing(AsyncTimersAdapter(client, runner.get_loop())) as timers:
                yield timers
        finally:
            runner.get_loop().call_soon_threadsafe(stopped.set_result, None)
            thread.join()


def use_after_fork(timers):
    """Return a context manager for an inherited client. An `AsyncTimers` needs a new event loop in the child."""
    return timers if isinstance(timers, Timers) else _run_on_new_loop(timers._client)


def _open_async_timers(store, **options):
    return _run_on_new_loop(AsyncTimers(store, **options))


# Each takes the arguments of `Timers`, and returns a context manager.
CLIENT_FACTORIES = {"blocking": Timers, "asyncio": _open_async_timers}
