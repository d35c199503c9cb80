"""`xinf cached` and `remove-cache`: the models that the workers have downloaded."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from xinf.cli import options, terminal
from xinf.errors import InvalidRequestError, NotFoundError

if TYPE_CHECKING:
    from xinf.client import RESTfulClient

HEADER = ["VERSION", "NAME", "FORMAT", "QUANTIZATION", "SIZE", "STATE", "WORKER"]

_worker_ip = click.option("--worker-ip", help="Only the workers at this host or address.")


@click.command()
@click.option("--model-name", "--model_name", "-n", help="Only this family or repository.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which has the paths too.")
@_worker_ip
@options.client
def cached(
    client: "RESTfulClient", model_name: str | None, as_json: bool, worker_ip: str | None
) -> None:
    """List the models that have been downloaded, on every worker."""
    models = client.list_cached_models(model_name, worker_ip)
    if as_json:
        terminal.write(json.dumps(models, indent=2) + "\n")
    elif models:
        terminal.write_table([HEADER, *map(_row, models)])
    else:
        terminal.note(f"{model_name} is not cached." if model_name else "No model is cached.")


@click.command("remove-cache")
@click.argument("arguments", nargs=-1, metavar="VERSION")
@click.option("--model-version", "--model_version", "-n", help="The same as VERSION.")
@click.option("--yes", "-y", "--check", is_flag=True, help="Do not ask first.")
@_worker_ip
@options.client
def remove_cache(
    client: "RESTfulClient",
    arguments: tuple[str, ...],
    model_version: str | None,
    yes: bool,
    worker_ip: str | None,
) -> None:
    """Delete a downloaded model.

    VERSION is one that `xinf cached` lists. A repository's id means all of its files.
    """
    version, words = options.subject(model_version, arguments, "VERSION")
    options.at_most(0, words)
    if not yes:
        if not (paths := client.list_deletable_models(version, worker_ip)["paths"]):
            raise NotFoundError(f"{version} is not cached. `xinf cached` lists the versions.")
        terminal.note("\n  ".join(["This will delete:", *paths]))
        terminal.note("Go ahead? [y/N]")
        if sys.stdin is None or sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
            raise InvalidRequestError("Nothing was deleted. Answer y, or give --yes.")
    client.confirm_and_remove_model(version, worker_ip)
    terminal.note(f"Deleted {version}.")


def _row(model: dict[str, Any]) -> list[str]:
    return [
        model["model_version"],
        model["model_name"],
        model["model_format"],
        model["quantization"],
        f"{model['size_bytes'] / 2**20:,.0f} MiB",
        "complete" if model["is_complete"] else "partial",
        model["worker"],
    ]
