"""What a job keeps and what it runs again, after each way of stopping."""

import asyncio
import random
import resource
import shutil
import subprocess
import threading
import time

import pytest

from tests.batch.faulty_server import FaultyServer
from tests.batch.rows import SAMPLES, journal_of, journalled, read, replies, talk, write
from tests.cli.commands import XINF, on_terminal, xinf
from tests.servers import wait_until
from xinf import (
    AsyncRESTfulClient,
    AuthenticationError,
    ConflictError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    XinfError,
)
from xinf.batch import models

ABC = [talk(text) for text in "abc"]


def command(faulty, source, out, *flags):
    return ["batch", str(source), "-o", str(out), "--model", "m", "-e", faulty.url, *flags]


def stop_at(faulty, source, out, last):
    """Leave a journal of the rows before this one."""
    faulty.before = lambda text: AuthenticationError("Revoked.") if text == last else None
    with pytest.raises(AuthenticationError):
        faulty.run(source, out, concurrency=1)
    faulty.before = lambda text: None


def test_a_finished_job_runs_only_the_rows_that_were_edited(faulty, source, out):
    assert faulty.run(write(source, ABC), out)["asked"] == ["a", "b", "c"]
    assert sorted(out.parent.iterdir()) == [source, out]
    again = faulty.run(source, out)
    assert (again["asked"], again["reused"], again["latency"]) == ([], 3, None)
    assert (again["prompt_tokens"], again["completion_tokens"]) == (9, 6)

    edited = faulty.run(write(source, [talk("c"), talk("x"), talk("a")]), out)
    assert (edited["asked"], edited["replaced"]) == (["x"], 1)
    assert replies(out) == ["C", "X", "A"]
    assert replies(out.with_name("out.jsonl.replaced")) == ["B"]


def test_other_parameters_weights_or_adapters_reuse_nothing(faulty, source, out):
    def count(*arguments):
        return len(faulty.run(source, out, *arguments)["asked"])

    write(source, ABC)
    base = faulty.models["m"]
    assert [count(), count("m", {"seed": 1}), count()] == [3, 3, 3]
    base |= {"state": "sleeping", "created": 2, "parent": None, "adapters": []}
    assert count() == 0
    base["fingerprint"] = "2"
    assert count() == 3

    adapter = faulty.models["m:a"] = {"model_name": "echo", "parent": "m", "adapters": {"a": "/1"}}
    assert [count("m:a"), count("m:a")] == [3, 0]
    adapter["adapters"] = {"a": "/2"}
    assert count("m:a") == 3
    base["fingerprint"] = "3"
    assert count("m:a") == 3


def test_a_model_that_is_swapped_in_the_middle_stops_the_job(faulty, source, out):
    def relaunch(text):
        if text == "b":
            faulty.models["m"]["fingerprint"] = "2"
            return UnavailableError("The model was stopped.")
        return None

    faulty.before = relaunch
    with pytest.raises(ConflictError, match="no longer the model"):
        faulty.run(write(source, ABC), out, concurrency=1)
    assert faulty.asked == ["a", "b"]
    assert len(journalled(journal_of(out))) == 1


def test_a_failed_row_is_recorded_sets_the_status_and_is_tried_again(faulty, source, out):
    faulty.before = {"a": InvalidRequestError("Too long.", code="too_long"), "c": "abort"}.get
    result = xinf(*command(faulty, write(source, ABC), out))
    assert result.returncode == 1
    assert "Error: 2 of 3 rows failed" in result.stderr
    assert [row["error"] and row["error"]["code"] for row in read(out)] == [
        "too_long",
        None,
        "aborted",
    ]
    faulty.before = lambda text: None
    assert faulty.run(source, out)["asked"] == ["a", "c"]
    assert replies(out) == ["A", "B", "C"]


def test_429_and_503_are_waited_out(faulty, source, out):
    refusals, shown = [OverloadedError("Full."), UnavailableError("Waking.")], []
    faulty.before = lambda text: refusals.pop() if text == "b" and refusals else None
    summary = faulty.run(write(source, ABC), out, on_progress=shown.append)
    assert (summary["asked"], summary["failed"]) == (["a", "b", "b", "b", "c"], 0)
    assert [each["waiting"] for each in shown if each["waiting"]] == ["Waking.", "Full."]


def test_a_server_that_stays_away_ends_the_job_with_its_rows_kept(source, out, monkeypatch):
    def leave(progress):
        if progress["succeeded"]:
            faulty.__exit__()

    monkeypatch.setattr(models, "UNREACHABLE_SECONDS", 0.2)
    with FaultyServer() as faulty, pytest.raises(UnavailableError, match="No answer from"):
        faulty.run(write(source, ABC), out, concurrency=1, on_progress=leave)
    assert len(journalled(journal_of(out))) == 1


