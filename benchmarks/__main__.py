"""`python -m benchmarks`: measure each server in turn, then print a table for each model."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import click

from benchmarks import batch, embeddings
from benchmarks.cluster import measure_cluster
from benchmarks.contexts import measure_contexts
from benchmarks.growth import measure_growth
from benchmarks.loadgen import WORKLOADS
from benchmarks.measurements import Metric, measure
from benchmarks.peers import PEERS
from benchmarks.perplexity import measure_perplexity
from benchmarks.report import growth_report, report
from benchmarks.servers import SERVERS, Setup, Xinf
from benchmarks.shards import measure_shards
from benchmarks.speculation import measure_speculation
from benchmarks.weights import RANDOM_1B, SMOL

Figures = Iterator[tuple[Metric, float]]

FEATURES: dict[str, Callable[[Xinf], Figures]] = {
    "perplexity": measure_perplexity,
    "speculation": measure_speculation,
    "growth": measure_growth,
    "cluster": measure_cluster,
    "contexts": measure_contexts,
    "shards": measure_shards,
}
KNOWN_SERVERS = SERVERS | PEERS


@click.command(context_settings={"show_default": True})
@click.option("--server", "-s", "servers", multiple=True, type=click.Choice(KNOWN_SERVERS))
@click.option("--workload", "-w", "workloads", multiple=True, type=click.Choice(WORKLOADS))
@click.option("--repeats", "-r", default=1, type=click.IntRange(1), help="Report the median.")
@click.option("--model", default=SMOL, help=f"A hub id, or {RANDOM_1B}.")
@click.option("--launch-flags", default="", help="Further flags for the built-in engine, quoted.")
@click.option("--throughput-only", is_flag=True, help="Run the workloads and nothing else.")
@click.option(
    "--only", type=click.Choice(["llm", *FEATURES, "embeddings", "batch"]), help="One part."
)
@click.option("--batch-rows", default=10_000, type=click.IntRange(1), help="Of the smaller job.")
def main(
    servers: tuple[str, ...],
    workloads: tuple[str, ...],
    repeats: int,
    model: str,
    launch_flags: str,
    throughput_only: bool,
    only: str | None,
    batch_rows: int,
) -> None:
    """Measure xinf and its peers. -s and -w can be repeated.

    The default is all of them but vLLM and Xinference, which are installed when first named.

    -s, -w and --throughput-only choose among the measurements of the LLM, and imply --only llm.
    """
    if servers or workloads or throughput_only:
        if only not in (None, "llm"):
            raise click.UsageError(f"-s, -w and --throughput-only do not apply to {only}.")
        only = "llm"
    setup = Setup(model, tuple(shlex.split(launch_flags)))
    if only in (None, "llm"):
        chosen = workloads or tuple(WORKLOADS), throughput_only
        rounds = {
            name: partial(measure, KNOWN_SERVERS[name](setup), *chosen)
            for name in servers or SERVERS
        }
        click.echo(report(_medians(rounds, repeats), setup, repeats))
    for name, measure_feature in FEATURES.items():
        if only in (None, name):
            rounds = {"xinf": partial(measure_feature, Xinf(setup))}
            click.echo(report(_medians(rounds, repeats), setup, repeats))
    if only in (None, "embeddings"):
        embedder = embeddings.EmbeddingXinf()
        rounds = {"xinf": embeddings.measure_served, "encode": embeddings.measure_unbatched}
        medians = _medians(rounds, repeats)
        click.echo(report(medians, embedder.setup, repeats, embedder.context_length))
    if only in (None, "batch"):
        rounds = {f"{n:,} rows": partial(batch.measure, n) for n in (batch_rows, 10 * batch_rows)}
        click.echo(growth_report("xinf batch", _medians(rounds, repeats), repeats))


def _medians(
    rounds: Mapping[str, Callable[[], Figures]], repeats: int
) -> dict[str, dict[Metric, float]]:
    samples: dict[str, dict[Metric, list[float]]] = {name: defaultdict(list) for name in rounds}
    # Servers alternate within each repeat, so that a drift in the machine's speed hits them alike.
    for _ in range(repeats):
        for name, one_round in rounds.items():
            for metric, value in one_round():
                click.echo(f"{name}: {metric.name}: {metric.format(value)}", err=True)
                samples[name][metric].append(value)
    return {
        name: {metric: statistics.median(values) for metric, values in metrics.items()}
        for name, metrics in samples.items()
    }


if __name__ == "__main__":
    main()
