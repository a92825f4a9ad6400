"""A user's program. A type checker must flag exactly the marked lines."""

import tickwheel
from tickwheel import aio
from tickwheel.durable import AsyncTimers, Delivery, Timers, Worker


def print_name(name: str) -> None:
    print(name)


def handle_delivery(delivery: Delivery) -> None:
    print(delivery.due.year, delivery.order)  # invalid


async def main(timers: Timers, async_timers: AsyncTimers) -> bool:
    tickwheel.call_later("1s", print_name, "you", key=1).reset(2)
    tickwheel.call_later(1, print_name, 42)  # invalid
    tickwheel.Scheduler().call_every(1, print_name)  # invalid
    aio.call_cron("@daily", print_name, "you", on_missed="never")  # invalid
    Worker(timers).handler("t")(handle_delivery)
    Worker(async_timers).handler("t")(print_name)  # invalid
    timers.schedule("t", dealy=1)  # invalid
    async with aio.timeout("1s") as timeout:
        timeout.reset(2)
        print(await aio.sleep(1, "a") + 1)  # invalid
    return timers.cancel("t", "k") and await async_timers.reset("t", "k", delay=1)
