"""The service process: configuration, startup and store outages."""

import asyncio
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner

from tests.service.http_client import TIMER_PATH, create_http_client
from tests.service.patched_service import PatchedServiceProcess
from tests.support import servers
from tests.support.waiting import wait_until
from tickwheel.cli._commands import root_command
from tickwheel.durable import AsyncTimers, StoreRefused, StoreUnavailable
from tickwheel.durable._internal import get_backend
from tickwheel.service._app import create_app
from tickwheel.service._auth import TokenAuthenticator
from tickwheel.service._long_polls import LongPollRunner


def test_generated_token_is_private_and_works_in_printed_curl_command(tmp_path):
    with servers.ServiceProcess(tmp_path, tmp_path / "t.db", TICKWHEEL_TOKEN="") as service:
        token_path = tmp_path / "tickwheel" / "token"
        assert token_path.stat().st_mode & 0o777 == 0o600
        assert token_path.read_text().strip() not in service.log
        curl_command = re.search("curl .*", service.log)[0]
        result = subprocess.run(curl_command, shell=True, capture_output=True, env={"PATH": os.environ["PATH"]})
        assert json.loads(result.stdout)["key"] == "hello"


def test_service_returns_503_until_store_is_available_again(tmp_path):
    short_timeouts = {  # as with the defaults, /healthz and /metrics time out before the store call fails
        "tickwheel.service._app.MONITORING_TIMEOUT_SECONDS": 0.2,
        "tickwheel.durable._backend.protocol.STORE_TIMEOUT_SECONDS": 0.6,
    }
    with (
        servers.RedisServer(tmp_path) as redis,
        PatchedServiceProcess(tmp_path, redis.url, short_timeouts) as service,
        create_http_client(service.url) as client,
    ):
        redis.kill()
        with ThreadPoolExecutor() as executor:
            health_future = executor.submit(client.get, "/healthz")
            schedule_future = executor.submit(client.put, TIMER_PATH, json={"delay": 1})
            assert "tickwheel_store_up 0.0" in client.get("/metrics").text
        assert health_future.result().status_code == 503
        assert schedule_future.result().status_code == 503
        assert schedule_future.result().headers["Retry-After"] == "1"
        redis.start()
        wait_until(lambda: client.get("/healthz").status_code == 200)


@pytest.mark.parametrize("error_type", [StoreUnavailable, StoreRefused, OSError, ValueError])
def test_health_check_returns_503_whenever_ping_raises(monkeypatch, error_type):
    async def raise_error():
        raise error_type("sensitive")

    async def get_health():
        async with AsyncTimers(":memory:") as timers:
            monkeypatch.setattr(get_backend(timers), "ping", raise_error)
            app = create_app(get_backend(timers), LongPollRunner(), TokenAuthenticator(servers.TOKEN, None), [])
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.get("http://127.0.0.1/healthz")

    response = asyncio.run(get_health())
    assert response.status_code == 503
    assert "sensitive" not in response.text


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        pytest.param("prot = 1", "unknown field `prot`", id="unknown key"),
        pytest.param("port = ", "line 1", id="syntax error"),
        pytest.param('[[webhook]]\ntopic = "t"\nurl = "ftp://sensitive"', "url of the webhook for t", id="invalid url"),
        pytest.param(
            '[[webhook]]\ntopic = "t"\nurl = "http://127.0.0.1:1"\nsecrets = ["sensitive"]',
            "whsec_",
            id="invalid secret",
        ),
        pytest.param(
            '[[webhook]]\ntopic = "t"\nurl = "http://127.0.0.1:1"\n' * 2, "two webhooks", id="duplicate topic"
        ),
    ],
)
def test_invalid_config_is_reported_in_one_line_without_secrets(
    tmp_path, monkeypatch, caplog, config_text, expected_message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "config.toml").write_text(config_text + "\n")
    arguments = ["serve", "--store", "t.db", "--port", "0", "--config", "config.toml"]
    result = CliRunner().invoke(root_command, arguments, catch_exceptions=False)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "sensitive" not in result.stderr
    assert result.stderr.count("\n") == 1
    assert caplog.text == ""  # outside pytest, log records would also go to stderr
