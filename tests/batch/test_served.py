"""Jobs and OpenAI's batches, on real models."""

import http.client
import json
import re
from contextlib import closing

import openai
import pytest

from tests.batch.batches import ended, ids_in, rows_in, sdk_for, submit, upload, wait_for_rows
from tests.batch.rows import CHAT, jsonl, read, request, talk, write
from tests.cli.commands import output, xinf
from tests.servers import wait_until
from xinf import RESTfulClient

GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 4}
COUNTING = {"prompt": "1, 2, 3, 4,", "max_tokens": 9}


@pytest.fixture
def sdk(smol):
    with sdk_for(smol) as client:
        yield client


def answer(sdk, text):
    return sdk.chat.completions.create(**talk(text), **GREEDY).choices[0].message.content


def test_the_command_answers_each_row_in_its_own_format(smol, encoders, sdk, source, out):
    rows = [
        talk("Name a river.", conversation_id="a", metadata={"topic": "water"}),
        request("c", **talk("Name a city.")),
        {"body": COUNTING},
        request("e", "/v1/embeddings", model="mini", input="A puffin"),
    ]
    flags = "--model", "smol", "--temperature", 0, "--max-tokens", 4, "-e", smol.url
    summary = output("batch", write(source, rows), "-o", out, *flags)
    talked, *requested = read(out)
    chatted, counted, embedded = bodies = [row["response"]["body"] for row in requested]

    reply = {"role": "assistant", "content": answer(sdk, "Name a river.")}
    assert talked.items() >= (rows[0] | {"messages": [*rows[0]["messages"], reply]}).items()
    assert chatted["choices"][0]["message"]["content"] == answer(sdk, "Name a city.")
    assert counted["choices"][0]["text"] == " 5, 6, 7,"
    vector = smol.post("/v1/embeddings", rows[3]["body"]).json()["data"][0]["embedding"]
    assert embedded["data"][0]["embedding"] == pytest.approx(vector, abs=1e-5)
    prompt_tokens = sum(each["usage"]["prompt_tokens"] for each in (talked, *bodies))
    assert f"Tokens: {prompt_tokens} prompt, 17 completion." in summary
    assert re.search(r"p50 [\d.]+ s, p90 [\d.]+ s, p99 [\d.]+ s", summary)

    talked["messages"] += talk("And another?")["messages"]
    with RESTfulClient(smol.url) as client:
        next_turn = client.run_batch(write(source, [talked]), out, generate_config=GREEDY)
    assert (next_turn["succeeded"], len(read(out)[0]["messages"])) == (1, 4)


def test_the_command_gives_each_bad_row_a_line(smol, source, out):
    rows = [request(uid, model=uid, **talk("a")) for uid in ("smol", "smoll", "smol/stats")]
    result = xinf("batch", write(source, rows), "-o", out, "-e", smol.url)
    title, near, route = result.stderr.splitlines()
    assert (result.returncode, title) == (1, f"Error: {source} has 2 problems, so nothing was run:")
    assert re.match(r"line 2: .*Did you mean 'smol'", near)
    assert route.startswith("line 3: No model")


def test_a_batch_has_its_results_its_errors_and_its_counts(sdk):
    texts = {"a": "Name a river.", "long": "word " * 3000, "b": "Name a city."}
    lifetime = {"anchor": "created_at", "seconds": 7200}
    rows = [request(name, **talk(text), **GREEDY) for name, text in texts.items()]
    created = submit(sdk, rows, metadata={"job": "one"}, output_expires_after=lifetime)
    assert (created.status, created.expires_at) == ("validating", created.created_at + 86400)

    batch = ended(sdk, created.id)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "smol", {"job": "one"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
    done = {row["custom_id"]: row["response"]["body"] for row in rows_in(sdk, batch.output_file_id)}
    assert [(name, body["choices"][0]["message"]["content"]) for name, body in done.items()] == [
        (name, answer(sdk, texts[name])) for name in "ab"
    ]
    assert batch.usage.total_tokens == sum(body["usage"]["total_tokens"] for body in done.values())
    [failed] = rows_in(sdk, batch.error_file_id)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("long", 400)
    assert failed["response"]["body"]["error"]["code"] == "context_length_exceeded"
    file = sdk.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 7200)
    with pytest.raises(openai.ConflictError, match="it is completed"):
        sdk.batches.cancel(batch.id)


def test_a_batch_of_embeddings_has_no_error_file(sdk, encoders):
    url = "/v1/embeddings"
    batch = ended(sdk, submit(sdk, [request("a", url, model="mini", input=["a", "b"])], url).id)
    [row] = rows_in(sdk, batch.output_file_id)
    assert (len(row["response"]["body"]["data"]), batch.error_file_id) == (2, None)


