import pytest

from helpers.service import serve_store


@pytest.fixture
def client(service_store):
    """An HTTP client of a read-only server of `service_store`."""
    with serve_store(service_store) as client:
        yield client
