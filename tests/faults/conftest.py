import itertools
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.store_fixtures import STORE_TYPES, create_empty_store

_prefix_ids = itertools.count()


class ProxiedStore(NamedTuple):
    location: str
    proxies: list[Proxy]  # one for each server, so none for SQLite


@pytest.fixture(scope="module")
def proxied_cluster(tmp_path_factory):
    """Each node announces its proxy's port, so that a client that discovers the topology cannot bypass the proxies."""
    proxies = []
    with ExitStack() as stack:

        def start_proxy(node):
            proxies.append(stack.enter_context(Proxy(node.url, seed=len(proxies))))
            return proxies[-1].port

        directory = tmp_path_factory.mktemp("cluster")
        url, _ = stack.enter_context(servers.start_cluster(directory, get_announced_port=start_proxy))
        yield ProxiedStore(url, proxies)


@pytest.fixture(params=STORE_TYPES)
def proxied_store(request):
    """An empty store of each type, whose proxies inject no faults yet."""
    if request.param == "cluster":
        url, proxies = request.getfixturevalue("proxied_cluster")
        yield ProxiedStore(f"{url}?prefix=test{next(_prefix_ids)}", proxies)
    elif request.param == "sqlite":
        yield ProxiedStore(create_empty_store(request), [])
    else:
        with Proxy(create_empty_store(request)) as proxy:
            yield ProxiedStore(proxy.url, [proxy])
