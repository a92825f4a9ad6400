"""Retransmission over a lossy link: timers keyed by transaction, exponential backoff, and cancellation from threads."""

import queue
import random
import threading

import tickwheel

TRANSACTION_COUNT = 1000
RECEIVER_COUNT = 4
DELIVERY_PROBABILITY = 0.5
BACKOFF = tickwheel.Retry(max_attempts=100, delay="5ms", factor=2, max_delay="40ms")

responses = queue.SimpleQueue()  # the simulated link; None stops a receiver
completed_transactions = queue.SimpleQueue()


class NotAcknowledgedError(Exception):
    """Makes the retry policy send the request again, unless a response cancels the timer first."""


def send_request(transaction_id):
    if random.random() < DELIVERY_PROBABILITY:
        responses.put(transaction_id)
    raise NotAcknowledgedError


def receive_responses(scheduler):
    while (transaction_id := responses.get()) is not None:
        if scheduler.cancel(transaction_id):  # False for a duplicate response
            completed_transactions.put(transaction_id)


def main():
    # Every send raises, so on_error replaces the default handler, which would log the errors.
    with tickwheel.Scheduler(on_error=lambda timer, error: None) as scheduler:
        for _ in range(RECEIVER_COUNT):
            threading.Thread(target=receive_responses, args=[scheduler]).start()
        for transaction_id in range(TRANSACTION_COUNT):
            scheduler.call_later(0, send_request, transaction_id, key=transaction_id, retry=BACKOFF)

        completed_ids = {completed_transactions.get() for _ in range(TRANSACTION_COUNT)}
        for _ in range(RECEIVER_COUNT):
            responses.put(None)
        send_count = scheduler.stats().fired
        print(f"{len(completed_ids)} transactions completed after {send_count} sends; {len(scheduler)} timers left")


if __name__ == "__main__":
    main()