def test_a_batch_with_bad_rows_fails_with_their_lines(sdk):
    def problems(data):
        batch = ended(sdk, submit(sdk, data).id)
        assert (batch.status, batch.output_file_id, batch.in_progress_at) == ("failed", None, None)
        return [(error.line, error.code, error.param) for error in batch.errors.data]

    good = request("a", **talk("a"), **GREEDY)
    rows = [good, good, request("b", "/v1/completions", **COUNTING), request("c", **talk("a"))]
    assert problems((jsonl([*rows, talk("a")]) + "\n{").encode("utf-16")) == [
        (2, "duplicate_custom_id", "custom_id"),
        (3, "mismatched_endpoint", "url"),
        (4, "invalid_request", "body.model"),
        (5, "invalid_request", None),
        (7, "invalid_json_line", None),
    ]
    unknown = request("b", **talk("a"), model="instances")
    assert problems([good, unknown]) == [(2, "model_not_found", "body.model")]
    assert problems(b"\n") == [(None, "empty_file", None)]


def test_a_cancelled_batch_keeps_its_results_and_frees_the_model(smol, sdk):
    endless = GREEDY | {"max_tokens": 1900, "ignore_eos": True}
    rows = [request(str(n), **talk("a"), **(endless if n else GREEDY)) for n in range(20)]
    created = submit(sdk, rows)
    wait_for_rows(sdk, created.id, 1)
    with pytest.raises(openai.ConflictError, match="has not ended"):
        sdk.files.delete(created.input_file_id)
    assert sdk.batches.cancel(created.id).status == "cancelling"

    batch = ended(sdk, created.id)
    assert batch.status == sdk.batches.cancel(batch.id).status == "cancelled"
    assert ids_in(sdk, batch.output_file_id) == ["0"]
    left = [(row["custom_id"], row["error"]["code"]) for row in rows_in(sdk, batch.error_file_id)]
    assert left == [(str(n), "batch_cancelled") for n in range(1, 20)]
    wait_until(lambda: not smol.get("/v1/models/smol/stats").json()["running"], "it is idle")
    assert sdk.files.delete(created.input_file_id).deleted


def test_a_file_comes_back_as_it_was_sent_and_its_name_is_only_text(smol, sdk):
    name, data = "../../<b>é\\n.html", bytes(range(256)) * 20_000
    file = upload(sdk, data, name, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.filename, file.bytes, file.expires_at) == (name, len(data), file.created_at + 3600)
    assert sdk.files.wait_for_processing(file.id) == file
    content = sdk.files.content(file.id)
    assert content.content == data
    assert content.response.headers["content-type"] == "application/octet-stream"
    assert not list(smol.home.parent.rglob("*é*"))
    sdk.files.delete(file.id)
    assert not list(smol.home.rglob(f"{file.id}*"))
    with pytest.raises(openai.NotFoundError):
        sdk.files.content(file.id)


def test_lists_come_in_pages_even_while_their_items_are_deleted(sdk):
    batches = [ended(sdk, submit(sdk, b"{").id) for _ in range(3)]
    assert list(sdk.batches.list(limit=2))[:3] == batches[::-1]
    files = [batch.input_file_id for batch in batches]
    assert [file.id for file in sdk.files.list(order="asc", after=files[0], limit=1)] == files[1:]
    assert not {file.id for file in sdk.files.list(purpose="batch_output")} & set(files)
    for file in sdk.files.list(limit=2):
        sdk.files.delete(file.id)
    assert sdk.files.list().data == []


def test_what_cannot_be_honoured_is_refused_by_name(smol, sdk):
    def refused(call, *arguments, **fields):
        with pytest.raises(openai.APIStatusError) as caught:
            call(*arguments, **fields)
        assert caught.value.status_code in (400, 404)
        return caught.value.param

    assert refused(sdk.files.create, file=b"a", purpose="fine-tune") == "purpose"
    assert refused(upload, sdk, b"") == refused(upload, sdk, b"a", "n" * 256) == "file"
    assert refused(upload, sdk, b"a", extra_body={"colour": "red"}) == "colour"
    brief = {"anchor": "created_at", "seconds": 1}
    assert refused(upload, sdk, b"a", expires_after=brief) == "expires_after.seconds"
    assert refused(sdk.batches.list, limit=101) == "limit"
    assert refused(sdk.files.list, after="nothing") == "after"
    good = {"input_file_id": upload(sdk, b"a").id, "endpoint": CHAT, "completion_window": "24h"}
    for name, value in {
        "input_file_id": "../state.db",
        "endpoint": "/v1/moderations",
        "completion_window": "1h",
        "metadata": dict.fromkeys("abcdefghijklmnopq", ""),
    }.items():
        assert refused(sdk.batches.create, **good | {name: value}) == name


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/v1/files", headers={"Content-Length": str(201 * 2**20)})
        reply = connection.getresponse()
        assert (reply.status, "200 MiB" in json.load(reply)["detail"]) == (413, True)
