"""SmolLM2 over three and two real workers, each with an empty cache, against the whole model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import xinf
from tests.cli.commands import output
from tests.cluster.sites import KEY
from tests.engine.test_parity import STORY
from tests.hub import Hub, smol_files
from tests.servers import Server, Worker, wait_until

MODEL = "acme/chat"
TABLE, LAYER = 49152 * 576 * 2, 3_540_096 * 2  # bytes
PROMPTS = [STORY + "One night", STORY + "The boat", "Paris", "def fib(n):", STORY[:90], "1, 2, 3,"]


@pytest.fixture(scope="module")
def hub():
    with Hub(smol_files()) as running:
        yield running


@pytest.fixture(scope="module")
def cluster(hub, tmp_path_factory):
    """The supervisor, and its workers by address."""

    def place():
        home = tmp_path_factory.mktemp("host")
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home / "hub"), "XINF_CLUSTER_KEY": KEY}
        return home, env

    with ExitStack() as stack:
        server = stack.enter_context(Server(*place(), role="supervisor"))
        hosts = [place() for _ in range(3)]
        workers = [stack.enter_context(Worker(home, server.url, env=env)) for home, env in hosts]
        yield server, {worker.address: worker for worker in workers}


def complete(server, model, prompt):
    body = {"model": model, "prompt": prompt, "max_tokens": 24, "temperature": 0}
    return server.post("/v1/completions", body).json()["choices"][0]["text"]


def endless(server):
    """The events of a stream that has begun."""
    body = {"model": "cut", "prompt": STORY, "max_tokens": 900, "ignore_eos": True, "stream": True}
    with server.post("/v1/completions", body, stream=True) as reply:
        yield from (json.loads(line[6:]) for line in reply.iter_lines() if line)


@pytest.fixture(scope="module")
def expected(smol):
    return [complete(smol, "smol", prompt) for prompt in PROMPTS]


def assert_answers_under_load(server, expected):
    def give_up(count):
        events = endless(server)
        for _ in range(count):
            next(events)
        events.close()

    with ThreadPoolExecutor(9) as threads:
        quitters = threads.map(give_up, [1, 2, 4])
        assert (
            list(threads.map(lambda prompt: complete(server, "cut", prompt), PROMPTS)) == expected
        )
        list(quitters)

    def stats():
        return server.get("/v1/models/cut/stats").json()

    wait_until(lambda: stats()["used_pages"] == stats()["running"] == 0, "the engine is empty")
    assert stats()["cached_prompt_tokens"] > 0


@pytest.mark.slow
def test_three_stages_fetch_only_their_share_and_answer_as_the_whole_does(cluster, hub, expected):
    server, workers = cluster
    flags = "--shards", "3", "--context-length", "1024", "--endpoint", server.url
    plan = output("launch", MODEL, "--dry-run", *flags).splitlines()[1:4]
    assert hub.range_bytes == 0
    output("launch", MODEL, "--model-uid", "cut", *flags)

    stages = server.get("/v1/models/cut").json()["replicas"]
    assert [stage["layers"] for stage in stages] == [[0, 8], [8, 22], [22, 30]]
    assert [line.split(" GiB")[-1].strip() for line in plan] == ["0 to 7", "8 to 21", "22 to 29"]
    shares = [TABLE + 8 * LAYER, 14 * LAYER, 8 * LAYER + TABLE]
    for stage, share in zip(stages, shares, strict=True):
        files = workers[stage["worker"]].home.rglob("*.safetensors")
        assert sum(file.stat().st_size for file in files) == pytest.approx(share, rel=0.001)
    assert hub.range_bytes == pytest.approx(sum(shares), rel=0.001)
    assert "model.safetensors" not in dict(hub.transfers)
    assert_answers_under_load(server, expected)

    with xinf.RESTfulClient(server.url) as client:
        with client.create_context("cut") as context:
            context.append(PROMPTS[0])
            fork = context.fork()
            assert fork.generate(max_tokens=24, temperature=0)["text"] == expected[0]
            assert fork.generate(guided_choice=[" yes", " no"])["text"] in (" yes", " no")
        with pytest.raises(
            xinf.InvalidRequestError, match="in shards, or on several GPUs, takes no adapters"
        ):
            client.load_adapter("cut", "sql", "/adapters/sql")
        assert [each["is_complete"] for each in client.list_cached_models()] == [False] * 3
        client.terminate_model("cut")


def test_two_stages_answer_alike_and_a_lost_one_is_named_and_planned_again(cluster, expected):
    server, workers = cluster
    server.launch(MODEL, model_uid="cut", shards=2, context_length=1024)
    assert_answers_under_load(server, expected)

    _, second = server.get("/v1/models/cut").json()["replicas"]
    events = endless(server)
    next(events)
    workers[second["worker"]].kill()
    message = next(event["error"]["message"] for event in events if "error" in event)
    assert (
        f"Stage 2 of 2 (layers 15 to 29), on the worker at {second['worker']}, is lost" in message
    )

    assert complete(server, "cut", PROMPTS[0]) == expected[0]
    stages = server.get("/v1/models/cut").json()["replicas"]
    homes = {stage["worker"] for stage in stages if stage["stage"] == "ready"}
    assert homes == workers.keys() - {second["worker"]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"shards": 4}, "shards: each replica needs 4 workers"),
        ({"shards": 2, "n_worker": 3}, "cannot be combined with n_worker"),
        ({"shards": 2, "model_engine": "llama.cpp"}, "only language models on the Transformers"),
        ({"shards": 0}, "shards"),
    ],
    ids=str,
)
def test_shards_that_cannot_be_are_refused_by_name(cluster, fields, reason):
    reply = cluster[0].post("/v1/models?dry_run=true", {"model_name": MODEL, **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "shards")
    assert reason in reply.json()["detail"]
