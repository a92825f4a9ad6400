"""The `consume` and `worker` commands, in child processes. tests/service covers `serve`."""

import json
import subprocess
import sys

import pytest

from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

WORKER_MODULE_SOURCE = """
import os
from tickwheel.durable import Timers, Worker

worker = Worker(Timers(os.environ["TICKWHEEL_STORE"]))
worker.handler("t")(lambda delivery: print(delivery.key))
"""


def spawn_cli(*arguments, **options):
    command = [sys.executable, "-m", "tickwheel", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@sqlite_only
def test_consume_acknowledges_only_deliveries_that_it_wrote(timers, store):
    timers.schedule("t", [1], key="written", delay=0)
    with spawn_cli("consume", "t", "--store", store) as process:
        delivery = json.loads(process.stdout.readline())
        process.stdout.close()
        timers.schedule("t", key="unwritten", delay=0)
        assert process.wait(20) == 1
        assert process.stderr.read() == ""
    assert delivery["key"] == "written"
    assert delivery["payload"] == [1]
    assert delivery["attempt"] == 1
    (record,) = timers.list("t")
    assert record.key == "unwritten"
    assert record.state == "pending"
    assert record.attempt == 0


@sqlite_only
def test_worker_runs_handlers_until_sigterm(timers, store, tmp_path):
    (tmp_path / "jobs.py").write_text(WORKER_MODULE_SOURCE)
    timers.schedule("t", key="k", delay=0)
    with spawn_cli("worker", "jobs:worker", "--store", store, cwd=tmp_path) as process:
        wait_until(lambda: timers.get("t", "k") is None)
        process.terminate()
        stdout, stderr = process.communicate(timeout=20)
    assert stdout == "k\n"
    assert stderr == "jobs:worker is consuming t\n"
    assert process.returncode == 0


def test_worker_reports_missing_module_without_traceback(tmp_path):
    with spawn_cli("worker", "missing:worker", cwd=tmp_path) as process:
        _, stderr = process.communicate(timeout=20)
    assert stderr == "Error: No module named 'missing'\n"
