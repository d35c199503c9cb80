"""Batches across keys and restarts. The model is on a worker, so a restart does not reload it."""

import random
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack

import openai
import pytest

from tests.batch.batches import ended, ids_in, rows_in, sdk_for, submit, upload, wait_for_rows
from tests.batch.rows import SAMPLES, journal_of, journalled, read, request, write
from tests.cli.commands import XINF, complaint, output
from tests.servers import GPT2, SMOL, Server, Worker, free_port, wait_until
from xinf import RESTfulClient, XinfError
from xinf.api.batches.files import Files

ADMIN = "the operator's own secret"
URL = "/v1/completions"
QUOTA = 2**20
STORED_BATCH = "batch_" + "1" * 32


def counting(count, **body):
    body = {"model": "m", "max_tokens": 1} | body
    return [request(str(n), URL, prompt=f"{n},", **body) for n in range(count)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its home begins as an earlier version left it."""
    home = shutil.copytree(SAMPLES / "home-1", tmp_path_factory.mktemp("site") / "home")
    env = {"XINF_CLUSTER_KEY": secrets.token_hex(), "XINF_FILES_QUOTA_MIB": "1"}
    with (
        Server(home, env, role="supervisor", api_key=ADMIN) as server,
        Worker(home.with_name("worker"), server.url, env=env),
    ):
        server.launch(SMOL, model_uid="m", context_length=512, request_limits=8)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def as_key(site):
    with ExitStack() as clients:

        def connect(name):
            secret = site.post("/v1/keys", {"name": name}).json()["secret"]
            return clients.enter_context(sdk_for(site, secret))

        yield connect


def test_files_and_a_batch_of_format_1_are_opened_and_expire(site):
    with sdk_for(site, ADMIN) as sdk:
        batch = ended(sdk, STORED_BATCH)
        assert (batch.status, batch.metadata) == ("expired", {"made by": "format 1"})
        assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
        assert ids_in(sdk, batch.output_file_id) == ["done"]
        [left] = rows_in(sdk, batch.error_file_id)
        assert (left["custom_id"], left["response"]) == ("left", None)
        assert left["error"]["code"] == "batch_expired"
        assert [file.filename for file in sdk.files.list(purpose="batch")] == ["kept.jsonl"]
    assert len(list(site.home.glob("files/*"))) == 2 * 3


def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    def make_newer(folder):
        record = min(home.glob(f"{folder}/*.json"))
        record.write_text(record.read_text().replace('"format":1', '"format":2'))
        return record

    home = shutil.copytree(SAMPLES / "home-1", tmp_path / "home")
    monkeypatch.setenv("XINF_HOME", str(home))
    batch = make_newer("batches")
    assert f"{batch} has format 2" in complaint("supervisor", "--port", free_port(), timeout=120)
    file = make_newer("files")
    with pytest.raises(XinfError, match=f"{file} has format 2"):
        Files(file.parent, QUOTA)
    assert all('"format":2' in record.read_text() for record in (batch, file))


def test_a_key_reaches_only_its_own_and_is_charged_for_its_batches(site, as_key):
    own, other = as_key("own"), as_key("other")
    batch = ended(own, submit(own, counting(20), URL).id)
    assert batch.request_counts.completed == 20  # though over the model's request_limits
    [used] = [key for key in site.get("/v1/keys").json() if key["name"] == "own"]
    assert (used["requests"], used["prompt_tokens"]) == (20, batch.usage.input_tokens)

    assert other.files.list().data == other.batches.list().data == []
    for call, id_ in (
        (other.batches.retrieve, batch.id),
        (other.batches.cancel, batch.id),
        (other.files.retrieve, batch.input_file_id),
        (other.files.content, batch.output_file_id),
        (other.files.delete, batch.output_file_id),
    ):
        with pytest.raises(openai.NotFoundError):
            call(id_)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(
            input_file_id=batch.input_file_id, endpoint=URL, completion_window="24h"
        )


def test_uploads_and_results_count_against_a_keys_quota(site, as_key):
    sdk = as_key("hoarder")
    big = upload(sdk, bytes(QUOTA - 5000))
    for size in (5001, 2 * QUOTA):
        with pytest.raises(openai.APIStatusError, match=f"413.*its quota is {QUOTA}"):
            upload(sdk, bytes(size))
    upload(as_key("neighbour"), bytes(5001))

    batch = ended(sdk, submit(sdk, counting(40), URL).id)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "quota_exceeded")
    found = ids_in(sdk, batch.output_file_id) + ids_in(sdk, batch.error_file_id)
    assert sorted(found, key=int) == [str(n) for n in range(40)]
    sdk.files.delete(big.id)
    upload(sdk, bytes(5001))


def test_kill_9_of_the_server_recomputes_no_journalled_row(site, as_key, source, out):
    """Of a batch, and of a job that waits for the server. A reply's id is random."""
    print("seed", seed := random.randrange(2**32))
    chance, rows = random.Random(seed), counting(80, max_tokens=2)
    sdk, doomed = as_key("patient"), as_key("doomed")
    flags = ["-o", out, "-e", site.url, "-ak", sdk.api_key, "--concurrency", "4"]
    with subprocess.Popen([*XINF, "batch", write(source, rows), *flags]) as job:
        try:
            wait_until(lambda: journalled(journal_of(out)) or out.exists(), "the job has begun")
            batch_id, kept = submit(sdk, rows, URL).id, [[], []]
            journals = site.home / "batches" / f"{batch_id}.journal", journal_of(out)
            wait_for_rows(sdk, batch_id, 1)
            for kill in range(3):
                if kill == 2:
                    doomed_id = submit(doomed, counting(1, max_tokens=500, ignore_eos=True), URL).id
                time.sleep(chance.uniform(0, 0.3))
                site.kill()
                for lines, journal in zip(kept, journals, strict=True):
                    lines += journalled(journal)
                if kill == 2:
                    output("keys", "revoke", "doomed", "--local", env=site.env)
                site.start()
                wait_until(lambda: site.get("/v1/models/m").json()["state"] == "ready", "it is up")
            assert job.wait(120) == 0
        finally:
            job.kill()

    batch = ended(sdk, batch_id)
    assert batch.request_counts.to_dict() == {"total": 80, "completed": 80, "failed": 0}
    for lines, results in zip(kept, (rows_in(sdk, batch.output_file_id), read(out)), strict=True):
        assert [row["custom_id"] for row in results] == [row["custom_id"] for row in rows]
        assert all(line in results for line in lines)

    record = site.home / "batches" / f"{doomed_id}.json"
    wait_until(lambda: '"status":"failed"' in record.read_text(), "the revoked key's has failed")
    assert "'doomed' is revoked" in record.read_text()
    stored = (path for path in site.home.rglob("*") if path.is_file())
    assert not any(sdk.api_key.encode() in path.read_bytes() for path in stored)


@pytest.mark.slow
def test_other_weights_under_the_same_uid_reuse_nothing(site, as_key, source, out):
    sdk = as_key("switcher")
    with RESTfulClient(site.url, sdk.api_key) as client:
        client.run_batch(write(source, counting(1)), out)
        rows = [*counting(1), request("endless", URL, model="m", prompt="a", ignore_eos=True)]
        batch_id = submit(sdk, rows, URL).id
        wait_for_rows(sdk, batch_id, 1)
        site.delete("/v1/models/m")
        batch = ended(sdk, batch_id)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "model_not_found")
        assert ids_in(sdk, batch.output_file_id) == ["0"]

        site.launch(GPT2, model_uid="m", context_length=512)
        assert client.run_batch(source, out).items() >= {"succeeded": 1, "reused": 0}.items()
