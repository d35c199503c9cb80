"""`xinf serve`, and the two halves of it that make a cluster."""

import click

from xinf.cli.options import PORT
from xinf.settings import DEFAULT_HOST, DEFAULT_PORT

_host = click.option("--host", "-H", default=DEFAULT_HOST, help="The address to listen on.")
_port = click.option("--port", "-p", default=DEFAULT_PORT, type=PORT, help="The port to listen on.")


@click.command(context_settings={"show_default": True})
@_host
@_port
def serve(host: str, port: int) -> None:
    """Start a server on this machine."""
    from xinf.api import server

    server.serve(host, port)


@click.command(context_settings={"show_default": True})
@_host
@_port
def supervisor(host: str, port: int) -> None:
    """Start a cluster's API, which runs no models itself."""
    from xinf.api import server

    server.serve(host, port, with_worker=False)


@click.command()
@click.option(
    "--endpoint",
    "-e",
    metavar="URL",
    help="The supervisor. Default: XINF_ENDPOINT, or http://127.0.0.1:9997.",
)
@click.option("--host", "-H", help="The address to listen on. Default: the one that reaches it.")
def worker(endpoint: str | None, host: str | None) -> None:
    """Run models for a supervisor that has the same XINF_CLUSTER_KEY."""
    from xinf.client.endpoint import Endpoint
    from xinf.cluster.remote_worker import run_worker

    run_worker(Endpoint.parse(endpoint).url, host)
