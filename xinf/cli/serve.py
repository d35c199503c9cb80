"""`xinf serve`."""

import click


@click.command()
@click.option("--host", "-H", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", "-p", default=9997, show_default=True, type=click.IntRange(1, 65535))
def serve(host: str, port: int) -> None:
    """Start a server on this machine."""
    from xinf.api import server

    server.serve(host, port)
