"""The `xinf` command. Commands import what they need when they run, so `--help` stays quick."""

import click

from xinf.cli.serve import serve
from xinf.errors import XinfError


@click.group(commands=[serve])
def xinf() -> None:
    """Serve many models behind one OpenAI-compatible API."""


def main() -> None:
    try:
        xinf()
    except XinfError as error:
        raise SystemExit(f"Error: {error}") from None
