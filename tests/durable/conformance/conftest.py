import pytest

from tests.support.transports import CLIENT_FACTORIES


@pytest.fixture(params=CLIENT_FACTORIES)
def transport(request):
    return request.param


@pytest.fixture
def open_client(store, transport):
    """A function that returns a context manager for a new client."""
    return lambda: CLIENT_FACTORIES[transport](store)


@pytest.fixture
def timers(open_client):
    with open_client() as timers:
        yield timers
