"""Durable timers, their peers and the baselines behind one interface. Each peer is imported only by its adapter."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.fixtures import PAYLOAD
from tickwheel.durable import AsyncTimers, Timers, Worker

BASELINE_BODY = b"x" * 50

# One item for each timer handled in this process. Unlike `+= 1` on an integer, `append` is atomic.
handled_timers = []


def handle(payload):
    handled_timers.append(None)


async def handle_async(*args):
    handled_timers.append(None)


async def wait_until_handled(count):
    while len(handled_timers) < count:
        await asyncio.sleep(0.002)


class StoreAdapter(AsyncExitStack):
    """A library that stores timers at `location`."""

    is_blocking = True  # `schedule` is called from threads; if False, it is awaited from tasks
    is_fifo = False  # timers are consumed in insertion order, whatever their due time

    def __init__(self, location):
        super().__init__()
        self.location = location

    async def open(self):
        pass

    def schedule(self, key, delay_seconds):
        raise NotImplementedError

    async def schedule_many(self, keys, delay_seconds):
        """The fallback for a library that has no bulk method."""
        for key in keys:
            if self.is_blocking:
                self.schedule(key, delay_seconds)
            else:
                await self.schedule(key, delay_seconds)

    async def drain(self, count):
        """Handle `count` timers that are already due."""
        raise NotImplementedError

    async def run_worker_until_handled(self, worker_coroutine, count):
        task = asyncio.ensure_future(worker_coroutine)
        await wait_until_handled(count)
        self.callback(task.cancel)


class TickwheelAdapter(StoreAdapter):
    handler = staticmethod(handle)

    async def open(self):
        self.timers = self.enter_context(Timers(self.location))

    def schedule(self, key, delay_seconds):
        return self.timers.schedule("t", PAYLOAD, key=key, delay=delay_seconds)

    async def schedule_many(self, keys, delay_seconds):
        result = self.timers.schedule_many(
            "t", [{"key": key, "payload": PAYLOAD, "delay": delay_seconds} for key in keys]
        )
        stored_count = result if self.is_blocking else await result
        assert stored_count == len(keys)

    async def drain(self, count):
        worker = Worker(self.timers)
        worker.handler("t")(self.handler)
        async with worker:  # exiting waits for the last acknowledgement
            await wait_until_handled(count)


class AsyncTickwheelAdapter(TickwheelAdapter):
    is_blocking = False
    handler = staticmethod(handle_async)

    async def open(self):
        self.timers = await self.enter_async_context(AsyncTimers(self.location))


class HueyAdapter(StoreAdapter):
    """Drains the queue with a plain loop, which is faster than huey's consumer."""

    is_fifo = True

    def __init__(self, location, synced=True):
        import huey

        super().__init__(location)
        if location.startswith("redis"):
            self.huey = huey.RedisHuey(results=False, url=location)
        else:
            self.huey = huey.SqliteHuey(results=False, filename=location, fsync=synced)
        self.task = self.huey.task()(handle)

    def schedule(self, key, delay_seconds):
        self.task.schedule((PAYLOAD,), delay=delay_seconds or -1, id=key)

    async def drain(self, count):
        while len(handled_timers) < count:
            self.huey.execute(self.huey.dequeue())


class APSchedulerAdapter(StoreAdapter):
    def __init__(self, location, synced=True):
        import sqlalchemy
        from apscheduler.executors.debug import DebugExecutor
        from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
        from apscheduler.schedulers.background import BackgroundScheduler

        super().__init__(location)
        engine = sqlalchemy.create_engine(f"sqlite:///{location}")
        pragmas = f"PRAGMA journal_mode = wal; PRAGMA synchronous = {'FULL' if synced else 'OFF'}"
        sqlalchemy.event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
        self.scheduler = BackgroundScheduler(
            jobstores={"default": SQLAlchemyJobStore(engine=engine)},
            executors={"default": DebugExecutor()},
            timezone=UTC,
        )
        self.scheduler.start(paused=True)

    def schedule(self, key, delay_seconds):
        due = datetime.now(UTC) + timedelta(seconds=delay_seconds)
        self.scheduler.add_job(handle, "date", [PAYLOAD], id=key, run_date=due, misfire_grace_time=None)

    async def drain(self, count):
        self.scheduler.resume()
        await wait_until_handled(count)
        self.scheduler.pause()


class SqliteBaseline(StoreAdapter):
    """A table indexed by key and by due time, with tickwheel's pragmas, and no validation, leases or states."""

    async def open(self):
        import apsw

        from tickwheel.durable._stores.sqlite.database import CONNECTION_PRAGMAS

        self.connection = apsw.Connection(self.location)
        self.lock = threading.Lock()
        schema = """
            CREATE TABLE timers (key TEXT UNIQUE, due_us INTEGER, body BLOB);
            CREATE INDEX timers_by_due ON timers (due_us)"""
        self.connection.execute(f"PRAGMA journal_mode = wal; {CONNECTION_PRAGMAS} {schema}").fetchall()
        self.callback(self.connection.close)

    def schedule(self, key, delay_seconds):
        with self.lock:
            due_us = int((time.time() + delay_seconds) * 1e6)
            self.connection.execute("INSERT INTO timers VALUES (?, ?, ?)", (key, due_us, BASELINE_BODY))

    async def schedule_many(self, keys, delay_seconds):
        due_us = int((time.time() + delay_seconds) * 1e6)
        rows = [(key, due_us, BASELINE_BODY) for key in keys]
        with self.connection:
            self.connection.executemany("INSERT INTO timers VALUES (?, ?, ?)", rows)

    async def drain(self, count):
        delete_due = """
            DELETE FROM timers
            WHERE rowid IN (SELECT rowid FROM timers WHERE due_us <= ? ORDER BY due_us LIMIT 5000)
            RETURNING *"""
        while len(handled_timers) < count:
            handled_timers.extend(self.connection.execute(delete_due, (time.time() * 1e6,)))


