"""The results as a Markdown table, under a line that says what they were measured on."""

import platform
import re
from pathlib import Path

from benchmarks.measurements import Metric
from benchmarks.processes import available_cores
from benchmarks.servers import CONTEXT_LENGTH, RATIOS, Setup


def report(
    results: dict[str, dict[Metric, float]],
    setup: Setup,
    repeats: int,
    context_length: int = CONTEXT_LENGTH,
) -> str:
    pairs = [pair for pair in RATIOS if results.keys() >= set(pair)]
    rows = [["", *results, *map(" / ".join, pairs)]]
    metrics = dict.fromkeys(metric for figures in results.values() for metric in figures)
    for metric in sorted(metrics, key=lambda metric: not metric.has_ratio):
        values = [
            metric.format(figures[metric]) if metric in figures else ""
            for figures in results.values()
        ]
        ratios = [
            f"{results[ours][metric] / results[peer][metric]:.2f}x" if metric.has_ratio else ""
            for ours, peer in pairs
        ]
        rows.append([metric.name, *values, *ratios])
    model = " ".join([setup.model, *setup.launch_flags])
    return _titled(f"{model}, context {context_length}", repeats, rows)


def growth_report(subject: str, results: dict[str, dict[Metric, float]], repeats: int) -> str:
    """One thing at two sizes, the smaller first."""
    small, large = results.values()
    rows = [
        [m.name, m.format(small[m]), m.format(large[m]), f"{large[m] / small[m]:.2f}x"]
        for m in small
    ]
    return _titled(subject, repeats, [["", *results, "Ratio"], *rows])


def _titled(subject: str, repeats: int, rows: list[list[str]]) -> str:
    runs = "one run" if repeats == 1 else f"median of {repeats} runs"
    return f"\n{subject}, {available_cores()} cores of {_cpu_name()}, {runs}\n\n{_markdown(rows)}"


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = rows
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (found := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return found[1]
    return platform.processor() or platform.machine()
