import pytest

from tests.encoders import encoders  # noqa: F401
from tests.servers import free_port, make_home


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No command reaches a server or a home that the test did not make."""
    monkeypatch.setenv("XINF_HOME", str(make_home(tmp_path / "home")))
    monkeypatch.setenv("XINF_ENDPOINT", f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def served(isolated, smol, monkeypatch):
    """The shared server, which commands then find through XINF_ENDPOINT."""
    monkeypatch.setenv("XINF_ENDPOINT", smol.url)
    return smol
