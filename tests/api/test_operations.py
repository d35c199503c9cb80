"""Counts per key, metrics, readiness, logs and draining, on a tiny model behind keys."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import xinf
from tests.api.tiny import write_model
from tests.cli.commands import complaint, output
from tests.servers import Server, Worker, wait_until

ADMIN = "the operator's own secret"
UID = "team/tiny"


class Site:
    """A running server that has the tiny model, seen through its admin key."""

    def __init__(self, server, folder, **options):
        self.server = server
        self.admin = xinf.RESTfulClient(server.url, ADMIN)
        self.admin.launch_model(str(folder), model_uid=UID, tuned_kernels=False, **options)

    def get(self, path):
        headers = {"Authorization": f"Bearer {ADMIN}"}
        return requests.get(self.server.url + path, headers=headers, timeout=120)

    def complete(self, secret=ADMIN, prompt="a b c", **fields):
        client = openai.OpenAI(base_url=f"{self.server.url}/v1", api_key=secret, max_retries=0)
        fields = {"model": UID, "logit_bias": {"2": 100}} | fields
        return client.completions.create(prompt=prompt, **fields)

    def usage(self, name):
        [key] = [key for key in self.admin.list_keys() if key["name"] == name]
        return key["requests"], key["prompt_tokens"], key["completion_tokens"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def readiness(self):
        reply = requests.get(f"{self.server.url}/health/ready", timeout=120)
        return reply.status_code, reply.json()["status"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def site(tmp_path_factory, folder):
    with Server(tmp_path_factory.mktemp("home"), {"XINF_API_KEY": ADMIN}) as server:
        site = Site(server, folder, max_num_seqs=1)
        with site.admin:
            yield site


def test_a_key_is_charged_for_whole_and_streamed_replies_but_not_for_refusals(site):
    secret = site.admin.create_key("counted")["secret"]
    site.complete(secret, max_tokens=5)
    list(site.complete(secret, "a b", max_tokens=7, stream=True))
    with pytest.raises(openai.NotFoundError):
        site.complete(secret, model="absent")
    assert site.usage("counted") == (2, 3 + 2, 5 + 7)


def test_a_client_that_leaves_is_charged_for_what_was_generated(site):
    secret = site.admin.create_key("leaver")["secret"]
    before = site.get(f"/v1/models/{UID}/stats").json()["generated_tokens"]
    with site.complete(secret, stream=True) as stream:
        next(stream)
    wait_until(lambda: site.usage("leaver")[0], "the request is counted")
    generated = site.get(f"/v1/models/{UID}/stats").json()["generated_tokens"] - before
    assert generated > 0
    assert site.usage("leaver") == (1, 3, generated)


def test_an_inference_key_aborts_only_its_own_requests(site):
    owner, other = (site.admin.create_key(name)["secret"] for name in ("owner", "other"))

    def abort(secret, name):
        with xinf.RESTfulClient(site.server.url, secret) as client:
            return client.abort_request(UID, name)["msg"]

    for allowed in (owner, ADMIN):
        with site.complete(owner, stream=True, extra_body={"request_id": "job"}) as stream:
            first = next(stream)
            assert [abort(other, "job"), abort(other, first.id)] == ["NOT_FOUND"] * 2
            assert abort(allowed, "job") == "DONE"
            assert list(stream)[-1].choices[0].finish_reason == "abort"


def test_metrics_time_every_token_and_count_prefix_hits(site):
    names = [
        "xinf_time_to_first_token_seconds_count",
        "xinf_inter_token_latency_seconds_count",
        "xinf_prompt_tokens_total",
        "xinf_cached_prompt_tokens_total",
        "xinf_completion_tokens_total",
        "xinf_requests_total",
    ]
    before = [site.metric(name, model=UID) for name in names]
    site.complete(prompt="d e f " * 40, max_tokens=30)
    again = site.complete(prompt="d e f " * 40, max_tokens=30).usage.prompt_tokens_details
    assert again.cached_tokens > 0
    after = [site.metric(name, model=UID) for name in names]
    grown = [new - old for old, new in zip(before, after, strict=True)]
    assert grown == [2, 2 * 29, 2 * 120, again.cached_tokens, 2 * 30, 2]
    assert site.metric("xinf_inter_token_latency_seconds_bucket", le="+Inf") == after[1]
    assert site.metric("xinf_replicas_ready", model=UID) == site.metric("xinf_workers") == 1


def test_a_name_from_a_request_never_becomes_a_label(site):
    before = site.metric("xinf_error_replies_total", status="404")
    with pytest.raises(openai.NotFoundError):
        site.complete(model="made-up")
    assert "made-up" not in site.get("/metrics").text
    assert site.metric("xinf_error_replies_total", status="404") == before + 1


def test_a_queue_is_busy_and_still_ready(site):
    with site.complete(stream=True) as running, site.complete(stream=True):
        next(running)
        wait_until(lambda: site.readiness() == (200, "busy"), "it is busy")
        assert site.get("/health/models").json()["models"] == {UID: "busy"}
        assert site.metric("xinf_requests_waiting", model=UID) == 1
        assert 0 < site.metric("xinf_kv_used_tokens") < site.metric("xinf_kv_capacity_tokens")
    wait_until(lambda: site.readiness() == (200, "ready"), "it is ready")


def test_a_frozen_model_is_stuck_while_the_server_stays_alive(site):
    [replica] = site.admin.describe_model(UID)["replicas"]
    os.kill(replica["pid"], signal.SIGSTOP)
    try:
        wait_until(lambda: site.readiness() == (503, "stuck"), "it is stuck")
        assert site.get("/health").ok
    finally:
        os.kill(replica["pid"], signal.SIGCONT)
    wait_until(lambda: site.readiness() == (200, "ready"), "it is ready")


def test_a_crash_is_counted_and_does_not_reset_the_totals(site):
    site.complete(max_tokens=1)
    before = site.metric("xinf_completion_tokens_total")
    os.kill(site.admin.describe_model(UID)["replicas"][0]["pid"], signal.SIGKILL)
    site.complete(max_tokens=4)
    assert site.metric("xinf_restarts_total", model=UID) == 1
    assert site.metric("xinf_completion_tokens_total") == before + 4


def test_the_logs_command_prints_a_models_own_output(site):
    env = site.server.env | {"XINF_ENDPOINT": site.server.url}
    log = output("logs", UID, env=env)
    assert f"Loading {UID}" in log
    assert output("logs", UID, "--lines", 1, env=env) == log.splitlines(keepends=True)[-1]
    assert "No model '../server'" in complaint("logs", "../server", env=env)


def test_sigterm_lets_streams_finish_and_a_second_one_ends_them(tmp_path, folder):
    env = {"XINF_API_KEY": ADMIN, "XINF_DRAIN_SECONDS": "600"}
    with Server(tmp_path, env) as server, ThreadPoolExecutor() as threads:
        site = Site(server, folder)
        with site.admin, site.complete(stream=True) as endless:
            cut_off = threads.submit(list, endless)
            with site.complete(stream=True, max_tokens=1000) as finite:
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: site.readiness() == (503, "draining"), "it drains")
                with pytest.raises(openai.InternalServerError, match="shutting down"):
                    site.complete()
                assert list(finite)[-1].choices[0].finish_reason == "length"
            assert site.get("/health").ok
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="stopped"):
                cut_off.result()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log

    [key] = json.loads(output("keys", "list", "--json", env=server.env))
    assert (key["name"], key["requests"], key["completion_tokens"]) == ("XINF_API_KEY", 2, 1000)


def test_a_supervisor_ends_a_stream_that_outlasts_the_drain_with_an_error(tmp_path, folder):
    cluster = {"XINF_CLUSTER_KEY": "a key that these two processes share"}
    env = cluster | {"XINF_API_KEY": ADMIN, "XINF_DRAIN_SECONDS": "0.5"}
    with (
        Server(tmp_path / "supervisor", env, role="supervisor") as server,
        Worker(tmp_path / "worker", server.url, env=cluster),
    ):
        site = Site(server, folder)
        with site.admin, site.complete(stream=True) as endless:
            server.process.terminate()
            with pytest.raises(openai.APIError, match="stopped"):
                list(endless)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
