"""The client against the real server. OpenAI's SDK says what the answers should be."""

import asyncio

import pytest

import xinf
from tests.client.clients import OURS, connected
from tests.servers import GPT2, SMOL, free_port, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"stream": True, "max_tokens": 1900, "logit_bias": {"2": -100}}  # 2 ends SmolLM2's turn


@pytest.fixture
def client(smol):
    with xinf.RESTfulClient(smol.url) as client:
        yield client


@pytest.fixture
def sdk(smol):
    with smol.openai() as sdk:
        yield sdk


def test_models_are_listed_by_uid_and_described(client, smol):
    description = smol.get("/v1/models/smol").json()
    assert client.list_models()["smol"] == client.describe_model("smol") == description


def test_chat_gives_the_same_text_whole_and_streamed(client, sdk):
    expected = sdk.chat.completions.create(model="smol", messages=QUESTION, **GREEDY)
    model = client.get_model("smol")
    whole = model.chat(QUESTION, generate_config=GREEDY)
    chunks = model.chat(QUESTION, generate_config=GREEDY | {"stream": True})
    streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert whole["choices"][0]["message"]["content"] == expected.choices[0].message.content
    assert streamed == expected.choices[0].message.content


def test_generate_gives_the_same_text_whole_and_streamed(client, sdk):
    prompt = "Crème brûlée, 東京, 🙂🙂🙂"
    expected = sdk.completions.create(model="smol", prompt=prompt, **GREEDY).choices[0].text
    model = client.get_model("smol")
    assert model.generate(prompt, GREEDY)["choices"][0]["text"] == expected
    chunks = model.generate(prompt, GREEDY | {"stream": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_a_base_model_with_a_slash_in_its_uid_is_launched_used_and_terminated(client):
    assert client.launch_model(GPT2, model_uid="team/base-1", context_length=64) == "team/base-1"
    try:
        assert client.get_launch_model_progress("team/base-1")["progress"] == 1
        assert client.describe_model("team/base-1")["context_length"] == 64
        model = client.get_model("team/base-1")
        assert not hasattr(model, "chat")
        assert model.generate("Hello", GREEDY)["usage"]["completion_tokens"] == 12
    finally:
        client.terminate_model("team/base-1")
    assert "team/base-1" not in client.list_models()


def test_a_cancelled_launch_frees_its_uid(client):
    for _ in range(2):
        client.launch_model(SMOL, model_uid="unwanted", wait_ready=False)
        assert client.get_launch_model_progress("unwanted")["progress"] < 1
        client.cancel_launch_model("unwanted")
    assert "unwanted" not in client.list_models()


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("chunks_read", [0, 1])
def test_closing_a_stream_stops_its_request(smol, kind, chunks_read):
    def running():
        return smol.get("/v1/models/smol/stats").json()["running"]

    with connected(kind, smol.url) as client:
        chunks = client.get_model("smol").generate("Once", ENDLESS)
        for _ in range(chunks_read):
            next(chunks)
        wait_until(running, "the request runs")
        chunks.close()
        wait_until(lambda: not running(), "the request has stopped", timeout=10)


def test_async_calls_run_together_and_cancelling_one_stops_its_request(smol):
    def running():
        return smol.get("/v1/models/smol/stats").json()["running"]

    async def main():
        async with xinf.AsyncRESTfulClient(smol.url) as client:
            model = await client.get_model("smol")
            endless = asyncio.create_task(model.generate("Once", ENDLESS | {"stream": False}))
            await asyncio.to_thread(wait_until, running, "the request runs")
            reply = await model.chat(QUESTION, generate_config=GREEDY)
            assert "Paris" in reply["choices"][0]["message"]["content"]
            assert endless.cancel()
            await asyncio.to_thread(wait_until, lambda: not running(), "it has stopped", 10)

    asyncio.run(main())


def test_refusals_are_raised_as_their_own_types(client):
    with pytest.raises(xinf.NotFoundError, match="smol"):
        client.get_model("smoll")
    with pytest.raises(xinf.ConflictError):
        client.launch_model(SMOL, model_uid="smol")
    with pytest.raises(xinf.InvalidRequestError) as refusal:
        client.get_model("smol").chat(QUESTION, generate_config={"temperature": -1})
    assert refusal.value.param == "temperature"


def test_a_refused_stream_raises_before_it_is_iterated(client):
    with pytest.raises(xinf.InvalidRequestError) as refusal:
        client.get_model("smol").generate("word " * 3000, {"stream": True})
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("value", [float("nan"), object()])
def test_a_value_that_json_cannot_carry_is_refused(client, value):
    with pytest.raises(xinf.InvalidRequestError, match="JSON"):
        client.get_model("smol").generate("Hello", {"temperature": value})


@pytest.mark.parametrize("uid", ["", "..", "smol?x", "smol#x"])
def test_a_uid_cannot_change_the_route(client, uid):
    with pytest.raises((xinf.InvalidRequestError, xinf.NotFoundError)):
        client.describe_model(uid)


def test_the_endpoint_comes_from_the_environment_and_may_end_in_v1(smol, monkeypatch):
    monkeypatch.setenv("XINF_ENDPOINT", f"{smol.url}/v1/")
    with xinf.RESTfulClient() as client:
        assert "smol" in client.list_models()


@pytest.mark.parametrize("kind", OURS)
def test_a_local_server_is_reached_without_the_proxy(smol, kind, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with connected(kind, smol.url) as client:
        assert "smol" in client.list_models()
