"""A generic HTTP client for the service, which shares no code with tickwheel's own client."""

import httpx

from tests.support import servers

TOPIC_PATH = "/v1/topics/t"
TIMERS_PATH = f"{TOPIC_PATH}/timers"
TIMER_PATH = f"{TIMERS_PATH}/k"


def create_http_client(url, token=servers.TOKEN):
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=30)