class RedisBaseline(StoreAdapter):
    """A hash and a sorted set, updated by Lua scripts through redis-py, with no validation, leases or states."""

    async def open(self):
        import redis

        client = self.enter_context(redis.Redis.from_url(self.location))
        self.insert_script = client.register_script("""
            for i = 2, #ARGV, 2 do
              redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
              redis.call('ZADD', KEYS[2], ARGV[1], ARGV[i])
            end""")
        self.delete_due_script = client.register_script("""
            local keys = redis.call('ZRANGE', KEYS[2], 0, ARGV[1], 'BYSCORE', 'LIMIT', 0, 500)
            local bodies = redis.call('HMGET', KEYS[1], unpack(keys))
            redis.call('HDEL', KEYS[1], unpack(keys))
            redis.call('ZREM', KEYS[2], unpack(keys))
            return bodies""")

    def schedule(self, key, delay_seconds):
        self.insert_script(["rows", "due"], [time.time() + delay_seconds, key, BASELINE_BODY])

    async def schedule_many(self, keys, delay_seconds):
        for start in range(0, len(keys), 500):
            keys_and_bodies = [value for key in keys[start : start + 500] for value in (key, BASELINE_BODY)]
            self.insert_script(["rows", "due"], [time.time() + delay_seconds, *keys_and_bodies])

    async def drain(self, count):
        while len(handled_timers) < count:
            handled_timers.extend(self.delete_due_script(["rows", "due"], [time.time()]))


class DocketAdapter(StoreAdapter):
    is_blocking = False

    async def open(self):
        import docket

        self.docket = await self.enter_async_context(docket.Docket(url=self.location, execution_ttl=timedelta(0)))
        self.docket.register(handle_async)

    async def schedule(self, key, delay_seconds):
        await self.docket.add(handle_async, datetime.now(UTC) + timedelta(seconds=delay_seconds), key)(PAYLOAD)

    async def schedule_many(self, keys, delay_seconds):
        due = datetime.now(UTC) + timedelta(seconds=delay_seconds)
        await self.docket.add_many([self.docket.call(handle_async, due, key)(PAYLOAD) for key in keys])

    async def drain(self, count):
        import docket

        worker = await self.enter_async_context(docket.Worker(self.docket, concurrency=100))
        await self.run_worker_until_handled(worker.run_forever(), count)


class ArqAdapter(StoreAdapter):
    is_blocking = False

    async def open(self):
        import arq

        self.pool = await arq.create_pool(arq.connections.RedisSettings.from_dsn(self.location))

    async def schedule(self, key, delay_seconds):
        await self.pool.enqueue_job("handle_async", PAYLOAD, _job_id=key, _defer_by=delay_seconds)

    async def drain(self, count):
        import arq

        worker = arq.Worker(
            [handle_async], redis_pool=self.pool, max_jobs=64, poll_delay=0.001, keep_result=0, handle_signals=False
        )
        await self.run_worker_until_handled(worker.main(), count)


class CeleryAdapter(StoreAdapter):
    """Delayed tasks go to a queue that the worker does not consume, so that it does not have to load them."""

    async def open(self):
        import celery

        self.app = celery.Celery(broker=self.location)
        self.app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=1000, broker_pool_limit=64)
        self.task = self.app.task(handle)

    def schedule(self, key, delay_seconds):
        queue = "later" if delay_seconds else "celery"
        self.task.apply_async((PAYLOAD,), task_id=key, countdown=delay_seconds or None, queue=queue)

    async def drain(self, count):
        worker = self.app.WorkController(pool="solo", queues=["celery"], without_gossip=True, without_mingle=True)
        threading.Thread(target=worker.start, daemon=True).start()
        await wait_until_handled(count)


class BullMQAdapter(StoreAdapter):
    """The Python package. bullmq.cjs measures the Node.js one."""

    is_blocking = False

    async def open(self):
        import bullmq

        self.queue = bullmq.Queue("t", {"connection": self.location})
        self.push_async_callback(self.queue.close)

    def build_job_options(self, key, delay_seconds):
        return {"jobId": key, "delay": max(delay_seconds * 1000, 1), "removeOnComplete": True}

    async def schedule(self, key, delay_seconds):
        await self.queue.add("t", PAYLOAD, self.build_job_options(key, delay_seconds))

    async def schedule_many(self, keys, delay_seconds):
        await self.queue.addBulk(
            [{"name": "t", "data": PAYLOAD, "opts": self.build_job_options(key, delay_seconds)} for key in keys]
        )

    async def drain(self, count):
        import bullmq

        self.worker = bullmq.Worker("t", handle_async, {"connection": self.location, "concurrency": 50})
        await wait_until_handled(count)


STORE_ADAPTERS = {
    "Timers, def": TickwheelAdapter,
    "AsyncTimers, async def": AsyncTickwheelAdapter,
    "huey": HueyAdapter,
    "huey, unsynced": partial(HueyAdapter, synced=False),
    "APScheduler": APSchedulerAdapter,
    "APScheduler, unsynced": partial(APSchedulerAdapter, synced=False),
    "SQLite baseline": SqliteBaseline,
    "Redis baseline": RedisBaseline,
    "pydocket": DocketAdapter,
    "arq": ArqAdapter,
    "Celery": CeleryAdapter,
    "BullMQ, Python": BullMQAdapter,
}
