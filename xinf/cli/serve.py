"""`xinf serve`, and the two halves of it that make a cluster."""

from collections.abc import Callable
from typing import BinaryIO

import click

from xinf.cli import stack
from xinf.cli.options import PORT, F, together
from xinf.settings import DEFAULT_HOST, DEFAULT_PORT

LOG_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]


def _set_log_level(_: click.Context, __: click.Parameter, level: str) -> None:
    import logging

    logging.getLogger("xinf").setLevel(level)


def _refused(*names: str, because: str) -> Callable[[F], F]:
    """One of Xinference's flags that has no meaning here, and gets more than "no such option"."""

    def refuse(_: click.Context, __: click.Parameter, value: str | None) -> None:
        if value is not None:
            raise click.UsageError(f"Leave {names[0]} out: {because}.")

    return click.option(*names, hidden=True, expose_value=False, callback=refuse)


_ONE_METRICS_ROUTE = "the whole cluster's metrics are at /metrics, on the API's own port"
_FREE_PORTS = "actors and replicas listen on free ports of the system's choice"

_host = click.option("--host", "-H", default=DEFAULT_HOST, help="The address to listen on.")
_port = click.option("--port", "-p", default=DEFAULT_PORT, type=PORT, help="The port to listen on.")
_log_level = click.option(
    "--log-level",
    type=click.Choice(LOG_LEVELS, case_sensitive=False),
    default="INFO",
    expose_value=False,
    callback=_set_log_level,
    help="The least that this process logs.",
)
_config = together(
    click.option(
        "--config",
        type=click.File("rb"),
        metavar="FILE",
        help="A stack's TOML file, applied once the server is up.",
    ),
    stack.prune,
)
_no_exporter = together(
    _refused("--metrics-exporter-host", "-MH", because=_ONE_METRICS_ROUTE),
    _refused("--metrics-exporter-port", "-mp", because=_ONE_METRICS_ROUTE),
)


@click.command(context_settings={"show_default": True})
@_host
@_port
@_config
@_log_level
@_no_exporter
def serve(host: str, port: int, config: BinaryIO | None, prune: bool) -> None:
    """Start a server on this machine."""
    _serve(host, port, config, prune, with_worker=True)


@click.command(context_settings={"show_default": True})
@_host
@_port
@_config
@_log_level
@_refused("--supervisor-port", because=_FREE_PORTS)
def supervisor(host: str, port: int, config: BinaryIO | None, prune: bool) -> None:
    """Start a cluster's API, which runs no models itself."""
    _serve(host, port, config, prune, with_worker=False)


def _serve(host: str, port: int, config: BinaryIO | None, prune: bool, with_worker: bool) -> None:
    from xinf.api import server

    if config is None:
        if prune:
            raise click.UsageError("--prune needs --config, which lists the models to keep.")
        server.serve(host, port, with_worker=with_worker)
        return

    from xinf.cli import stack_file
    from xinf.protocol.stack import StackRequest

    wanted = StackRequest(models=stack_file.read(config), prune=prune)
    with stack.blaming(config):
        server.serve(host, port, with_worker=with_worker, stack=wanted)


@click.command()
@click.option(
    "--endpoint",
    "-e",
    metavar="URL",
    help="The supervisor. Default: XINF_ENDPOINT, or http://127.0.0.1:9997.",
)
@click.option("--host", "-H", help="The address to listen on. Default: the one that reaches it.")
@_log_level
@_no_exporter
@_refused("--worker-port", because=_FREE_PORTS)
def worker(endpoint: str | None, host: str | None) -> None:
    """Run models for a supervisor that has the same XINF_CLUSTER_KEY."""
    from xinf.client.endpoint import Endpoint
    from xinf.cluster.remote_worker import run_worker

    run_worker(Endpoint.parse(endpoint).url, host)
