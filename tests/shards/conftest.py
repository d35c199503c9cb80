import pytest

from tests.cluster.simulated import simulate  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"
