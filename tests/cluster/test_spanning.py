"""One replica on two real workers."""

import json
import re

import psutil
import pytest

from tests.api.tiny import write_model
from tests.cluster.sites import Model, environment, wait_until_gone
from tests.servers import Server, Worker


@pytest.mark.slow
def test_the_parts_meet_the_head_serves_and_a_lost_part_restarts_both(tmp_path):
    def answer():
        body = {"model": "m", "prompt": "a b", "max_tokens": 4, "temperature": 0}
        return server.post("/v1/completions", body).json()["choices"][0]["text"]

    env, folder = environment(tmp_path) | {"XINF_STUCK_SECONDS": "120"}, tmp_path / "model"
    with (
        Server(tmp_path / "first", env) as server,
        Worker(tmp_path / "second", server.url, "--host", "127.0.0.2", env=env),
    ):
        model = Model(server)
        fields = {"model_engine": "spanning", "n_worker": 2, "envs": {"NCCL_DEBUG": "INFO"}}
        reply = model.launch(model_name=str(write_model(folder)), tuned_kernels=False, **fields)
        assert reply.ok, reply.text
        head, follower = model.settled(count=2)
        lines = re.findall("Granted (.*)", "".join(json.loads(model.log()).values()))
        grants = {grant["pid"]: grant for grant in map(json.loads, lines)}
        hosts = [part["worker"].partition(":")[0] for part in (head, follower)]
        assert sorted(hosts) == ["127.0.0.1", "127.0.0.2"]
        port = grants[head["pid"]]["node"]["head_port"]
        for rank, part in enumerate((head, follower)):
            grant, meeting = grants[part["pid"]], {"head_host": hosts[0], "head_port": port}
            assert grant["node"] == {"rank": rank, "count": 2, "host": hosts[rank], **meeting}
            assert (grant["kv_bytes"], grant["debug"]) == (head["kv_bytes"], "INFO")
            assert 0 < grant["memory_share"] < 1
        text = answer()

        processes = [psutil.Process(part["pid"]) for part in (head, follower)]
        processes[1].kill()
        wait_until_gone(processes)
        model.settled(count=2, without=head)
        assert (answer(), model.describe()["restarts"]) == (text, 1)

        processes = [psutil.Process(part["pid"]) for part in model.describe()["replicas"]]
        assert server.delete("/v1/models/m").ok
        wait_until_gone(processes)
