import pytest

from tests.api.scripted import write_scripted_model


@pytest.fixture
def client(smol):
    with smol.openai() as sdk:
        yield sdk


# With `--dist loadfile` a process enters this package many times, so these two last the session.
@pytest.fixture(scope="session")
def narrow(server):
    """A base model that runs one request and queues one. Its uid is an awkward one."""
    uid = server.launch("gpt-2", model_uid="team/gpt-1", max_num_seqs=1, max_queued_requests=1)
    yield uid
    assert server.delete(f"/v1/models/{uid}").json() is None
    assert server.get(f"/v1/models/{uid}").status_code == 404


@pytest.fixture(scope="session")
def scripted(server, tmp_path_factory):
    uid = server.launch(
        write_scripted_model(tmp_path_factory.mktemp("model")), model_uid="scripted"
    )
    yield uid
    server.delete(f"/v1/models/{uid}")
