"""`xinf logs`."""

from typing import TYPE_CHECKING

import click

from xinf.cli import options, terminal

if TYPE_CHECKING:
    from xinf.client import RESTfulClient


@click.command()
@click.argument("arguments", nargs=-1, metavar="UID")
@options.model_uid
@click.option("--lines", "-n", default=200, show_default=True, help="How many, from each worker.")
@options.client
def logs(
    client: "RESTfulClient", arguments: tuple[str, ...], model_uid: str | None, lines: int
) -> None:
    """Print what a model's processes have written, those that crashed included."""
    model_uid, words = options.subject(model_uid, arguments, "UID")
    options.at_most(0, words)
    by_worker = client.get_model_logs(model_uid, lines)
    for worker, text in by_worker.items():
        if len(by_worker) > 1:
            terminal.write(f"==> {worker} <==\n")
        terminal.write(text.removesuffix("\n") + "\n")
    if not by_worker:
        terminal.note(f"No live worker has any output of {model_uid}.")
