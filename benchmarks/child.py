"""Takes one measurement and prints it as JSON: `python -m benchmarks.child TABLE SUBJECT CASE SCALE`."""

import json
import os
import sys

from benchmarks.suites import find_tables


def main():
    table_name, subject, case, scale = sys.argv[1:]
    (table,) = find_tables(table_name)
    print(json.dumps(table.measure(subject, json.loads(scale), **table.cases[case])), flush=True)
    os._exit(0)  # some peers leave non-daemon threads that would block a normal exit


if __name__ == "__main__":
    main()
