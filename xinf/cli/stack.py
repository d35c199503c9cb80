"""`xinf apply`: bring a running server to what a stack's file lists."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from xinf.cli import options, terminal
from xinf.errors import InvalidRequestError, LaunchError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

prune = click.option("--prune", is_flag=True, help="Terminate the models that the file omits.")


@click.command()
@click.argument("file", type=click.File("rb"))
@prune
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@options.client
def apply(client: "RESTfulClient", file: BinaryIO, prune: bool, dry_run: bool) -> None:
    """Launch the models in a stack's TOML file, and change only those that differ."""
    from xinf.cli import launching, stack_file

    models = stack_file.read(file)
    launching.wait_for_local_server(client)
    try:
        with blaming(file):
            failed = _follow(client.apply_stack(models, prune, dry_run))
    except KeyboardInterrupt:
        if not dry_run:
            terminal.note("The server goes on applying it. Its log has the rest.")
        raise
    if failed:
        verdict = "would fail" if dry_run else "failed"
        raise LaunchError(f"{', '.join(failed)} {verdict}.")


@contextmanager
def blaming(file: BinaryIO) -> Iterator[None]:
    """Puts the file's name before the server's complaint about an entry."""
    try:
        yield
    except InvalidRequestError as error:
        if not (error.param or "").startswith("models"):
            raise
        raise InvalidRequestError(f"{file.name}: {error.message}") from None


def _follow(events: Iterable[dict[str, Any]]) -> list[str]:
    """Print each step, and return the uids that failed."""
    from xinf.protocol.stack import Step

    failed = []
    for step in map(Step.model_validate, events):
        if step.outcome == "begun":
            terminal.note(str(step))
        else:
            terminal.write(f"{step}\n")
        if step.outcome == "failed":
            failed.append(step.model_uid)
    return failed
