"""The HTTP API, as a client in another language sees it."""

import json
import subprocess
import sys
from codecs import BOM_UTF8

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.http_client import TIMER_PATH, TIMERS_PATH, TOPIC_PATH, create_http_client
from tests.support import servers
from tickwheel.durable import StoreRefused, Timers

use_shared_service = pytest.mark.parametrize("store", ["http"], indirect=True)


@pytest.fixture
def client(store):
    with create_http_client(store) as client:
        yield client


def claim_one_delivery(client):
    (delivery,) = client.post(f"{TOPIC_PATH}/claim", json={"wait": "9s"}).json()["deliveries"]
    return delivery


def post_receipt(client, operation, delivery):
    return client.post(f"{TOPIC_PATH}/{operation}", json={"receipts": [delivery["receipt"]]}).json()


def fetch_metrics(client):
    """Return each sample's value by `(name, *label_values)`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@use_shared_service
def test_timer_lifecycle_from_schedule_to_ack(client):
    body = {"payload": {"order": 42}, "delay": "30m", "retry": {"max_attempts": 2, "delay": "0s"}}
    record = client.put(TIMER_PATH, content=BOM_UTF8 + json.dumps(body).encode()).json()
    assert record["key"] == "k"
    assert record["payload"] == {"order": 42}
    assert record["due"].endswith("Z")
    assert client.get(TIMER_PATH).json() == record
    assert client.get(f"{TIMERS_PATH}?state=pending&prefix=k").json() == {"timers": [record], "cursor": None}
    head_response = client.head(TIMER_PATH)
    assert head_response.status_code == 200
    assert head_response.content == b""

    assert client.patch(TIMER_PATH, json={"delay": 0.01}).json() == {"reset": True}
    assert post_receipt(client, "fail", claim_one_delivery(client)) == {"stale": []}
    delivery = claim_one_delivery(client)
    assert delivery["attempt"] == 2
    assert post_receipt(client, "renew", delivery) == {"stale": []}
    assert client.delete(TIMER_PATH).json() == {"cancelled": False, "reason": "running"}
    assert post_receipt(client, "ack", delivery) == {"stale": []}
    assert client.get(TIMER_PATH).status_code == 404
    assert client.patch(TIMER_PATH, json={"delay": 1}).json() == {"reset": False}

    assert client.post(TIMERS_PATH, json=[{"key": "k", "every": 9}, {"delay": 9}]).json() == {"count": 2}
    assert client.delete(TIMER_PATH).json() == {"cancelled": True}
    metrics = fetch_metrics(client)
    assert metrics["tickwheel_timers", "pending", "t"] == 1
    assert metrics["tickwheel_claims_total", "t"] == 2


@use_shared_service
def test_invalid_request_returns_problem_that_names_the_field(client):
    for method, path, body, expected_status, expected_field in [
        ("PUT", TIMER_PATH, b'{"delay": 1', 400, "body"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "payload": "\xff"}', 400, "body"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "payload": NaN}', 400, "body"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "payload": ' + b"[" * 200_000, 400, "payload"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "payload": "%b"}' % (b"x" * 300_000), 400, "payload"),
        ("PUT", TIMER_PATH, b'{"dealy": 1}', 400, "dealy"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "retry": {"tries": 1}}', 400, "retry.tries"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "retry": {"max_attempts": 0}}', 400, "retry"),
        ("PUT", TIMER_PATH, b'{"delay": true}', 400, "delay"),
        ("PUT", TIMER_PATH, b'{"delay": 1800000000000}', 400, "delay"),
        ("PUT", TIMER_PATH, b'{"at": "tomorrow"}', 400, "at"),
        ("PUT", TIMER_PATH, b'{"delay": 1, "key": "other"}', 400, "key"),
        ("PUT", f"{TIMER_PATH}?replace=false", b'{"delay": 1}', 400, "replace"),
        ("PUT", f"{TIMER_PATH}%FF", b'{"delay": 1}', 400, "key"),
        ("PUT", "/v1/topics/a%20b/timers/k", b'{"delay": 1}', 400, "topic"),
        ("POST", TIMERS_PATH, b'[{"delay": 1}, {"delay": "P1M"}]', 400, "[1].delay"),
        ("POST", TIMERS_PATH, json.dumps([{"delay": 1}] * 10_001), 400, "body"),
        ("POST", TIMERS_PATH, b" " * (16 * 2**20 + 1), 413, "body"),
        ("POST", TIMERS_PATH, iter([b" " * 2**20] * 17), 413, "body"),  # chunked, so it has no Content-Length
        ("GET", f"{TIMERS_PATH}?state=gone", None, 400, "state"),
        ("GET", f"{TIMERS_PATH}?cursor=9", None, 400, "cursor"),
        ("POST", f"{TOPIC_PATH}/claim", b'{"wait": "1h"}', 400, "wait"),
        ("POST", f"{TOPIC_PATH}/ack", b'{"receipts": ["x"]}', 400, "receipts"),
        ("POST", "/v1/claim", b"{}", 400, "topics"),
        ("POST", "/v1/claim", b'{"topics": []}', 400, "topics"),
        ("POST", "/v1/claim", b'{"topics": ["a b"]}', 400, "topic"),
        ("POST", "/v1/claim", b'{"topics": ["t"], "topic_limits": {"u": 1}}', 400, "topic_limits"),
        ("POST", "/v1/wait", b'{"topics": "t"}', 400, "topics"),
        ("POST", "/v1/ack", b'{"receipts": ["x"]}', 400, "receipts"),
        ("POST", "/v1/ack", b'{"receipts": {"t": ["x"]}}', 400, "receipts"),
        ("POST", f"{TOPIC_PATH}/purge", b"", 400, "state"),
        ("POST", TIMER_PATH, b"", 405, None),
        ("GET", "/v2", None, 404, None),
    ]:
        response = client.request(method, path, content=body)
        problem = response.json()
        assert response.status_code == expected_status, problem
        assert response.headers["content-type"] == "application/problem+json"
        assert problem["status"] == expected_status, problem
        assert problem.get("field") == expected_field, problem
    assert client.get("/v1/stats").json() == {"topics": {}}


@use_shared_service
def test_worker_routes_cover_several_topics(client):
    def claim_receipts(**options):
        receipts = {}
        for delivery in client.post("/v1/claim", json={"topics": topics, **options}).json()["deliveries"]:
            receipts.setdefault(delivery["topic"], []).append(delivery["receipt"])
        return receipts

    topics = ["a", "b", "empty"]
    for topic in ("a", "b"):
        client.post(f"/v1/topics/{topic}/timers", json=[{"delay": 0, "retry": {"delay": 0}}] * 4)
    assert {"a", "b"} <= set(client.post("/v1/wait", json={"topics": topics, "wait": 9}).json()["topics"])
    receipts = claim_receipts(limit=4, topic_limits={"a": 1})
    assert {topic: len(receipts[topic]) for topic in receipts} == {"a": 1, "b": 3}
    assert client.post("/v1/renew", json={"receipts": receipts}).json() == {"stale": []}
    assert client.post("/v1/release", json={"receipts": receipts}).json() == {"stale": []}
    assert len(client.post("/v1/renew", json={"receipts": receipts}).json()["stale"]) == 4
    assert client.post("/v1/fail", json={"receipts": claim_receipts(limit=2), "give_up": True}).json() == {"stale": []}
    assert client.post("/v1/ack", json={"receipts": claim_receipts()}).json() == {"stale": []}
    stats = client.get("/v1/stats").json()["topics"]
    assert [(stats[topic]["pending"], stats[topic]["running"], stats[topic]["dead"]) for topic in "ab"] == [
        (0, 0, 1)
    ] * 2


def list_authenticated_routes(client):
    path_items = client.get("/openapi.json").json()["paths"]
    api_routes = [(method, path.format(topic="t", key="k")) for path in path_items for method in path_items[path]]
    return [*api_routes, ("get", "/metrics"), ("get", "/openapi.json")]


@use_shared_service
def test_only_health_check_and_dashboard_need_no_token(client, store):
    with create_http_client(store, "wrong") as unauthorized_client:
        for method, path in list_authenticated_routes(client):
            assert unauthorized_client.request(method, path).status_code == 401, (method, path)
        for path in ("/healthz", "/", "/dashboard.js"):
            assert unauthorized_client.get(path).status_code == 200, path
    with Timers(store, token="") as timers, pytest.raises(StoreRefused, match="token"):
        timers.stats()


@use_shared_service
def test_read_token_permits_only_get(client, store):
    with create_http_client(store, servers.READ_TOKEN) as read_only_client:
        for method, path in list_authenticated_routes(client):
            status = read_only_client.request(method, path).status_code
            assert status in ((200, 404) if method == "get" else (403,)), (method, path)


@pytest.mark.stress
def test_fuzzed_requests_conform_to_openapi_document(tmp_path):
    checks = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
        "negative_data_rejection",
        "ignored_auth",
    ]
    with servers.ServiceProcess(tmp_path, ":memory:") as service, create_http_client(service.url) as client:
        document = client.get("/openapi.json").json()
        # Otherwise the fuzzer spends minutes in long polls.
        for schema_name in ("WaitRequest", "ClaimRequest", "MultiTopicWaitRequest", "MultiTopicClaimRequest"):
            del document["components"]["schemas"][schema_name]["properties"]["wait"]
        (tmp_path / "api.json").write_text(json.dumps(document))
        command = [sys.executable, "-m", "schemathesis.cli", "run", "api.json", "--url", service.url]
        command += ["--checks", ",".join(checks), "--phases", "coverage,fuzzing", "--seed", "1", "--max-examples", "15"]
        command += ["-H", f"Authorization: Bearer {servers.TOKEN}"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr + service.log
        assert "Traceback" not in service.log
