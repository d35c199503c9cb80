"""The process that a worker keeps with its imports done."""

from pathlib import Path

import pytest

from tests.cluster.sites import ANSWER, Model, wait_until_gone
from tests.servers import Server, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")


def wait_for_spare(server, other_than=()):
    def find():
        children = [child for child in server.children() if child not in other_than]
        if len(children) == 1 and "libtorch" in Path(f"/proc/{children[0].pid}/maps").read_text():
            return children[0]
        return None

    return wait_until(find, "the only process is a spare that has imported torch")


@pytest.mark.slow
def test_an_idle_model_wakes_in_the_spare_and_a_dead_spare_is_replaced(tmp_path):
    with Server(tmp_path) as server:
        model = Model(server)
        assert server.children() == []
        assert model.launch(model_engine=None, idle_timeout=2).ok
        wait_until(lambda: not model.describe()["replicas"], "the model sleeps")
        killed = wait_for_spare(server)
        killed.kill()
        spare = wait_for_spare(server, other_than=[killed])

        body = {"prompt": "Once", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
        with (
            server.openai() as client,
            client.completions.create(model="m", stream=True, **body) as stream,
        ):
            next(stream)
            assert [replica["pid"] for replica in model.describe()["replicas"]] == [spare.pid]
            assert model.ask() == ANSWER
            next_spare = wait_for_spare(server, other_than=[spare])
    wait_until_gone([spare, next_spare])
    assert "Traceback" not in server.log


def test_a_spare_can_be_kept_from_the_start_and_dies_with_its_server(tmp_path):
    with Server(tmp_path, {"XINF_SPARE_PROCESS": "always"}) as server:
        wait_for_spare(server)
        wait_until_gone(server.kill())


def test_the_spare_can_be_turned_off(tmp_path):
    with Server(tmp_path, {"XINF_SPARE_PROCESS": "never"}) as server:
        model = Model(server)
        assert model.launch(model_engine=None, idle_timeout=2).ok
        wait_until(lambda: not model.describe()["replicas"], "the model sleeps")
        assert server.children() == []
