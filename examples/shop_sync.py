"""A synchronous shop whose unpaid orders expire.

The shop's database is the source of truth, and a timer only triggers a check of it. The database and the timer store
share no transaction, so the order of the calls below is what makes a crash at any point safe.
"""

import sqlite3
import time
import uuid
from contextlib import closing, contextmanager

from tickwheel import RetryAfter
from tickwheel.durable import Timers, Worker

timers = Timers("timers.db")
worker = Worker(timers)


@contextmanager
def open_transaction():
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, state TEXT)")
        yield connection


def create_order():
    order_id = uuid.uuid4().hex
    with open_transaction() as connection:
        connection.execute("INSERT INTO orders VALUES (?, 'unpaid')", [order_id])
        # Schedule before the commit: a crash can then leave a timer without an order, but never the reverse.
        timers.schedule("orders.expire", key=order_id, delay="500ms")
    return order_id


def pay_order(order_id):
    with open_transaction() as connection:
        connection.execute("UPDATE orders SET state = 'paid' WHERE id = ? AND state = 'unpaid'", [order_id])
    # Cancel after the commit. This is only an optimization, because expire_order ignores a paid order.
    timers.cancel("orders.expire", order_id)


@worker.handler("orders.expire")
def expire_order(delivery):
    """Idempotent, because a timer is delivered at least once."""
    order_id = delivery.key
    with open_transaction() as connection:
        order_exists = connection.execute("SELECT 1 FROM orders WHERE id = ?", [order_id]).fetchone()
        if not order_exists and delivery.attempt == 1:
            raise RetryAfter("1m")  # the transaction in create_order may not have committed yet
        connection.execute("UPDATE orders SET state = 'expired' WHERE id = ? AND state = 'unpaid'", [order_id])


def main():
    with timers, worker:
        pay_order(create_order())
        unpaid_order_id = create_order()
        while timers.get("orders.expire", unpaid_order_id):  # a timer is deleted once its handler succeeds
            time.sleep(0.05)
    with open_transaction() as connection:
        print(*[state for (state,) in connection.execute("SELECT state FROM orders ORDER BY rowid")])


if __name__ == "__main__":
    main()
