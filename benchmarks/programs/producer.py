"""Schedules 200 durable timers per second, each due within half a second.

Arguments: STORE TIMER_COUNT PAYLOAD_JSON
"""

import json
import random
import sys
import time

from tickwheel.durable import Timers

TIMERS_PER_SECOND = 200


def main(location, timer_count, payload):
    timers = Timers(location)
    start_seconds = time.monotonic()
    for index in range(timer_count):
        time.sleep(max(start_seconds + index / TIMERS_PER_SECOND - time.monotonic(), 0))
        timers.schedule("t", payload, delay=random.uniform(0.01, 0.5))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
