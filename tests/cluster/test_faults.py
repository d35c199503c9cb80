"""kill -9 and SIGSTOP of each role, first during a launch and then under load."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.cluster.sites import (
    ANSWER,
    PATIENCE,
    Model,
    Traffic,
    environment,
    family_of,
    wait_until_gone,
)
from tests.servers import Server, Worker, wait_until


class Cluster:
    def __init__(self, supervisor, workers):
        self.supervisor = supervisor
        self.workers = workers

    def worker_of(self, replica):
        [worker] = [each for each in self.workers if each.address == replica["worker"]]
        return worker

    def wait_for_workers(self):
        def listed():
            return {worker["address"] for worker in self.supervisor.get("/v1/workers").json()}

        wanted = {worker.address for worker in self.workers}
        wait_until(lambda: listed() == wanted, "exactly the live workers are listed")

    def processes(self):
        return [child for worker in self.workers for child in worker.children()]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    env = environment(folder)
    with (
        Server(folder / "supervisor", env, role="supervisor") as supervisor,
        Worker(folder / "a", supervisor.url, env=env) as a,
        Worker(folder / "b", supervisor.url, "--host", "0.0.0.0", env=env) as b,
    ):
        yield Cluster(supervisor, [a, b])


@pytest.fixture
def model(cluster):
    yield Model(cluster.supervisor)
    daemons = cluster.supervisor, *cluster.workers
    logs = "".join(daemon.log for daemon in daemons)
    for daemon in daemons:
        if daemon.process.poll() is not None:
            daemon.start()
    cluster.wait_for_workers()
    cluster.supervisor.delete("/v1/models/m")
    wait_until(lambda: not cluster.processes(), "no model process is left")
    assert "Traceback" not in logs, logs


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (signal.SIGKILL, "killed (signal 9)"),
        pytest.param(signal.SIGSTOP, "froze", marks=pytest.mark.slow),
    ],
)
def test_a_lost_replica_fails_a_launch_with_its_cause_and_later_is_replaced(model, sent, cause):
    assert model.launch(wait=False).ok
    family = family_of(model.loading())
    family[0].send_signal(sent)
    error = wait_until(lambda: model.progress()["error"], "the launch fails")
    assert cause in error
    assert f"Process {family[0].pid} has started its child server." in error
    wait_until_gone(family)

    assert model.launch().ok
    [replica] = model.settled()
    family = family_of(replica)
    with Traffic(model):
        family[0].send_signal(sent)
        [successor] = model.settled(without=replica)
    wait_until_gone(family)
    assert model.describe()["restarts"] == 1
    log = model.log()
    assert all(f"Process {each['pid']} has started" in log for each in (replica, successor))


def test_a_replica_whose_step_never_ends_is_replaced(cluster, model):
    assert model.launch().ok
    [replica] = model.settled()
    family = family_of(replica)
    with Traffic(model):
        (cluster.worker_of(replica).home / f"hang-{replica['pid']}").touch()
        model.settled(without=replica)
    wait_until_gone(family)
    assert "was stuck" in model.log()


def test_a_killed_workers_replica_dies_with_it_and_moves(cluster, model):
    assert model.launch(wait=False).ok
    first = model.loading()
    worker = cluster.worker_of(first)
    os.kill(first["pid"], signal.SIGSTOP)  # so that it cannot clean up after itself
    wait_until_gone(worker.kill())
    [second] = model.settled()
    assert second["worker"] != first["worker"]
    worker.start()

    with Traffic(model):
        wait_until_gone(cluster.worker_of(second).kill())
        [third] = model.settled(without=second)
    assert third["worker"] == worker.address


@pytest.mark.slow
def test_a_frozen_workers_replica_moves_and_the_thaw_leaves_no_duplicate(cluster, model):
    def freeze_until_it_moves(replica):
        with frozen(cluster.worker_of(replica)):
            model.settled(without=replica)
        cluster.wait_for_workers()
        [kept] = model.settled()
        assert set(cluster.processes()) == set(family_of(kept))
        return kept

    assert model.launch(wait=False).ok
    replica = freeze_until_it_moves(model.loading())
    with Traffic(model):
        freeze_until_it_moves(replica)


def test_a_killed_supervisor_returns_and_adopts_its_replica(cluster, model):
    assert model.launch(wait=False).ok
    pid = model.loading()["pid"]
    cluster.supervisor.kill()
    cluster.supervisor.start()
    assert [replica["pid"] for replica in model.settled()] == [pid]

    with Traffic(model, api_dies=True):
        cluster.supervisor.kill()
        cluster.supervisor.start()
    cluster.wait_for_workers()
    [replica] = model.settled()
    assert replica["pid"] == pid
    assert set(cluster.processes()) == set(family_of(replica))


@pytest.mark.slow
def test_a_frozen_supervisor_blames_nobody_when_it_thaws(cluster, model):
    assert model.launch(wait=False).ok
    pid = model.loading()["pid"]
    with frozen(cluster.supervisor):
        time.sleep(PATIENCE + 2)
    model.settled()
    with Traffic(model), frozen(cluster.supervisor):
        time.sleep(PATIENCE + 2)
    assert [replica["pid"] for replica in model.settled()] == [pid]


def test_a_worker_finishes_its_streams_after_sigterm_and_its_replica_moves(cluster, model):
    assert model.launch().ok
    [replica] = model.settled()
    worker, family = cluster.worker_of(replica), family_of(replica)
    body = {"prompt": "Once", "max_tokens": 150, "extra_body": {"ignore_eos": True}}
    with (
        model.server.openai() as client,
        client.completions.create(model="m", stream=True, **body) as stream,
    ):
        next(stream)
        worker.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert model.ask() == ANSWER
    assert worker.process.wait(60) == 0
    wait_until_gone(family)
    assert model.settled()[0]["worker"] != replica["worker"]
    assert model.describe()["restarts"] == 0


@pytest.fixture
def single(tmp_path):
    with Server(tmp_path / "home", environment(tmp_path)) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_killed_server_leaves_nothing_and_brings_its_models_back(single):
    model = Model(single)
    assert model.launch(wait=False).ok
    model.loading()
    wait_until_gone(single.kill())
    single.start()
    model.settled()

    with Traffic(model, api_dies=True):
        wait_until_gone(single.kill())
        single.start()
    [replica] = model.settled()
    assert set(single.children()) == set(family_of(replica))


@pytest.mark.slow
def test_a_frozen_server_keeps_its_replica_when_it_thaws(single):
    model = Model(single)
    with ThreadPoolExecutor() as threads:
        launch = threads.submit(model.launch)
        wait_until(single.children, "the model's process starts")
        pid = model.loading()["pid"]
        with frozen(single):
            time.sleep(PATIENCE + 2)
        assert launch.result().ok
    with Traffic(model), frozen(single):
        time.sleep(PATIENCE + 2)
    assert [replica["pid"] for replica in model.settled()] == [pid]
