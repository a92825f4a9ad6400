"""Splits receipts into requests."""

from collections.abc import Iterator, Sequence

from tickwheel.durable._backend.protocol import ReceiptsByTopic

MAX_RECEIPTS_PER_REQUEST = 4000  # fits MAX_REQUEST_BYTES even with the longest topics and keys


def split_receipts(receipts_by_topic: ReceiptsByTopic) -> Iterator[ReceiptsByTopic]:
    """Yield batches of 1 to MAX_RECEIPTS_PER_REQUEST receipts."""
    batch: dict[str, Sequence[str]] = {}
    free_count = MAX_RECEIPTS_PER_REQUEST
    for topic, receipts in receipts_by_topic.items():
        while len(receipts) >= free_count:
            yield {**batch, topic: receipts[:free_count]}
            receipts = receipts[free_count:]
            batch = {}
            free_count = MAX_RECEIPTS_PER_REQUEST
        if receipts:
            batch[topic] = receipts
            free_count -= len(receipts)
    if batch:
        yield batch
