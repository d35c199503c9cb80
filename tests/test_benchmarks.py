import sys

import psutil

from benchmarks import embeddings
from benchmarks.measurements import Metric
from benchmarks.processes import serving
from benchmarks.report import report
from benchmarks.servers import Setup
from tests.servers import free_port


def test_the_report_gives_ratios_of_throughput_and_leaves_gaps_blank():
    mixed, helping = Metric("mixed", "tokens/s", has_ratio=True), Metric("--help", "s")
    results = {"xinf": {helping: 0.1, mixed: 120.0}, "llama.cpp": {mixed: 80.0}}
    assert report(results, Setup("model", ()), repeats=1).splitlines()[-4:] == [
        "|        | xinf           | llama.cpp     | xinf / llama.cpp |",
        "| ------ | -------------- | ------------- | ---------------- |",
        "| mixed  | 120.0 tokens/s | 80.0 tokens/s | 1.50x            |",
        "| --help | 0.1 s          |               |                  |",
    ]


def test_an_engine_through_xinf_is_compared_with_the_same_engine_alone():
    mixed = Metric("mixed", "tokens/s", has_ratio=True)
    results = {"llama.cpp": {mixed: 80.0}, "xinf+llama.cpp": {mixed: 76.0}}
    header, _, row = report(results, Setup("model", ()), repeats=1).splitlines()[-3:]
    assert header.endswith("| xinf+llama.cpp / llama.cpp |")
    assert row.split("|")[-2].strip() == "0.95x"


def test_a_measured_server_is_counted_and_stopped_with_all_its_processes(tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "xinf", "serve", "--port", str(port)]
    with serving(command, {"XINF_HOME": str(tmp_path)}, f"http://127.0.0.1:{port}") as tree:
        members = tree.members()
        assert tree.memory_bytes() > 10e6
        assert tree.cpu_seconds() > 0
    assert not [member for member in members if psutil.pid_exists(member.pid)]


def test_the_embedding_benchmark_runs_against_a_real_server(monkeypatch):
    monkeypatch.setattr(embeddings, "WARM_UP", 4)
    figures = {metric.name: value for metric, value in embeddings.measure_served(requests=8)}
    assert figures[embeddings.RATE.name] > 0
    assert figures["PSS after 8 requests"] > 100
