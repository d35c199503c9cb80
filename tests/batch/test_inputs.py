"""What a job accepts, and what it refuses before any work starts."""

import os
import re
import threading
import tracemalloc

import pytest

from tests.batch.rows import jsonl, read, replies, request, talk, write
from tests.servers import free_port
from xinf import ConflictError, InvalidRequestError, RESTfulClient, UnavailableError, XinfError

ROWS = [
    talk("größe\u2028😀", conversation_id=7, metadata={"z": 1, "a": None}),
    talk("b"),
    talk("b"),
]
TEXT = jsonl(ROWS)


def test_encodings_line_ends_and_the_order_of_fields_change_nothing(faulty, source, out):
    faulty.run(write(source, ROWS), out)
    expected = out.read_bytes()
    assert replies(out) == ["GRÖSSE\u2028😀", "B", "B"]
    for data in (
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        ("\n \n" + TEXT.replace("\n", "\n\t\n")).rstrip().encode(),
        b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
        jsonl({"tools": None} | dict(reversed(row.items())) for row in ROWS).encode(),
    ):
        source.write_bytes(data)
        assert faulty.run(source, out)["asked"] == []
        assert out.read_bytes() == expected


def test_a_derived_id_depends_on_content_and_occurrence_alone(faulty, source, out):
    faulty.run(write(source, ROWS), out)
    given, first, second = (row["conversation_id"] for row in read(out))
    assert given == 7
    assert first != second
    faulty.run(write(source, [talk("new"), *ROWS[1:]]), out, config={"seed": 1})
    assert [row["conversation_id"] for row in read(out)[1:]] == [first, second]


def test_every_bad_row_is_reported_by_its_line_before_any_work(faulty, source, out):
    good = talk("a")
    lines = {
        jsonl([good | {"conversation_id": "x"}]): None,
        "\n": None,
        jsonl([request("x", **good)]): "custom_id: 'x' is also the id on line 1",
        '{"messages": [\n': "not valid JSON",
        "[1]\n": "one JSON object",
        '{"prompt": "a"}\n': "a row needs messages",
        '{"messages": []}\n': "messages: list should have at least 1",
        '{"messages": [{"role": "user", "content": "\\ud800"}]}\n': "not valid JSON",
        jsonl([good | {"metadata": {"a": 1}}]).replace("1", "1e999"): "finite",
        jsonl([good | {"metdata": {}}]): "the nearest is metadata",
        jsonl([good | {"conversation_id": True}]): "an id should be",
        jsonl([request("t", **good, temperature=-1)]): "body.temperature: ",
        jsonl([request("s", **good, stream=True)]): "body.stream: ",
        jsonl([request("u", "/v1/rerank", **good)]): "url: ",
        jsonl([request("g", **good) | {"method": "GET"}]): "method: ",
        jsonl([talk("é")]): "Save the file as UTF-8",
    }
    source.write_text("".join(lines), encoding="latin-1")
    with pytest.raises(InvalidRequestError, match="14 problems") as caught:
        faulty.run(source, out)
    reported = dict(re.findall(r"^line (\d+): (.*)", caught.value.message, re.MULTILINE))
    for number, words in enumerate(lines.values(), start=1):
        assert words in reported[str(number)] if words else str(number) not in reported
    assert faulty.asked == []
    assert list(out.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        ([], {}, "no rows"),
        (ROWS, {"model": None}, "line 1: it names no model"),
        (ROWS, {"model": "typo"}, "line 1: No typo"),
        (ROWS, {"config": {"temperature": 9}}, "^temperature: "),
        (ROWS, {"config": {"temprature": 1}}, "^temprature: no row"),
        (ROWS, {"config": {"n": 2}}, "^n: a conversation takes one"),
        (ROWS, {"config": {"stream": True}}, "^stream: "),
        (ROWS, {"concurrency": 0}, "^concurrency: "),
        ([request("a", model="other", **talk("a"))], {}, "^model: every row names another"),
        ([{"body": {"input": "a"}}], {}, "line 1: .* cannot answer at /v1/embeddings"),
    ],
)
def test_a_job_that_cannot_be_honoured_is_refused(faulty, source, out, rows, arguments, words):
    with pytest.raises(InvalidRequestError, match=words):
        faulty.run(write(source, rows), out, **arguments)
    assert faulty.asked == []


def test_a_job_never_writes_over_its_input(faulty, source, out):
    write(source, ROWS)
    (link := source.with_name("link")).symlink_to(source)
    (twin := source.with_name("twin")).hardlink_to(source)
    for output in (source, link, twin):
        with pytest.raises(InvalidRequestError, match="over its input"):
            faulty.run(source, output, overwrite=True)
    for suffix in ("journal", "partial", "replaced"):
        with pytest.raises(InvalidRequestError, match="over its input"):
            faulty.run(write(out.with_name(f"{out.name}.{suffix}"), ROWS), out)
    assert source.read_bytes() == TEXT.encode()


def test_an_output_that_is_not_a_jobs_is_replaced_only_on_request(faulty, source, out):
    out.write_text("my notes\n")
    out.chmod(0o600)
    with pytest.raises(ConflictError, match=r"line 1 is not a result.*--overwrite"):
        faulty.run(write(source, ROWS), out)
    assert (out.read_text(), faulty.asked) == ("my notes\n", [])
    for _ in range(2):
        assert len(faulty.run(source, out, overwrite=True)["asked"]) == 3
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_path_that_cannot_be_used_is_named(faulty, source, out):
    with pytest.raises(XinfError, match=r"Cannot read .*in\.jsonl: No such file"):
        faulty.run(source, out)
    with pytest.raises(XinfError, match=r"Cannot write .*missing/out.*: No such file"):
        faulty.run(write(source, ROWS), out.parent / "missing" / "out")
    with pytest.raises(InvalidRequestError, match="is a folder, a pipe or a device"):
        faulty.run(source, out.parent)


def test_a_server_that_is_not_there_at_the_start_is_not_waited_for(source, out):
    client = RESTfulClient(f"http://127.0.0.1:{free_port()}")
    with client, pytest.raises(UnavailableError, match="xinf serve"):
        client.run_batch(write(source, ROWS), out, "m")


def test_the_input_may_be_a_pipe_and_the_output_a_link(faulty, source, out):
    os.mkfifo(source)
    out.symlink_to("real.jsonl")
    threading.Thread(target=write, args=(source, ROWS)).start()
    assert faulty.run(source, out)["succeeded"] == 3
    assert out.is_symlink()
    assert len(read(out.with_name("real.jsonl"))) == 3


def test_the_rows_are_never_all_in_memory(faulty, source, out):
    faulty.run(write(source, ROWS), out)  # for its imports
    write(source, (talk(str(n), metadata={"padding": "x" * 150_000}) for n in range(100)))
    tracemalloc.start()
    try:
        for asked in (100, 0):
            assert len(faulty.run(source, out, concurrency=2)["asked"]) == asked
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < source.stat().st_size / 4
