import pytest


@pytest.fixture
def client(smol):
    with smol.openai() as sdk:
        yield sdk


@pytest.fixture(scope="package")
def narrow(server):
    """A base model that runs one request and queues one. Its uid is an awkward one."""
    uid = server.launch("gpt-2", model_uid="team/gpt-1", max_num_seqs=1, max_queued_requests=1)
    yield uid
    assert server.delete(f"/v1/models/{uid}").json() is None
    assert server.get(f"/v1/models/{uid}").status_code == 404
