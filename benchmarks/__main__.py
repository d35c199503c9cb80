"""`python -m benchmarks`: measure each server in turn, then print one table."""

import shlex
import statistics
from collections import defaultdict
from itertools import chain

import click

from benchmarks.cluster import measure_cluster
from benchmarks.loadgen import WORKLOADS
from benchmarks.measurements import Metric, measure
from benchmarks.report import report
from benchmarks.servers import SERVERS, Setup, Xinf


@click.command(context_settings={"show_default": True})
@click.option("--server", "-s", "servers", multiple=True, type=click.Choice(SERVERS))
@click.option("--workload", "-w", "workloads", multiple=True, type=click.Choice(WORKLOADS))
@click.option("--repeats", "-r", default=1, type=click.IntRange(1), help="Report the median.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id.")
@click.option("--launch-flags", default="", help="Further flags for the built-in engine, quoted.")
@click.option("--throughput-only", is_flag=True, help="Run the workloads and nothing else.")
def main(
    servers: tuple[str, ...],
    workloads: tuple[str, ...],
    repeats: int,
    model: str,
    launch_flags: str,
    throughput_only: bool,
) -> None:
    """Measure xinf and its peers. -s and -w can be repeated; the default is all of them."""
    setup = Setup(model, tuple(shlex.split(launch_flags)))
    chosen = {name: SERVERS[name](setup) for name in servers or SERVERS}
    samples: dict[str, dict[Metric, list[float]]] = {name: defaultdict(list) for name in chosen}
    # Servers alternate within each repeat, so that a drift in the machine's speed hits them alike.
    for _ in range(repeats):
        for name, server in chosen.items():
            figures = measure(server, workloads or tuple(WORKLOADS), throughput_only)
            if type(server) is Xinf and not throughput_only:
                figures = chain(figures, measure_cluster(server))
            for metric, value in figures:
                click.echo(f"{name}: {metric.name}: {metric.format(value)}", err=True)
                samples[name][metric].append(value)
    medians = {
        name: {metric: statistics.median(values) for metric, values in metrics.items()}
        for name, metrics in samples.items()
    }
    click.echo(report(medians, setup, repeats))


if __name__ == "__main__":
    main()
