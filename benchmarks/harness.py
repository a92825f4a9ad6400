"""Runs each measurement in its own process and computes the medians."""

import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.table import Table

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
TINY_SCALE = 0.002

# With --tiny, one child runs for each entry at a time: more than two, since they mostly wait for servers to start.
# tests.support.servers derives a block of ports from PYTEST_XDIST_WORKER. These are its last blocks, so concurrent
# children collide neither with each other nor with a test run of up to 16 workers.
TINY_PORT_BLOCKS = ["gw16", "gw17", "gw18", "gw19"]


@dataclass(frozen=True)
class Interpreter:
    """A Python executable, and the environment variables to override for it."""

    executable: str
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def create_isolated(cls, executable):
        """Return an interpreter that imports the benchmarks from this tree, and tickwheel from its own installation."""
        return cls(executable, {"PYTHONPATH": str(REPOSITORY_ROOT)})

    def run(self, arguments, timeout_seconds, **environment):
        """Return the last line of the standard output."""
        output = subprocess.check_output(
            [self.executable, *arguments],
            env={**os.environ, **self.environment, **environment},
            timeout=timeout_seconds,
            text=True,
        )
        return output.splitlines()[-1]

    def describe_tickwheel(self):
        source = "import tickwheel; print(tickwheel.__path__[0], f'(compiled={tickwheel.compiled})')"
        return self.run(["-c", source], timeout_seconds=60)


CURRENT = Interpreter(sys.executable)


class Measurement(NamedTuple):
    """The work of one child process."""

    table: Table
    subject: str
    case: str
    interpreter: Interpreter


def run_measurement(measurement, scale, **environment):
    """Return the value of each metric, or an empty dict if the subject does not support the case."""
    table, subject, case, interpreter = measurement
    arguments = ["-m", "benchmarks.child", table.name, subject, case, str(scale)]
    return json.loads(interpreter.run(arguments, timeout_seconds=60 + 540 * scale, **environment)) or {}


def plan_full_run(table, interpreters, rounds):
    """The measurements that are compared are consecutive, so that drift in the machine's speed affects all equally."""
    if table.share_of in table.cases:
        combinations = [(subject, case) for subject in table.all_subjects for case in table.cases]
    else:
        combinations = [(subject, case) for case in table.cases for subject in table.all_subjects]
    return [
        Measurement(table, subject, case, interpreter)
        for _ in range(rounds or table.rounds)
        for subject, case in combinations
        for interpreter in interpreters
    ]


def plan_tiny_run(table, interpreters):
    """Cover every subject and every case, but not every combination: only the first subject runs the later cases."""
    return [
        measurement
        for measurement in plan_full_run(table, interpreters, rounds=1)
        if measurement.case == table.first_case or measurement.subject == table.all_subjects[0]
    ]


def compute_medians(samples, interpreter):
    """Reduce `(measurement, values)` pairs to `{subject: {(case, metric): median}}` for `interpreter`."""
    grouped = defaultdict(lambda: defaultdict(list))
    for measurement, values in samples:
        if measurement.interpreter is interpreter:
            for metric, value in values.items():
                grouped[measurement.subject][measurement.case, metric].append(value)
    return {
        subject: {column: statistics.median(values) for column, values in columns.items()}
        for subject, columns in grouped.items()
    }


def run_sequentially(plans):
    """Yield the values of each plan's measurements, taken at full scale and one at a time."""
    for plan in plans:
        yield [run_measurement(measurement, scale=1) for measurement in plan]


@contextmanager
def enable_bytecode_cache():
    """Yield environment variables that let children share compiled bytecode, in a temporary directory if need be.

    With PYTHONDONTWRITEBYTECODE set, each child would compile tickwheel again, which takes longer than a tiny run.
    """
    if not sys.dont_write_bytecode:
        yield {}
        return
    with tempfile.TemporaryDirectory() as directory:
        yield {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": directory}


def run_concurrently(plans):
    """Yield the values of each plan's measurements, taken at TINY_SCALE. The children disturb each other's timing."""
    free_port_blocks = queue.SimpleQueue()
    for port_block in TINY_PORT_BLOCKS:
        free_port_blocks.put(port_block)

    def run_with_port_block(measurement):
        port_block = free_port_blocks.get()
        try:
            return run_measurement(measurement, TINY_SCALE, PYTEST_XDIST_WORKER=port_block, **cache_environment)
        finally:
            free_port_blocks.put(port_block)

    with enable_bytecode_cache() as cache_environment, ThreadPoolExecutor(len(TINY_PORT_BLOCKS)) as pool:
        try:
            # map() submits at once, so the pool stays full across tables.
            for values in [pool.map(run_with_port_block, plan) for plan in plans]:
                yield list(values)
        finally:
            pool.shutdown(cancel_futures=True)  # after a failure, start no more children


def measure_tables(tables, interpreters, rounds=None, tiny=False):
    """Yield each table as it completes, with a list of its medians on each of `interpreters`."""
    if tiny:
        plans = [plan_tiny_run(table, interpreters) for table in tables]
        values_by_plan = run_concurrently(plans)
    else:
        plans = [plan_full_run(table, interpreters, rounds) for table in tables]
        values_by_plan = run_sequentially(plans)
    for table, plan, values in zip(tables, plans, values_by_plan, strict=True):
        samples = list(zip(plan, values, strict=True))
        yield table, [compute_medians(samples, interpreter) for interpreter in interpreters]
