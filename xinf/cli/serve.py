"""`xinf serve`."""

import click

from xinf.cli.options import PORT
from xinf.settings import DEFAULT_HOST, DEFAULT_PORT


@click.command(context_settings={"show_default": True})
@click.option("--host", "-H", default=DEFAULT_HOST, help="The address to listen on.")
@click.option("--port", "-p", default=DEFAULT_PORT, type=PORT, help="The port to listen on.")
def serve(host: str, port: int) -> None:
    """Start a server on this machine."""
    from xinf.api import server

    server.serve(host, port)
