"""Who may join a cluster, and what those who may not are told."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.sites import KEY, certify, environment
from tests.hub import Hub
from tests.servers import SMOL, Server, Worker, wait_until
from xinf.cluster import joining
from xinf.errors import AuthenticationError, ConflictError, UnavailableError
from xinf.protocol.joining import JOIN_PATH, JoinRequest

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("joining")


@pytest.fixture(scope="module")
def env(folder):
    return environment(folder) | certify(folder / "authority", "member")


@pytest.fixture(scope="module")
def supervisor(folder, env):
    with Server(folder / "supervisor", env, "supervisor", api_key="an admin's key") as running:
        yield running


def refusal(worker):
    """The one line with which the worker gives up."""
    ended = subprocess.run(worker.command, env=worker.env, capture_output=True, timeout=120)
    assert ended.returncode == 1
    [line] = ended.stderr.decode().splitlines()
    return line


def test_a_worker_needs_no_api_key_and_is_listed_until_it_leaves(tmp_path, supervisor, env):
    with Worker(tmp_path, supervisor.url, env=env) as worker:
        [listed] = supervisor.get("/v1/workers").json()
        assert listed["address"] == worker.address
        cpu = listed["devices"][0]
        assert cpu["kind"] == "cpu"
        assert 0 < cpu["free_bytes"] < cpu["total_bytes"]
    assert worker.process.returncode == 0
    assert supervisor.get("/v1/workers").json() == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"XINF_CLUSTER_KEY": "another"}, "The cluster key is wrong"),
        ({"XINF_CLUSTER_KEY": ""}, "The cluster key is wrong"),
        ({f"XINF_CLUSTER_TLS_{x}": "" for x in ("CERT", "KEY", "CA")}, "supervisor uses TLS"),
        ({"XINF_CLUSTER_TLS_CA": ""}, "Set XINF_CLUSTER_TLS_CA too"),
        ({"XINF_CLUSTER_TLS_KEY": "missing.key"}, "No such file"),
    ],
)
def test_a_wrong_setting_gets_one_clear_line(tmp_path, supervisor, env, changes, cause):
    assert cause in refusal(Worker(tmp_path, supervisor.url, env=env | changes))
    assert supervisor.get("/v1/workers").json() == []


@pytest.mark.parametrize("foreign", [("CERT", "KEY"), ("CA",)])
def test_each_side_refuses_another_authoritys_certificate(tmp_path, supervisor, env, foreign):
    other = certify(tmp_path / "authority", "stranger")
    changes = {name: file for name, file in other.items() if name.endswith(foreign)}
    assert "certificates" in refusal(Worker(tmp_path, supervisor.url, env=env | changes))
    assert supervisor.get("/v1/workers").json() == []


def test_another_kind_of_server_is_not_taken_for_a_supervisor(tmp_path):
    with Hub({}) as hub:
        assert "is not an xinf supervisor" in refusal(Worker(tmp_path, hub.url))


def test_a_worker_that_starts_first_waits_and_finds_the_key_in_a_shared_home(tmp_path):
    supervisor = Server(tmp_path / "supervisor", role="supervisor")
    worker = Worker(tmp_path / "worker", supervisor.url, env={"XINF_HOME": str(supervisor.home)})
    (worker.home / "server.log").touch()
    with ThreadPoolExecutor() as threads:
        started = threads.submit(worker.start)
        wait_until(lambda: "Waiting for a supervisor" in worker.log, "the worker waits")
        with supervisor:
            started.result().__exit__()
    assert worker.process.returncode == 0


def test_a_malformed_proof_is_refused(supervisor):
    fields = supervisor.get(JOIN_PATH).json() | {"nonce": "1", "version": "1"}
    assert supervisor.post(JOIN_PATH, fields | {"proof": "wrong"}).status_code == 401
    assert supervisor.post(JOIN_PATH, fields | {"proof": "é"}).status_code == 400


def request_to(doorman, version=None):
    challenge, version = doorman.challenge().challenge, version or joining._version()
    proof = joining._sign(KEY, "worker", challenge, "nonce", version)
    return JoinRequest(challenge=challenge, nonce="nonce", version=version, proof=proof)


def test_another_version_is_refused_by_name():
    doorman = joining.Doorman(KEY, None, 1)
    with pytest.raises(ConflictError, match=r"worker has xinf-0\.0\.1.*Install the same"):
        doorman.admit(request_to(doorman, "xinf-0.0.1/python-3.11"))


def test_a_proof_holds_only_for_its_own_challenge():
    first, second = joining.Doorman(KEY, None, 1), joining.Doorman(KEY, None, 1)
    request = request_to(first)
    assert KEY not in request.model_dump_json() + first.admit(request).model_dump_json()
    with pytest.raises(UnavailableError, match="not current"):
        second.admit(request)
    with pytest.raises(AuthenticationError):
        second.admit(request.model_copy(update=second.challenge().model_dump()))


@pytest.mark.parametrize("who_leaves", ["worker", "supervisor"])
def test_a_frozen_peer_does_not_keep_a_process_from_exiting(tmp_path, env, who_leaves):
    with (
        Server(tmp_path / "supervisor", env, "supervisor") as supervisor,
        Worker(tmp_path / "worker", supervisor.url, env=env) as worker,
    ):
        leaver, peer = (worker, supervisor) if who_leaves == "worker" else (supervisor, worker)
        peer.process.send_signal(signal.SIGSTOP)
        if peer is worker:  # so that a call to it is open
            assert supervisor.post("/v1/models?wait_ready=False", {"model_name": SMOL}).ok
        leaver.process.terminate()
        assert leaver.process.wait(120) == 0
        assert "Traceback" not in leaver.log
