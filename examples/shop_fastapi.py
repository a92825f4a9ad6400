"""A FastAPI shop whose unpaid orders expire: `uvicorn shop_fastapi:app --workers 4`.

Every server process runs a worker on the same store, and each timer is delivered to one of them.
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI

from tickwheel.durable import AsyncTimers, Worker

timers = AsyncTimers(os.environ.get("TICKWHEEL_STORE", "timers.db"))
worker = Worker(timers)


@worker.handler("orders.expire", timeout="10s")
async def expire_order(delivery):
    print(f"order {delivery.payload['order']} expired", flush=True)


@worker.handler("reports.daily")
def print_daily_report(delivery):  # not async, so it runs on a thread and may block
    print(f"the report for {delivery.due:%F}", flush=True)


@asynccontextmanager
async def lifespan(app):
    async with timers, worker:
        # Idempotent: every process declares the same key and schedule at startup, and one timer results.
        await timers.schedule("reports.daily", key="sales", cron="0 6 * * *", tz="Europe/Paris")
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders/{order_id}")
async def create_order(order_id: int, within: float = 1800):
    """Create an order that expires unless it is paid in `within` seconds."""
    record = await timers.schedule("orders.expire", {"order": order_id}, key=f"order-{order_id}", delay=within)
    return {"pay_by": record.due}


@app.post("/orders/{order_id}/pay")
async def pay_order(order_id: int):
    was_cancelled = await timers.cancel("orders.expire", f"order-{order_id}")
    return {"in_time": was_cancelled}
