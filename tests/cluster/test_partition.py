"""Two workers in network namespaces of their own, with TLS, and a cable that is pulled."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.cluster.sites import Model, Traffic, certify, environment, family_of, wait_until_gone
from tests.servers import Server, Worker, wait_until

ADMIN_KEY = secrets.token_hex()


def ip(arguments, namespace=None):
    command = ["ip", "-n", namespace] if namespace else ["ip"]
    subprocess.run([*command, *arguments.split()], check=True, capture_output=True)


class Host:
    """A namespace whose only link, and only route, is a veth pair to this one."""

    def __init__(self, number):
        self.name = f"xinf{os.getpid()}-{number}"
        subnet = f"10.213.{os.getpid() % 256}"
        self.gateway, self.address = f"{subnet}.{4 * number + 1}", f"{subnet}.{4 * number + 2}"
        self.prefix = ["ip", "netns", "exec", self.name]

    def __enter__(self):
        with ExitStack() as undo:
            try:
                ip(f"netns add {self.name}")
                undo.callback(ip, f"netns delete {self.name}")
                ip(f"link add {self.name} type veth peer name eth0 netns {self.name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"may not make network namespaces: {error.stderr.decode()}")
            undo.callback(ip, f"link delete {self.name}")
            ip(f"address add {self.gateway}/30 dev {self.name}")
            ip(f"link set {self.name} up")
            ip(f"address add {self.address}/30 dev eth0", self.name)
            ip("link set eth0 up", self.name)
            ip("link set lo up", self.name)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    @contextmanager
    def cut_off(self):
        """Each end sends its frames to nobody, so packets vanish and no connection is closed."""
        ends = [("", f"{self.address} dev {self.name}"), (self.name, f"{self.gateway} dev eth0")]
        for namespace, neighbour in ends:
            ip(f"neighbour replace {neighbour} lladdr 02:00:00:00:00:01", namespace)
        try:
            yield
        finally:
            for namespace, neighbour in ends:
                ip(f"neighbour delete {neighbour}", namespace)


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.slow
def test_a_partition_moves_a_replica_and_healing_leaves_no_duplicate(tmp_path):
    env = environment(tmp_path)

    def settings_of(name):
        return env | certify(tmp_path / "authority", name)

    with ExitStack() as stack:
        hosts = [stack.enter_context(Host(number)) for number in range(2)]
        server = Server(tmp_path / "s", settings_of("s"), "supervisor", "0.0.0.0", ADMIN_KEY)
        stack.enter_context(server)
        workers = {}
        for host in hosts:
            url, home = f"http://{host.gateway}:{server.port}", tmp_path / host.name
            worker = Worker(home, url, env=settings_of(host.name), prefix=host.prefix)
            workers[host.address] = stack.enter_context(worker)

        def listed():
            return {worker["host"] for worker in server.get("/v1/workers").json()}

        assert listed() == workers.keys()
        model = Model(server)
        assert model.launch(replica=2).ok
        replicas = {r["worker"].partition(":")[0]: r for r in model.settled(2)}
        assert replicas.keys() == workers.keys()
        far, near = hosts
        stranded = family_of(replicas[far.address])

        with Traffic(model):
            with far.cut_off():
                moved = model.settled(2, without=replicas[far.address])
                assert {replica["worker"] for replica in moved} == {workers[near.address].address}
                assert listed() == {near.address}
                assert set(workers[far.address].children()) == set(stranded)
            wait_until(lambda: listed() == workers.keys(), "the worker has rejoined")
            kept = model.settled(2)

        running = [child for worker in workers.values() for child in worker.children()]
        assert set(running) == {process for replica in kept for process in family_of(replica)}
        assert all("Traceback" not in daemon.log for daemon in (server, *workers.values()))
    wait_until_gone(running)
