"""Contexts, adapters and the examples on a real server, with SmolLM2 and a small pool."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoTokenizer

import xinf
from tests.cli.commands import complaint, output
from tests.contexts.conftest import ADMIN, POOL, QUOTA
from tests.contexts.stock import Script, stock_model
from tests.servers import SMOL, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples/contexts"
STORY = (
    "The lighthouse keeper had lived on the island for thirty years. Every evening he climbed the "
    "two hundred steps, trimmed the wick and wrote the weather in a book that nobody read. The"
)


@pytest.fixture(scope="module")
def tokenizer(smol_files):
    return AutoTokenizer.from_pretrained(smol_files)


def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": -1}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()


def go_on(context, count, **fields):
    return context.generate(max_tokens=count, temperature=0, ignore_eos=True, **fields)


# Operations


def test_a_fork_computes_no_prefix_token_again_and_goes_its_own_way(client, stock):
    parent = client.create_context("smol")
    prompt = parent.append(STORY)
    assert parent.length == parent.computed_tokens == len(prompt)
    same, other = parent.fork(), parent.fork()
    assert (same.length, same.computed_tokens) == (len(prompt), 0)

    detour = other.append(" old man")
    assert go_on(other, 6)["tokens"] == greedy(stock, prompt + detour, 6)
    reply = go_on(same, 6)
    assert reply["tokens"] == greedy(stock, prompt, 6) == go_on(parent, 6)["tokens"]
    assert reply["text"] == same.detokenize(reply["tokens"])
    assert (reply["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 6)
    assert (same.computed_tokens, other.computed_tokens) == (5, len(detour) + 5)
    assert same.describe()["tokens"] == prompt + reply["tokens"]


def test_masked_logits_and_hidden_states_equal_stock_with_the_same_4d_mask(client, stock):
    context = client.create_context("smol")
    script = Script().appended(context.append(STORY))
    assert context.mask(hide=[(2, 9), range(20, 35)])["hidden"] == [[2, 9], [20, 35]]
    script = script.masked(hide=[*range(2, 9), *range(20, 35)]).appended(context.append(" sea was"))
    context.mask(show=[(4, 25)])
    rows = stock.get_input_embeddings().weight[[100, 2000]].detach() * 1.5
    script = script.masked(show=range(4, 25)).appended(rows.tolist())

    positions, token_ids = [-1, 0, -3], [5, 30000]
    asked = {"top_k": 3, "token_ids": token_ids, "hidden_state": True}
    outputs = context.forward(embeddings=rows, positions=positions, **asked)
    logprobs, states = script.run(stock)
    for position, found in zip(positions, outputs, strict=True):
        expected = logprobs[position]
        assert found["position"] == position % len(script)
        assert [each["token"] for each in found["top"]] == expected.topk(3).indices.tolist()
        assert found["logprobs"] == pytest.approx(expected[token_ids].tolist(), abs=1e-3)
        assert found["hidden_state"] == pytest.approx(states[position].tolist(), abs=1e-3)


def test_a_conversation_has_the_tokens_of_its_template(client, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hi."}]
    context = client.create_context("smol")
    context.append(messages[:1])
    context.append(messages[1:])
    for limit, question in ((40, "Again."), (2, "And?")):
        reply = context.generate(max_tokens=limit, temperature=0)
        assert reply["finish_reason"] == ("stop" if limit > 2 else "length")
        messages += [{"role": "assistant", "content": reply["text"]}]
        messages += [{"role": "user", "content": question}]
        context.append(messages[-1:])
    whole = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert context.describe()["tokens"] == whole


def test_a_stream_adds_up_to_the_whole_reply_and_truncate_rolls_it_back(client):
    context = client.create_context("smol")
    start = len(context.append(STORY))
    *chunks, last = go_on(context, 8, stream=True, logprobs=True)
    assert context.length == start + 8
    assert context.truncate(-8)["length"] == start
    whole = go_on(context, 8, logprobs=True)
    assert "".join(chunk["text"] for chunk in (*chunks, last)) == whole["text"]
    assert last["tokens"] == whole["tokens"]
    assert last["logprobs"] == pytest.approx(whole["logprobs"], abs=1e-3)


def test_a_grammar_and_a_stop_string_apply(client):
    context = client.create_context("smol")
    context.append("The year was")
    assert re.fullmatch(r" \d{4}", context.generate(guided_regex=r" \d{4}")["text"])
    context.append(". Count: one, two, three,")
    reply = context.generate(temperature=0, stop=",", max_tokens=9)
    assert (reply["text"], context.detokenize(reply["tokens"])) == (" four", " four,")


def test_a_stream_that_is_dropped_leaves_a_context_that_works(client, stock):
    context = client.create_context("smol")
    prompt = context.append(STORY)
    stream = go_on(context, 200, stream=True)
    next(stream)
    stream.close()
    context.truncate(len(prompt))
    assert go_on(context, 3)["tokens"] == greedy(stock, prompt, 3)


def post_and_wait_in_line(site, context, verb, body):
    """The connection, once the server has read the request."""
    connection = HTTPConnection("127.0.0.1", site.port, timeout=120)
    headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": "application/json"}
    connection.request("POST", f"/v1/contexts/{context.id}/{verb}", json.dumps(body), headers)
    context.describe()
    return closing(connection)


def test_an_operation_whose_client_leaves_before_its_turn_is_skipped(site, client):
    context = client.create_context("smol")
    context.append("Once upon a time")
    stream = go_on(context, POOL, stream=True, request_id="first")
    for verb, body in (("generate", {"ignore_eos": True}), ("truncate", {"length": 1})):
        with post_and_wait_in_line(site, context, verb, body):
            pass
    client.abort_request("smol", "first")
    *_, last = stream
    assert last["finish_reason"] == "abort"
    assert context.mask()["length"] == last["length"]


def test_deleting_ends_the_operation_under_way_and_those_that_wait(site, client):
    context = client.create_context("smol")
    context.append("Once upon a time")
    stream = go_on(context, POOL, stream=True)
    with post_and_wait_in_line(site, context, "append", {"text": "more"}) as waiting:
        context.delete()
        assert "gone: it was deleted" in json.load(waiting.getresponse())["detail"]
    with pytest.raises(xinf.GoneError, match="it was deleted"):
        list(stream)


def test_a_fork_needs_no_body(site, client):
    context = client.create_context("smol", idle_timeout=77)
    assert site.post(f"/v1/contexts/{context.id}/fork").json()["idle_timeout"] == 77


def test_idle_contexts_make_way_for_chat(site, client):
    contexts = [client.create_context("smol") for _ in range(3)]
    tops = [each.forward([n + 10] * 64, top_k=1) for n, each in enumerate(contexts)]
    body = {"model": "smol", "prompt": [7] * (POOL - 8), "max_tokens": 4, "ignore_eos": True}
    assert site.post("/v1/completions", body).json()["usage"]["completion_tokens"] == 4
    for context, [before] in zip(contexts, tops, strict=True):
        [after] = context.forward(top_k=1)
        assert after["top"][0] == pytest.approx(before["top"][0], abs=1e-3)
        assert context.computed_tokens == 128


@pytest.mark.parametrize(
    ("verb", "body", "param", "words"),
    [
        ("append", {}, "text", "exactly one of"),
        ("append", {"tokens": [10**6]}, "tokens", "ids run from 0 to 49151"),
        ("append", {"tokens": [1] * POOL}, None, f"it can have {POOL}"),
        ("append", {"text": "sentence " * 60_000}, "text", "Shorten it"),
        ("append", {"text": "a", "tools": []}, "tools", "it goes with messages"),
        ("forward", {"embeddings": [[1.0, 2.0]]}, "embeddings", "576 values"),
        ("forward", {"tokens": [1], "positions": [4]}, "positions", "no position 4 among 4"),
        ("forward", {"positions": [0] * 99, "top_k": 49152}, "positions", "over the limit"),
        ("generate", {"n": 2}, "n", "unknown"),
        ("generate", {"logit_bias": {"99999": 1}}, "logit_bias", "ids run from"),
        ("truncate", {"length": 4}, "length", "from -3 to 3"),
        ("mask", {"hide": [[1, 4]]}, "hide", "has 3 tokens"),
        ("mask", {"hide": [[2, 1]]}, "hide[0]", "ends before it starts"),
        ("mask", {"show": [[0, 2]]}, "show", "dropped, for good"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_and_changes_nothing(site, client, verb, body, param, words):
    context = client.create_context("smol")
    context.append([5, 6, 7])
    context.mask(hide=[(1, 2)], drop=True)
    before = context.describe()
    reply = site.post(f"/v1/contexts/{context.id}/{verb}", body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["detail"]
    assert context.describe() == before


# Whose they are, and how they end


def test_a_context_is_its_keys_alone_and_counts_in_its_usage(site, client):
    with xinf.RESTfulClient(site.url, client.create_key("app")["secret"]) as app:
        with app.create_context("smol", name="notes") as own:
            own.append([5, 6, 7])
            assert go_on(own, 2)["usage"]["prompt_tokens"] == 3
            assert app.get_context("notes").id == own.id
            assert client.list_contexts() == []
            for stranger in (own.id, "notes"):
                with pytest.raises(xinf.NotFoundError):
                    client.get_context(stranger)
            with pytest.raises(xinf.ConflictError, match="already has a context named 'notes'"):
                own.fork(name="notes")
            client.create_context("smol", name="notes")
        assert app.list_contexts() == []
    [key] = [each for each in client.list_keys() if each["name"] == "app"]
    assert (key["prompt_tokens"], key["completion_tokens"]) == (3, 2)


def test_a_key_has_a_quota_which_forks_count_against(client):
    first = client.create_context("smol")
    forks = [first.fork() for _ in range(QUOTA - 1)]
    for one_more in (first.fork, lambda: client.create_context("smol")):
        with pytest.raises(xinf.OverloadedError, match=f"has {QUOTA} contexts"):
            one_more()
    forks[0].delete()
    first.fork()


def test_an_idle_context_expires_and_returns_its_pages(site, client):
    with client.create_context("smol") as parent:
        parent.append(STORY)
        brief = parent.fork(idle_timeout=0.2)
    wait_until(lambda: not site.get("/v1/models/smol/stats").json()["used_pages"], "it expires")
    with pytest.raises(xinf.GoneError, match="idle_timeout"):
        brief.append("more")


# Adapters


def test_adapters_and_the_base_model_answer_together_as_peft_does_alone(
    site, client, smol_files, loras, tokenizer, monkeypatch
):
    monkeypatch.setenv("XINF_API_KEY", ADMIN)
    monkeypatch.chdir(loras["attention"].parent)
    at = "--endpoint", site.url
    assert output("adapters", "load", "smol", "qv", loras["attention"].name, *at) == "smol:qv\n"
    assert f"smol:qv {loras['attention']}" in " ".join(output("adapters", "list", *at).split())
    models = {"smol": None, "smol:all": loras["all"], "smol:qv": loras["attention"]}
    prompt = tokenizer.encode(STORY)
    expected = [greedy(stock_model(smol_files, path), prompt, 8) for path in models.values()]
    assert len(set(map(tuple, expected))) == 3

    with openai.OpenAI(base_url=f"{site.url}/v1", api_key=ADMIN) as sdk:
        listed = {each.id: each.parent for each in sdk.models.list()}
        assert listed == {"smol": None, "smol:all": "smol", "smol:qv": "smol"}
        assert sdk.models.retrieve("smol:qv").adapters == {"qv": str(loras["attention"])}

        def complete(model):
            reply = sdk.completions.create(model=model, prompt=STORY, max_tokens=8, temperature=0)
            return reply.model, reply.choices[0].text

        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(complete, models))
    assert replies == list(zip(models, map(tokenizer.decode, expected), strict=True))
    assert list(client.list_models()) == ["smol"]

    contexts = [client.create_context("smol:all"), client.create_context("smol", adapter="qv")]
    for context, tokens in zip(contexts, expected[1:], strict=True):
        context.append(prompt)
        assert go_on(context.fork(), 8)["tokens"] == tokens

    output("adapters", "unload", "smol", "qv", *at)
    with pytest.raises(xinf.GoneError, match="its adapter 'qv' was unloaded"):
        contexts[1].append("more")
    with pytest.raises(xinf.NotFoundError, match=r"no adapter named 'qv'\. It has all"):
        client.get_model("smol:qv")
    assert "no adapter named 'qv'" in complaint("adapters", "unload", "smol", "qv", *at)


def test_a_batch_reruns_only_the_rows_of_an_adapter_whose_files_changed(client, loras, tmp_path):
    def reload_and_count_reused():
        client.load_adapter("smol", "new", str(folder))
        summary = client.run_batch(source, tmp_path / "out.jsonl")
        client.unload_adapter("smol", "new")
        return summary["reused"]

    folder, source = shutil.copytree(loras["attention"], tmp_path / "lora"), tmp_path / "in.jsonl"
    models = [{"model": "smol"}, {"model": "smol:new"}, {"model": "smol", "lora_name": "new"}]
    bodies = [model | {"prompt": "1, 2,", "max_tokens": 1} for model in models]
    rows = [
        {"custom_id": str(n), "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)
    ]
    source.write_text("\n".join(map(json.dumps, rows)))
    assert [reload_and_count_reused(), reload_and_count_reused()] == [0, 3]
    (folder / "adapter_model.safetensors").touch()
    assert reload_and_count_reused() == 1


def test_an_adapter_that_is_refused_is_not_listed(client, loras, tmp_path):
    with pytest.raises(xinf.InvalidRequestError, match=r"adapter_config\.json cannot be read"):
        client.load_adapter("smol", "empty", str(tmp_path))
    with pytest.raises(xinf.ConflictError, match="already has an adapter named 'all'"):
        client.load_adapter("smol", "all", str(loras["attention"]))
    assert client.describe_model("smol")["adapters"] == {"all": str(loras["all"])}


def test_a_model_cannot_take_an_adapters_name(client):
    with pytest.raises(xinf.ConflictError, match="names an adapter of 'smol'"):
        client.launch_model(SMOL, model_uid="smol:all")


# The examples


def run_example(site, name, text):
    env = os.environ | {"XINF_ENDPOINT": site.url, "XINF_API_KEY": ADMIN}
    command = [sys.executable, EXAMPLES / f"{name}.py", "smol", text]
    return subprocess.check_output(command, text=True, env=env)


def test_best_of_n_prints_different_answers_the_likeliest_first(site, client):
    lines = run_example(site, "best_of_n", "Name a colour.").splitlines()
    scores = [float(line.split()[0]) for line in lines]
    assert len(set(lines)) == 4
    assert scores == sorted(scores, reverse=True)
    assert client.list_contexts() == []


def test_beam_search_finds_what_transformers_does(site, client, stock, tokenizer):
    text = "The keeper opened the"
    best = greedy(stock, tokenizer.encode(text), 12, num_beams=3)
    assert best != greedy(stock, tokenizer.encode(text), 12)
    assert run_example(site, "beam_search", text) == f"{text}{tokenizer.decode(best)}\n"
    assert client.list_contexts() == []


def test_the_attention_sink_writes_more_than_the_pool_holds(site, client):
    printed = run_example(site, "attention_sink", "Once upon a time")
    assert site.get("/v1/models/smol/stats").json()["total_pages"] * 32 == POOL < 304
    assert printed.endswith("\n[304 tokens, of which 303 were computed]\n")


def test_prompt_lookup_gives_the_greedy_text_in_fewer_passes(site, client, stock, tokenizer):
    text = "def area(width, height):\n    return width * height\n\ndef perimeter(width,"
    printed = run_example(site, "prompt_lookup", text)
    written, passes = re.fullmatch(r"(?s)(.*)\n\[32 tokens in (\d+) passes\]\n", printed).groups()
    assert written == tokenizer.decode(greedy(stock, tokenizer.encode(text), 32))
    assert int(passes) < 32


# Last, since it ends the model's process


def test_a_lost_replica_takes_its_contexts_and_its_successor_has_the_adapters(site, client, loras):
    body = {"model": client.load_adapter("smol", "late", str(loras["attention"]))}
    body |= {"prompt": STORY, "max_tokens": 4, "temperature": 0}
    before = site.post("/v1/completions", body).json()["choices"]
    fingerprints = [each["fingerprint"] for each in site.get("/v1/models").json()["data"]]
    context = client.create_context("smol")
    context.append(STORY)
    os.kill(client.describe_model("smol")["replicas"][0]["pid"], signal.SIGKILL)
    with pytest.raises(xinf.GoneError, match="the replica that held it has stopped"):
        context.append("more")
    assert site.post("/v1/completions", body).json()["choices"] == before
    assert site.get(f"/v1/contexts/{context.id}").status_code == 410
    assert [each["fingerprint"] for each in site.get("/v1/models").json()["data"]] == fingerprints
    assert len(set(fingerprints)) == 3
