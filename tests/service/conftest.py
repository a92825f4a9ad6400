from functools import partial

import pytest

from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.transports import CLIENT_FACTORIES


@pytest.fixture(params=CLIENT_FACTORIES)
def open_client(request):
    """A context manager for a client on each transport, with the interface of `Timers`."""
    return partial(CLIENT_FACTORIES[request.param], token=servers.TOKEN)


@pytest.fixture
def proxy(store):
    with Proxy(store) as proxy:
        yield proxy


@pytest.fixture
def proxied_timers(open_client, proxy):
    with open_client(proxy.url) as timers:
        yield timers
