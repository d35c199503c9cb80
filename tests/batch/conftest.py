import pytest

from tests.batch.faulty_server import FaultyServer
from tests.encoders import encoders  # noqa: F401


@pytest.fixture
def faulty():
    with FaultyServer() as running:
        yield running


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"
