"""Runs operations in batches, with one event loop iteration after each, which is when peers free cancelled timers."""

import time

BATCH_SIZE = 1000


def split_into_batches(items):
    return [items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE)]


async def measure_ns_per_item(process_batch, items, run_loop_once):
    """Return the wall time per item, including the loop iterations."""
    batches = split_into_batches(items)
    await run_loop_once()
    start_ns = time.perf_counter_ns()
    for batch in batches:
        process_batch(batch)
        await run_loop_once()
    return (time.perf_counter_ns() - start_ns) / len(items)
