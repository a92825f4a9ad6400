"""Runs examples and documentation snippets, from the working tree or from a released commit."""

import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support import servers
from tests.support.subprocesses import run_python, run_python_source
from tests.support.waiting import wait_until
from tickwheel.durable import Timers

REPOSITORY_ROOT = Path(__file__).parents[2]

EXAMPLE_RUNS = [
    ("million.py 20000", "2,000 timers, 0 early"),
    ("tcp_server.py 400", "200 clients left, 200 were dropped as idle"),
    ("shop_sync.py", "paid expired\n"),
    ("retransmit.py", "sends; 0 timers left"),
    ("epoll_loop.py", "message 3\nidle for 300 ms"),
]


def extract_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def get_clean_output(process):
    assert process.stderr == ""
    assert process.returncode == 0
    return process.stdout


def run_snippet(source, working_directory):
    return get_clean_output(run_python_source(source, cwd=working_directory))


def run_example(examples_directory, command, working_directory):
    name, *arguments = command.split()
    return get_clean_output(run_python(examples_directory / name, *arguments, cwd=working_directory))


def check_fastapi_example(examples_directory, working_directory):
    """Under two uvicorn workers, each unpaid order expires exactly once."""
    port = servers.find_free_port()
    arguments = f"-m uvicorn shop_fastapi:app --workers 2 --port {port} --no-access-log --app-dir".split()
    command = [sys.executable, *arguments, examples_directory]
    with (
        subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True) as shop,
        Timers(working_directory / "timers.db") as timers,
    ):
        try:
            wait_until(lambda: servers.is_listening(port))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}/orders", trust_env=False, timeout=30) as client:
                for order_id in range(6):
                    client.post(f"/{order_id}?within={0.05 if order_id else 60}").raise_for_status()
                assert client.post("/0/pay").json() == {"in_time": True}
            wait_until(lambda: not list(timers.list("orders.expire")))
        finally:
            shop.terminate()
        assert sorted(re.findall(r"order (\d) expired", shop.stdout.read())) == list("12345")
        assert timers.stats()["reports.daily"].pending == 1
