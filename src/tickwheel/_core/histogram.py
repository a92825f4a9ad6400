"""A fixed-size log-linear histogram of durations: eight buckets per power of two, at a resolution of 1024 ns."""

_ZERO_COUNTS = [0] * 400  # the length of `counts` in histogram.pxd


class Histogram:
    def __init__(self) -> None:
        self.counts = _ZERO_COUNTS.copy()
        self.max_ns = 0
        self.total_ns = 0.0

    def record(self, duration_ns: int) -> None:
        bucket = 0
        scaled = duration_ns >> 10
        while scaled >= 16:
            scaled >>= 1
            bucket += 8
        self.counts[min(bucket + scaled, 399)] += 1
        self.max_ns = max(self.max_ns, duration_ns)
        self.total_ns += duration_ns


def get_upper_bound_ns(bucket: int) -> int:
    """The exclusive upper bound of the durations that `bucket` counts."""
    exponent = max(bucket // 8 - 1, 0)
    return (bucket - 8 * exponent + 1) << (exponent + 10)