def test_a_journal_that_is_torn_anywhere_keeps_its_whole_lines(faulty, source, out):
    stop_at(faulty, write(source, ABC), out, "c")
    whole = journal_of(out).read_bytes()
    second = whole.rindex(b"\n", 0, -1) + 1
    for data, missing in (
        (b"", "abc"),
        (whole[:5], "abc"),
        (whole[: second + 30], "bc"),
        (whole[:-1], "bc"),
        (whole + bytes(100), "c"),
        (whole[: second - 20] + bytes(19) + whole[second - 1 :], "ac"),
    ):
        out.unlink(missing_ok=True)
        journal_of(out).write_bytes(data)
        stop_at(faulty, source, out, "c")
        assert "".join(faulty.asked) == missing
        assert faulty.run(source, out)["asked"] == ["c"]
        assert replies(out) == ["A", "B", "C"]


def test_kill_9_at_random_moments_recomputes_no_journalled_row(faulty, source, out):
    texts = [f"row {n}" for n in range(400)]
    write(source, [talk(text, conversation_id=text) for text in texts])
    print("seed", seed := random.randrange(2**32))
    chance, kept = random.Random(seed), set()
    # The last kills come after the last answer, while the output is written.
    for goal in [*sorted(chance.sample(range(1, 400), 3)), 400, 400]:
        faulty.asked = []
        with subprocess.Popen([*XINF, *command(faulty, source, out)]) as job:
            while job.poll() is None and len(kept) + len(faulty.asked) < goal:
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.04))
            job.kill()
        assert not kept & set(faulty.asked)
        done = read(out) if out.exists() else journalled(journal_of(out))
        before, kept = kept, {row["conversation_id"] for row in done}
        assert before <= kept
    assert not kept & set(faulty.run(source, out)["asked"])
    assert [row["conversation_id"] for row in read(out)] == texts
    assert replies(out) == [text.upper() for text in texts]
    assert sorted(out.parent.iterdir()) == [source, out]


def test_a_second_run_is_refused_and_ctrl_c_keeps_what_is_done(faulty, source, out):
    faulty.hold("c")
    with on_terminal(*command(faulty, write(source, ABC), out)) as terminal:
        terminal.read_until("2/3 rows")
        assert "rows/s" in terminal.read_until(" left")
        with pytest.raises(ConflictError, match="Another job is running"):
            faulty.run(source, out)
        terminal.type("\x03")
        terminal.read_until("2 of 3 rows are done, and kept")
        assert terminal.process.wait() == 130
    faulty.released.set()
    assert faulty.run(source, out)["asked"] == ["c"]


@pytest.mark.parametrize("full", ["out.jsonl.journal", "out.jsonl"])
def test_a_full_disk_is_explained_and_loses_nothing(faulty, source, out, full):
    rows = [talk(f"{n:03}" + "x" * 500) for n in range(20)]
    if full == out.name:
        faulty.run(write(source, rows[:15]), out)
    before = out.exists() and out.read_bytes()

    def limit_files():  # to more than the input, and less than its results
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = xinf(*command(faulty, write(source, rows), out), preexec_fn=limit_files)
    assert result.returncode == 1
    assert result.stderr.endswith(f"Error: Cannot write {out.with_name(full)}: File too large.\n")
    assert (out.exists() and out.read_bytes()) == before
    kept = len(journalled(journal_of(out))) + (15 if before else 0)
    assert kept >= 10
    assert len(faulty.run(source, out)["asked"]) == 20 - kept


def test_an_input_that_is_edited_meanwhile_is_run_as_it_was(faulty, source, out):
    lock = threading.Lock()
    faulty.before = lambda text: lock.acquire(False) and write(source, [talk("x")]) and None
    summary = faulty.run(write(source, ABC), out, concurrency=1)
    assert summary["input_changed"]
    assert replies(out) == ["A", "B", "C"]


def test_a_job_can_be_awaited_and_cancelled_and_can_block_inside_a_loop(faulty, source, out):
    async def main():
        async with AsyncRESTfulClient(faulty.url) as client:
            job = asyncio.create_task(client.run_batch(source, out, "m"))
            is_waiting = lambda: len(journalled(journal_of(out))) == 2  # noqa: E731
            await asyncio.to_thread(wait_until, is_waiting, "two rows are done")
            job.cancel()
            await asyncio.wait([job])
        faulty.released.set()
        return faulty.run(source, out)  # as in a notebook

    write(source, ABC)
    faulty.hold("c")
    assert asyncio.run(main())["reused"] == 2


def test_a_journal_and_an_output_of_format_1_are_still_reused(faulty, tmp_path):
    shutil.copytree(SAMPLES / "job-1", tmp_path, dirs_exist_ok=True)
    summary = faulty.run(tmp_path / "in.jsonl", tmp_path / "out.jsonl", config={"seed": 1})
    assert (summary["asked"], summary["reused"]) == (["left"], 3)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("out.jsonl.journal", '"xinf_journal": 1', '"xinf_journal": 2', "format 2.*Upgrade"),
        ("out.jsonl.journal", '"xinf_journal"', '"diary"', "not a journal of xinf's"),
        ("out.jsonl", '"format": 1', '"format": 2', "format 2.*Upgrade"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_left_alone(faulty, tmp_path, name, old, new, words):
    shutil.copytree(SAMPLES / "job-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(XinfError, match=words):
        faulty.run(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
