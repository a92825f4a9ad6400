"""Prints the resident memory, in MB, of a worker that has no timer due.

Arguments: STORE
"""

import mmap
import sys
import time

from tickwheel.durable import Timers, Worker


def main(location):
    worker = Worker(Timers(location))
    worker.handler("t")(print)
    with worker, open("/proc/self/statm") as statm:
        time.sleep(0.3)
        print(int(statm.read().split()[1]) * mmap.PAGESIZE / 1e6)


if __name__ == "__main__":
    main(sys.argv[1])
